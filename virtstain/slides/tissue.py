"""Finding tissue. Doubt counts as tissue: staining glass costs time, but skipping tissue loses a result."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.mask import CELL, TissueMask, disc
from virtstain.slides.provenance import Colour
from virtstain.slides.readers.base import Pixels, is_dark_field
from virtstain.slides.slide import Slide
from virtstain.slides.view import View
from virtstain.threads import ahead

FAINT, CLEAR = 4, 16
"""Grey levels of green below the glass. Every common stain absorbs green, so one channel serves. Faint cells
count where several lie together; a clear one counts alone."""
FAT_MICRONS = 160
"""Gaps up to this wide are closed: the inside of a fat cell looks like glass."""
USUAL_GLASS = 245.0
"""Its green, for where none can be seen."""
_CHUNK_CELLS = 256


def glass_level(thumbnail: Pixels) -> float:
    """The green value of bare glass: the brightest common one among smooth, colourless pixels."""
    green = cv2.extractChannel(thumbnail, 1)
    relief = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8))
    red, blue = thumbnail[..., 0], thumbnail[..., 2]
    # Lamps tint glass yellow, green or blue. Only eosin leaves green below both other channels.
    tint = np.maximum(np.maximum(red, blue), green) - np.minimum(np.minimum(red, blue), green)
    # Pure white may be only padding around the scanned area, but then the glass must be plainly grey.
    white = green >= 253
    colourless = (tint <= (7 if white.mean() > 0.01 else 24)) & (
        np.minimum(red, blue) <= green.astype(np.int16) + 6
    )
    counts = np.bincount(green[(relief <= 3) & (green >= 170) & colourless & ~white], minlength=256)
    if counts.sum() < 0.01 * green.size:
        return 255.0
    counts = np.convolve(counts, (1, 2, 1), "same")
    peaks = (counts >= np.roll(counts, 1)) & (counts >= counts.max() / 8)
    return float(np.flatnonzero(peaks)[-1])


def glass_colour(thumbnail: Pixels) -> Colour:
    """White if the slide shows no glass."""
    glass = thumbnail[np.abs(thumbnail[..., 1] - glass_level(thumbnail)) <= 1]
    red, green, blue = np.median(glass, axis=0).astype(int).tolist() if len(glass) else (255, 255, 255)
    return red, green, blue


def find_tissue(slide: Slide, view: View, within: Box | None = None) -> TissueMask:
    """The mask of `view`, filled in at least around `within`. Besides the grid it holds only small chunks."""
    if is_dark_field(slide.thumbnail):
        raise SlideError(
            f"{slide.path} has a black background: it looks like fluorescence, and virtstain needs a "
            "brightfield scan. If it is one, pass --mask FILE or --no-mask."
        )
    glass = glass_level(slide.thumbnail)
    overview = slide.overview(view.downsample * CELL / 2)
    cells = view.bounds.cells(CELL)
    wanted = (within or view.bounds).cells(CELL).grow(8)
    chunks = [chunk for chunk in cells.split(_CHUNK_CELLS) if chunk.clip(wanted).area]
    gap = min(math.ceil(FAT_MICRONS / 2 / (view.mpp * CELL)), 32)

    def detect(chunk: Box) -> NDArray[np.uint8]:
        wide = chunk.grow(2 * gap + 2).clip(cells)
        darkness = glass - _darkest_green(overview, wide, view.downsample * CELL)
        faint = (darkness >= FAINT).astype(np.uint8)
        company = cv2.boxFilter(faint, -1, (5, 5), normalize=False)
        found = (faint & (company >= 6)) | (darkness >= CLEAR)
        return np.asarray(cv2.morphologyEx(found, cv2.MORPH_CLOSE, disc(gap))[chunk.within(wide)])

    grid = np.zeros(cells.shape, np.uint8)
    with ahead(detect, chunks) as results:
        for chunk, result in zip(chunks, results, strict=True):
            grid[chunk.slices] = result
    return TissueMask(grid)


def _darkest_green(overview: View, cells: Box, cell_downsample: float) -> NDArray[np.uint8]:
    """The lowest green in each cell, so that a thin membrane is not averaged away."""
    box = overview.covering(cells, cell_downsample)
    green = overview.read(box, "edge")[..., 1]
    step = cell_downsample / overview.downsample
    for axis, (first, count, origin) in enumerate(
        ((cells.y, cells.height, box.y), (cells.x, cells.width, box.x))
    ):
        starts = np.floor(np.arange(first, first + count) * step).astype(int) - origin
        green = np.minimum.reduceat(green, starts, axis)
    return green
