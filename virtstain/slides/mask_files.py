"""Masks as users keep them: black-and-white images and GeoJSON."""

from pathlib import Path

import cv2
import numpy as np

from virtstain.errors import SlideError
from virtstain.files import write_whole
from virtstain.slides.geojson import Polygon, is_geojson, read_polygons
from virtstain.slides.mask import CELL, TissueMask
from virtstain.slides.readers.plain import open_image
from virtstain.slides.view import View
from virtstain.slides.writers.png import png_bytes

_SUBPIXEL_BITS = 4


def read_mask(path: Path, view: View) -> TissueMask:
    mask = polygon_mask(read_polygons(path), view) if is_geojson(path) else _image_mask(path, view)
    if not mask.grid.any():
        raise SlideError(
            f"{path} marks nothing on the slide. Tissue is white in an image; GeoJSON is in level-0 pixels."
        )
    return mask


def write_mask(path: Path, mask: TissueMask) -> None:
    """One pixel a cell, tissue white. `read_mask` gives the same mask back."""
    write_whole(path, png_bytes(mask.grid * 255))


def polygon_mask(polygons: list[Polygon], view: View) -> TissueMask:
    grid = np.zeros(view.bounds.cells(CELL).shape, np.uint8)
    for polygon in polygons:
        cells = [(ring / (view.downsample * CELL) - 0.5) * 2**_SUBPIXEL_BITS for ring in polygon]
        cv2.fillPoly(grid, [ring.round().astype(np.int32) for ring in cells], (1,), shift=_SUBPIXEL_BITS)
    return TissueMask(grid)


def _image_mask(path: Path, view: View) -> TissueMask:
    try:
        with open_image(path, ("PNG", "TIFF", "JPEG", "BMP", "GIF")) as image:
            if image.has_transparency_data:
                values = np.asarray(image.convert("RGBA"))
                marked = np.asarray(values[..., :3].any(2) & (values[..., 3] > 0))
            else:
                values = np.asarray(image.convert("RGB") if image.mode == "P" else image)
                marked = np.asarray(np.atleast_3d(values > (127 if image.format == "JPEG" else 0)).any(2))
    except (OSError, SyntaxError, ValueError) as error:
        raise SlideError(f"{path} cannot be read as a mask: {error}. Give a PNG, TIFF or GeoJSON.") from error
    bounds, cells = view.bounds, view.bounds.cells(CELL)
    if marked.shape == cells.shape:
        return TissueMask(marked.astype(np.uint8))
    height, width = marked.shape
    skew = abs(width * bounds.height - height * bounds.width)
    if skew > 0.02 * width * bounds.height + max(bounds.shape):
        raise SlideError(
            f"{path} is {width} x {height} px, not the shape of the slide ({bounds.width} x {bounds.height} "
            "at the model's scale). A mask covers the whole slide, at any scale."
        )
    for axis, length in enumerate(bounds.shape):
        edges = np.arange(0, length + CELL, CELL).clip(max=length) * marked.shape[axis] / length
        # A cell is marked if any pixel that it touches is.
        last = np.ceil(edges[1:]).astype(int) - 1
        marked = np.logical_or.reduceat(marked, edges[:-1].astype(int), axis) | marked.take(last, axis)
    return TissueMask(np.ascontiguousarray(marked, np.uint8))
