"""Choosing the windows that cover a block's tissue. Their cut never changes the result, only its cost."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.geometry import Box
from virtstain.slides.mask import CELL
from virtstain.slides.writers.container import TILE
from virtstain.slides.writers.pyramid import BLOCK

Cells = NDArray[np.bool_]


@dataclass(frozen=True)
class Planner:
    """Keeps tissue in one window where sharing its overlap costs less than skipping the glass between."""

    overhead: int
    """What a window's overlap costs, as pixels added to each side's length."""
    start: int | None
    """What a window of a new shape costs before it runs, in pixels. Windows are then trimmed to the tissue.
    With None they are squares of three sizes, since cuDNN tunes each shape."""

    def cores(self, block: Box, needed: Cells | None) -> list[Box]:
        """`needed` marks the mask cells under `block`; None is all. Squares may reach beyond the block."""
        cells = block.cells(CELL)
        wanted = np.ones(cells.shape, bool) if needed is None else needed

        def squares(box: Box) -> list[Box]:
            part = box.clip(block)
            under = wanted[part.cells(CELL).within(cells)]
            if not part.area or not under.any():
                return []
            if box.width <= TILE or (box == part and under.all()):
                return [box]
            quarters = [core for quarter in box.split(box.width // 2) for core in squares(quarter)]
            return min([box], quarters, key=self._total)

        if self.start is None:
            return squares(Box(block.x, block.y, BLOCK, BLOCK))
        found = self._trimmed(wanted) if wanted.any() else []
        return [box.shift(cells.x * CELL, cells.y * CELL).clip(block) for box in found]

    def _trimmed(self, wanted: Cells) -> list[Box]:
        """Cut in two where that saves most, and so on, as long as enough glass is left to pay for a cut."""
        tight = Box(*cv2.boundingRect(wanted.astype(np.uint8)))
        wanted, whole = wanted[tight.slices], [tight.scale(CELL)]
        if (~wanted).sum() * CELL**2 <= (self.start or 0) + self.overhead * CELL * min(tight.shape):
            return whole
        (by_rows, y), (by_columns, x) = self._best_cut(wanted), self._best_cut(wanted.T)
        width, height = tight.width, tight.height
        halves = (
            (Box(0, 0, width, y), Box(0, y, width, height - y))
            if by_rows <= by_columns
            else (Box(0, 0, x, height), Box(x, 0, width - x, height))
        )
        parts = [
            core.shift((tight.x + half.x) * CELL, (tight.y + half.y) * CELL)
            for half in halves
            for core in self._trimmed(wanted[half.slices])
        ]
        return min(whole, parts, key=self._total)

    def _best_cut(self, wanted: Cells) -> tuple[float, int]:
        """The least cost of the boxes around the rows above and below a cut, and the row of that cut."""

        def from_top(cells: Cells) -> NDArray[np.int64]:
            rows, seen = np.arange(1, len(cells) + 1), np.logical_or.accumulate(cells)
            widths = seen.shape[1] - seen.argmax(1) - seen[:, ::-1].argmax(1)
            return self._cost(widths * CELL, np.maximum.accumulate(rows * cells.any(1)) * CELL)

        costs = from_top(wanted)[:-1] + from_top(wanted[::-1])[::-1][1:]
        return (costs.min(), int(costs.argmin()) + 1) if len(costs) else (np.inf, 0)

    def _total(self, cores: list[Box]) -> int:
        return sum(self._cost(core.width, core.height) for core in cores)

    def _cost(self, width: Any, height: Any) -> Any:
        return (width + self.overhead) * (height + self.overhead) + (self.start or 0)


def paper_spans(length: int, size: int, overlap: int, least: int) -> list[tuple[range, range]]:
    """Along one axis: each fixed window, clipped to the image, and the part of it that is kept."""
    step = size - overlap
    starts = range(0, max(length - overlap, 1), step)
    cuts = [0, *(start + overlap // 2 for start in starts[1:]), length]
    return [
        (range(min(start, max(length - least, 0)), min(start + size, length)), range(cuts[n], cuts[n + 1]))
        for n, start in enumerate(starts)
    ]
