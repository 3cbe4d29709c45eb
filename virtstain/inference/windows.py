"""Choosing the windows that cover a block's tissue. Their cut never changes the result, only its cost."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from virtstain.geometry import Box
from virtstain.slides.mask import CELL
from virtstain.slides.writers.container import TILE
from virtstain.slides.writers.pyramid import BLOCK


@dataclass(frozen=True)
class Planner:
    """Merges a block's tiles where sharing their overlap costs less than skipping the glass between them."""

    overhead: int
    """What a window's overlap costs, as pixels added to each side's length."""
    any_shape: bool
    """Trim windows to the tissue. Otherwise they are squares of three sizes, since cuDNN tunes each shape."""

    def cores(self, block: Box, needed: NDArray[np.bool_] | None) -> list[Box]:
        """`needed` marks the mask cells under `block`; None is all. Squares may reach beyond the block."""
        cells = block.cells(CELL)
        wanted = np.ones(cells.shape, bool) if needed is None else needed

        def plan(box: Box) -> list[Box]:
            part = box.clip(block)
            under = wanted[part.cells(CELL).within(cells)]
            if not part.area or not under.any():
                return []
            if self.any_shape:
                rows, columns = (np.flatnonzero(under.any(axis)).tolist() for axis in (1, 0))
                tight = Box.from_edges(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
                box = tight.shift(part.x // CELL, part.y // CELL).scale(CELL).clip(part)
            side = max(box.shape)
            if side <= (TILE // 4 if self.any_shape else TILE) or (box == part and under.all()):
                return [box]
            quarters = [core for quarter in box.split((side + 1) // 2) for core in plan(quarter)]
            return min([box], quarters, key=self._cost)

        return plan(Box(block.x, block.y, BLOCK, BLOCK))

    def _cost(self, cores: list[Box]) -> int:
        return sum((core.width + self.overhead) * (core.height + self.overhead) for core in cores)


def paper_spans(length: int, size: int, overlap: int, least: int) -> list[tuple[range, range]]:
    """Along one axis: each fixed window, clipped to the image, and the part of it that is kept."""
    step = size - overlap
    starts = range(0, max(length - overlap, 1), step)
    cuts = [0, *(start + overlap // 2 for start in starts[1:]), length]
    return [
        (range(min(start, max(length - least, 0)), min(start + size, length)), range(cuts[n], cuts[n + 1]))
        for n, start in enumerate(starts)
    ]
