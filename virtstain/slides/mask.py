"""Where a slide is stained: a coarse grid anchored to a view, and the soft edge around it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.geometry import Box

CELL = 16
"""The side of a grid cell, in pixels of the view."""
_GROW, _BLUR = 3, 1
"""In cells. The weight is 1 up to 24 px from tissue, and falls to 0 at 72 px."""


def disc(radius: int) -> NDArray[np.uint8]:
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    return (x * x + y * y <= radius * (radius + 1)).astype(np.uint8)


@dataclass(frozen=True)
class TissueMask:
    grid: NDArray[np.uint8]
    """1 for tissue and 0 for glass."""

    @property
    def bounds(self) -> Box:
        return Box.of_shape(self.grid.shape)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.grid.data).hexdigest()[:32]

    def tissue(self, box: Box) -> NDArray[np.uint8]:
        """The cells under `box`."""
        return self.grid[box.cells(CELL).slices]

    def reach(self, box: Box) -> NDArray[np.bool_]:
        """For each cell under `box`, whether any of its pixels has weight."""
        weights = self._weights(box.cells(CELL).grow(1))
        return cv2.dilate(weights, np.ones((3, 3), np.uint8))[1:-1, 1:-1] > 0

    def weights(self, box: Box) -> NDArray[np.uint8] | None:
        """Each pixel's weight out of 255, whatever box it is asked for in; None if all are 255."""
        cells = box.cells(CELL).grow(1)
        coarse = self._weights(cells)
        if coarse.min() == 255:
            return None
        covered = cells.scale(CELL)
        fine = cv2.resize(coarse, (covered.width, covered.height), interpolation=cv2.INTER_LINEAR_EXACT)
        return np.asarray(fine[box.within(covered)])

    def _weights(self, cells: Box) -> NDArray[np.uint8]:
        wide = cells.grow(_GROW + _BLUR)
        grown = cv2.dilate(self._cells(wide) * 255, disc(_GROW))
        return np.asarray(cv2.blur(grown, (2 * _BLUR + 1,) * 2)[cells.within(wide)])

    def _cells(self, cells: Box) -> NDArray[np.uint8]:
        found = np.zeros(cells.shape, np.uint8)
        inside = cells.clip(self.bounds)
        if inside.area:
            found[inside.within(cells)] = self.grid[inside.slices]
        return found
