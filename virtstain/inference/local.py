"""The statistics of a grid of cells anchored to the slide, for `--statistics local`.

A cell's value depends on the slide alone: never on windows, the region, the mask or what ran before.
"""

from collections import OrderedDict
from collections.abc import Iterable
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor

from virtstain.geometry import Box
from virtstain.inference.transfer import Transfer
from virtstain.nets.alone import LEAST_SIDE, AloneGenerator
from virtstain.nets.devices import is_out_of_memory
from virtstain.slides.readers.base import Pixels
from virtstain.slides.slide import Slide
from virtstain.slides.view import View

Cell = tuple[int, int]
Tiles = dict[Cell, Tensor | None]
"""Cells' pixels, ready to be sent; None for a flat cell."""

FLAT = 4.0
"""A cell whose pixels deviate by fewer grey levels is bare glass. Its own statistics would blow up its noise
and wash out the tissue beside it, so it takes those of its neighbours."""
_KEPT_CELLS = 2048
"""Enough for the row of blocks above the present one, in the engine's order."""


class CellStatistics:
    def __init__(
        self, slide: Slide, view: View, cell_size: int, net: AloneGenerator, transfer: Transfer, batch: int
    ) -> None:
        self._slide, self._view, self._size = slide, view, cell_size
        self._net, self._transfer, self._batch = net, transfer, batch
        self._grid = view.bounds.cells(cell_size)
        self._known: OrderedDict[Cell, Tensor | None] = OrderedDict()

    def cells_for(self, window: Box) -> Box:
        """The cells between whose centres `window` lies."""
        inside = window.clip(self._view.bounds)
        return inside.grow(self._size // 2).cells(self._size).clip(self._grid)

    def read(self, cells: Iterable[Cell]) -> Tiles:
        """Read those of `cells` that have not been measured yet. Safe from reader threads."""
        boxes = {cell: self._box(cell) for cell in cells if cell not in self._known}
        if not boxes:
            return {}
        around = Box.around(boxes.values())
        pixels = self._view.read(around, "reflect")
        tiles = {cell: np.ascontiguousarray(pixels[box.within(around)]) for cell, box in boxes.items()}
        return {cell: None if _is_flat(tile) else self._transfer.stage(tile) for cell, tile in tiles.items()}

    def table(self, cells: Box, tiles: Tiles) -> Tensor:
        """(rows, columns, 2, channels), using `tiles` that were read ahead."""
        own = self._measure(list(cells.points()), tiles)
        near = {
            cell: list(Box(*cell, 1, 1).grow(1).clip(self._grid).points())
            for cell in own
            if own[cell] is None
        }
        around = (
            self._measure(sorted({cell for group in near.values() for cell in group} - own.keys()), {}) | own
        )

        def value(cell: Cell) -> Tensor:
            found = [v for other in near.get(cell, [cell]) if (v := around[other]) is not None]
            return (
                self._reference if not found else found[0] if len(found) == 1 else torch.stack(found).mean(0)
            )

        return torch.stack([value(cell) for cell in own]).unflatten(0, cells.shape)

    def _measure(self, cells: list[Cell], tiles: Tiles) -> dict[Cell, Tensor | None]:
        tiles = tiles | self.read(cell for cell in cells if cell not in tiles)
        values = {cell: self._known.pop(cell, None) for cell in cells if cell in self._known}
        fresh = {cell: tile for cell in cells if cell not in values and (tile := tiles[cell]) is not None}
        values |= zip(fresh, self._run(list(fresh.values())), strict=True)
        values = {cell: values.get(cell) for cell in cells}
        self._known.update(values)
        while len(self._known) > _KEPT_CELLS:
            self._known.popitem(last=False)
        return values

    def _run(self, tiles: list[Tensor]) -> list[Tensor]:
        values: list[Tensor] = []
        while waiting := tiles[len(values) :]:
            # Powers of four keep the number of shapes that cuDNN tunes small.
            count = min(self._batch, 4 ** ((len(waiting).bit_length() - 1) // 2))
            try:
                batch = torch.stack([self._transfer.send(tile) for tile in waiting[:count]])
                values += self._net.statistics(batch).unbind()
            except (RuntimeError, MemoryError) as error:
                if count == 1 or not is_out_of_memory(error):
                    raise
                self._batch = max(count // 4, 1)
        return values

    @cached_property
    def _reference(self) -> Tensor:
        """For glass far from any tissue: the statistics of the slide's most varied cell."""
        green = self._slide.thumbnail[..., 1].astype(np.float32)
        scale = self._view.bounds.width / green.shape[1]
        window = (max(round(self._size / scale), 2),) * 2
        variance = cv2.blur(green * green, window) - cv2.blur(green, window) ** 2
        x, y = (int((index + 0.5) * scale - self._size / 2) for index in cv2.minMaxLoc(variance)[3])
        return self._run([self._transfer.stage(self._view.read(self._inside(x, y), "reflect"))])[0]

    def _box(self, cell: Cell) -> Box:
        return self._inside(cell[0] * self._size, cell[1] * self._size)

    def _inside(self, x: int, y: int) -> Box:
        """A cell's worth of pixels near x, y, moved inward at the slide's border."""
        bounds = self._view.bounds
        height, width = (max(min(self._size, side), LEAST_SIDE) for side in bounds.shape)
        return Box(
            max(min(x, bounds.width - width), 0), max(min(y, bounds.height - height), 0), width, height
        )


def _is_flat(tile: Pixels) -> bool:
    return bool(cv2.meanStdDev(tile)[1].max() < FLAT)
