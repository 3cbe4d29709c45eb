"""Masks as users keep them: black-and-white images and GeoJSON."""

import math
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.errors import SlideError
from virtstain.files import write_whole
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.geojson import Polygon, is_geojson, read_polygons
from virtstain.slides.mask import CELL, TissueMask
from virtstain.slides.readers.base import MAX_DECODED_PIXELS
from virtstain.slides.readers.plain import open_whole
from virtstain.slides.view import View

_SUBPIXEL_BITS = 4


def read_mask(path: Path, view: View) -> TissueMask:
    mask = (
        polygon_mask(read_polygons(path, view.reader.scanned), view)
        if is_geojson(path)
        else _image_mask(path, view)
    )
    if not mask.grid.any():
        raise SlideError(
            f"{path} marks nothing on the slide. Tissue is white in an image; GeoJSON is in level-0 pixels."
        )
    return mask


def write_mask(path: Path, mask: TissueMask) -> None:
    """One pixel a cell, tissue white. `read_mask` gives the same mask back."""
    write_whole(path, picture_bytes(mask.grid * 255, "PNG"))


def polygon_mask(polygons: list[Polygon], view: View) -> TissueMask:
    grid = np.zeros(view.bounds.cells(CELL).shape, np.uint8)
    for polygon in polygons:
        cells = [(ring / (view.downsample * CELL) - 0.5) * 2**_SUBPIXEL_BITS for ring in polygon]
        cv2.fillPoly(grid, [ring.round().astype(np.int32) for ring in cells], (1,), shift=_SUBPIXEL_BITS)
    return TissueMask(grid)


def read_values(path: Path) -> np.ndarray:
    """The values that a mask image stores, as (rows, columns, channels)."""
    try:
        return np.atleast_3d(_decoded(path))
    except SlideError:
        raise
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise SlideError(f"{path} cannot be read as a mask: {error}. Give a PNG, TIFF or GeoJSON.") from error


def _decoded(path: Path) -> np.ndarray:
    if path.suffix.lower() in (".tif", ".tiff"):
        import tifffile

        # The stored values: Pillow inverts the bitmaps that tifffile and scikit-image write.
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            if max(page.size, math.prod(page.chunks)) > MAX_DECODED_PIXELS * min(page.samplesperpixel, 4):
                raise ValueError("it is over a gigapixel")
            is_whole = (
                page.size and page.dtype is not None and len(page.dataoffsets) >= math.prod(page.chunked)
            )
            if not is_whole or page.imagedepth > 1:
                raise ValueError("it is not one whole image")
            values = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
    else:
        with open_whole(path) as image:
            # In a palette of colours the values are labels, and 0 is the background whatever its colour.
            colours = np.reshape(image.getpalette() or (), (-1, 3))
            is_labels = bool(np.ptp(colours, axis=1).any()) and not image.has_transparency_data
            by_colour = image.has_transparency_data or (image.mode == "P" and not is_labels)
            values = np.asarray(image.convert("RGBA") if by_colour else image)
            values = values > 127 if image.format == "JPEG" else values
    return values


def _marked(path: Path) -> NDArray[np.bool_]:
    """Which pixels of an image are not background."""
    marked = read_values(path) > 0
    shown = 1 if marked.shape[2] == 2 else 3  # what follows is transparency
    return np.asarray(marked[..., :shown].any(2) & marked[..., shown:].all(2))


def _image_mask(path: Path, view: View) -> TissueMask:
    marked = _marked(path)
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
