"""The statistics of a grid of cells anchored to the slide, for `--statistics local`.

A cell's value depends on the slide alone: never on windows, the region, the mask or what ran before.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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


@dataclass
class Tiles:
    """Cells that were read together, and are measured together."""

    varied: list[Cell] = field(default_factory=list)
    pixels: Tensor | None = None
    """Those of the varied cells, ready to be sent."""
    flat: list[Cell] = field(default_factory=list)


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
        """Read the unmeasured among `cells`, and the neighbours of flat ones. Safe from any thread."""
        wanted = set(cells)
        found = self._pixels(wanted)
        flat = [cell for cell in wanted if found.get(cell, self._known.get(cell, False)) is None]
        found |= self._pixels({near for cell in flat for near in self._around(cell)} - wanted)
        varied = {cell: tile for cell, tile in found.items() if tile is not None}
        pixels = self._transfer.stage(np.stack(list(varied.values()))) if varied else None
        return Tiles(list(varied), pixels, [cell for cell in found if cell not in varied])

    def table(self, cells: Box, tiles: Tiles) -> Tensor:
        """(rows, columns, 2, channels), using `tiles` that were read ahead."""
        wanted = list(cells.points())
        self._measure(tiles)
        self._measure(self.read(wanted))  # nothing, unless they were forgotten meanwhile

        def value(cell: Cell) -> Tensor:
            self._known.move_to_end(cell)
            if (own := self._known[cell]) is not None:
                return own
            found = [known for near in self._around(cell) if (known := self._known[near]) is not None]
            return torch.stack(found).mean(0) if found else self._reference

        table = torch.stack([value(cell) for cell in wanted]).unflatten(0, cells.shape)
        while len(self._known) > _KEPT_CELLS:
            self._known.popitem(last=False)
        return table

    def _around(self, cell: Cell) -> Iterator[Cell]:
        return Box(*cell, 1, 1).grow(1).clip(self._grid).points()

    def _pixels(self, cells: set[Cell]) -> dict[Cell, Pixels | None]:
        """Of the cells that are not measured yet; None for a flat one."""
        boxes = {cell: self._box(cell) for cell in sorted(cells) if cell not in self._known}
        if not boxes:
            return {}
        around = Box.around(boxes.values())
        pixels = self._view.read(around, "reflect")
        tiles = {cell: pixels[box.within(around)] for cell, box in boxes.items()}
        return {cell: None if _is_flat(tile) else tile for cell, tile in tiles.items()}

    def _measure(self, tiles: Tiles) -> None:
        """Use `tiles` up."""
        fresh = {cell: n for n, cell in enumerate(tiles.varied) if cell not in self._known}
        if fresh and tiles.pixels is not None:
            sent = self._transfer.send(tiles.pixels)
            self._known.update(zip(fresh, self._run([sent[n] for n in fresh.values()]), strict=True))
        self._known.update(dict.fromkeys(tiles.flat))
        tiles.varied, tiles.pixels, tiles.flat = [], None, []

    def _run(self, tiles: list[Tensor]) -> list[Tensor]:
        values: list[Tensor] = []
        while waiting := tiles[len(values) :][: self._batch]:
            # Always a full batch, so that cuDNN has one shape to tune.
            batch = torch.stack(waiting + waiting[:1] * (self._batch - len(waiting)))
            try:
                values += self._net.statistics(batch)[: len(waiting)].unbind()
            except (RuntimeError, MemoryError) as error:
                if self._batch == 1 or not is_out_of_memory(error):
                    raise
                self._batch //= 2
        return values

    @cached_property
    def _reference(self) -> Tensor:
        """For glass far from any tissue: the statistics of the slide's most varied cell."""
        green = self._slide.thumbnail[..., 1].astype(np.float32)
        scale = self._view.bounds.width / green.shape[1]
        window = (max(round(self._size / scale), 2),) * 2
        variance = cv2.blur(green * green, window) - cv2.blur(green, window) ** 2
        x, y = (int((index + 0.5) * scale - self._size / 2) for index in cv2.minMaxLoc(variance)[3])
        tile = self._transfer.stage(self._view.read(self._inside(x, y), "reflect"))
        return self._run([self._transfer.send(tile)])[0]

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
