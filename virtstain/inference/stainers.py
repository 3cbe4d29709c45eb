"""The three ways to get normalisation statistics, behind one interface for the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from virtstain.errors import DeviceError, SlideError, UsageError
from virtstain.geometry import Box
from virtstain.inference.crew import Crew, Pace
from virtstain.inference.eight_bits import FP8, INT8, in_8_bits
from virtstain.inference.local import CellStatistics, Tiles
from virtstain.inference.options import InferOptions, Statistics
from virtstain.inference.transfer import Arriving, Transfer
from virtstain.inference.windows import Planner, paper_spans
from virtstain.modelstore.model import Model
from virtstain.nets.alone import LEAST_SIDE, AloneGenerator
from virtstain.nets.architecture import STRIDE
from virtstain.nets.devices import choose_target, is_out_of_memory, precision_of
from virtstain.nets.fast import FastGenerator, FastNetwork
from virtstain.nets.field import FieldNormaliser
from virtstain.nets.generator import Generator
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import Builder, layout_for
from virtstain.nets.marker.fast import FastMarkerNetwork
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.nets.pixels import head_to_pixels
from virtstain.slides.mask import CELL
from virtstain.slides.slide import Slide
from virtstain.slides.view import View
from virtstain.slides.writers.container import TILE

_LEAST_CORE = 64
_START_COST = 2 * 10**11
"""In pixels times weights: oneDNN generates code for every shape, which takes about 25 ms a window."""
_CELL_BATCH_PIXELS = 3 << 19


@dataclass(frozen=True)
class Window:
    """`pixels` cover `seen`, and the result is kept on `core`."""

    core: Box
    seen: Box
    pixels: Tensor
    cells: Tiles = field(default_factory=Tiles)


class Stainer(ABC):
    """A model made ready for a device. `begin` each slide, then `plan`, `read` and `run` its windows."""

    statistics: Statistics
    view: View
    crew: Crew | None = None
    """Where no bit depends on the number of threads. Then copies of the stainer can work side by side."""

    def __init__(self, model: Model, target: Target) -> None:
        self.model, self.target = model, target
        self.precision, self.transfer = precision_of(target), Transfer(target.device)

    def begin(self, slide: Slide, view: View) -> None:
        self.view = view

    @abstractmethod
    def plan(self, block: Box, needed: NDArray[np.bool_] | None) -> list[Box]:
        """Cores that cover the `needed` mask cells of a block of the view."""

    def read(self, cores: list[Box]) -> list[Window]:
        """One block's windows. Safe from reader threads."""
        return [self._window(core) for core in cores]

    @abstractmethod
    def _window(self, core: Box) -> Window: ...

    @abstractmethod
    def run(self, window: Window, pace: Pace = lambda: None) -> Iterator[tuple[Box, Arriving]]:
        """Results that together cover the core, each with the box that it holds.

        `pace` is called between steps.
        """


def make_stainer(model: Model, options: InferOptions) -> Stainer:
    card, is_narrow = model.card, options.precision in (INT8, FP8)
    target = choose_target(options.device, None if is_narrow else options.precision)
    statistics = Statistics(options.statistics or card.statistics)
    if statistics == Statistics.MODEL and card.architecture.norm == "instance":
        raise UsageError(f"The model {card.name} stores no statistics. Use --statistics local.")
    if statistics != Statistics.MODEL and card.architecture.norm == "none":
        raise UsageError(
            f"The model {card.name} has no norms to take statistics for. Leave --statistics out."
        )
    if statistics != Statistics.MODEL and card.architecture.family == "marker":
        raise UsageError(
            f"The model {card.name} runs only with its stored statistics. Leave --statistics out."
        )
    if is_narrow and statistics != Statistics.MODEL:
        raise UsageError(
            f"--precision {options.precision} needs stored statistics, not {statistics}. Leave it out."
        )
    kinds = {Statistics.MODEL: FoldedStainer, Statistics.LOCAL: LocalStainer, Statistics.TILE: TileStainer}
    return kinds[statistics](model, target, options)


class FoldedStainer(Stainer):
    """Each pixel depends only on its surroundings, so windows can be cut anywhere."""

    statistics = Statistics.MODEL
    _net: FastNetwork

    def __init__(self, model: Model, target: Target, options: InferOptions) -> None:
        super().__init__(model, target)
        fold = self.statistics == Statistics.MODEL
        if fold and (net := in_8_bits(model, target, options.precision)):
            self._net, self.precision = net, options.precision or INT8
            self.crew = Crew() if self.precision == INT8 else None
        elif isinstance(model.generator, MarkerNetwork):
            self._net = FastMarkerNetwork(model.generator, target)
        else:
            self._net = FastGenerator(Builder(model.generator, target, layout_for(target.device), fold))
        margin = self._net.margin
        overlap = 2 * margin if options.overlap is None else options.overlap
        if overlap < 2 * margin:
            raise UsageError(
                f"--overlap {overlap} would leave seams: {model.card.name} needs at least {2 * margin}. "
                "Leave it out."
            )
        self._core_limit: int | None = None
        if options.tile_size is not None:
            self._core_limit = (options.tile_size - overlap) // STRIDE * STRIDE
            if self._core_limit < 4 * STRIDE:
                raise UsageError(
                    f"--tile-size {options.tile_size} leaves no room inside an overlap of {overlap}. "
                    f"Use at least {overlap + 4 * STRIDE}."
                )
        self._given_limit = self._core_limit
        weights = sum(weight.numel() for weight in model.generator.parameters())
        # Most of a marker branch's weights act on every 16th pixel, not on every 4th.
        weights //= 8 if isinstance(model.generator, MarkerNetwork) else 1
        start = min(_START_COST // weights, TILE**2) if target.device.type == "cpu" else None
        self._planner = Planner(margin, start)

    def begin(self, slide: Slide, view: View) -> None:
        super().begin(slide, view)
        self._core_limit = self._given_limit  # the memory that the last slide lacked may be free again

    def plan(self, block: Box, needed: NDArray[np.bool_] | None) -> list[Box]:
        cores = [core.align(STRIDE) for core in self._planner.cores(block, needed)]
        return [part for core in cores for part in self._cut(core) if part.clip(block).area]

    def _window(self, core: Box) -> Window:
        seen = core.grow(self._net.margin)
        return Window(core, seen, self.transfer.stage(self.view.read(seen, "reflect")))

    def run(self, window: Window, pace: Pace = lambda: None) -> Iterator[tuple[Box, Arriving]]:
        waiting = [window.core]
        while waiting:
            core, *rest = self._cut(waiting.pop())
            waiting += rest
            try:
                seen = core.grow(self._net.margin)
                pixels = self.transfer.send(window.pixels)[seen.within(window.seen)]
                bands = self._net.bands(pixels, core, self._normaliser(window), pace)
                result = self.transfer.fetch(bands, core, self._net.to_pixels)
            except (RuntimeError, MemoryError) as error:
                self._shrink(core, error)
                waiting.append(core)
            else:
                yield core, result

    def _normaliser(self, window: Window) -> FieldNormaliser | None:
        return None

    def _cut(self, core: Box) -> list[Box]:
        return [core] if self._core_limit is None else list(core.split(self._core_limit))

    def _shrink(self, core: Box, error: Exception) -> None:
        if not is_out_of_memory(error):
            raise error
        if max(core.shape) <= _LEAST_CORE:
            raise _no_memory(self.target, "Free its memory") from error
        self._core_limit = max(core.cells(2).align(STRIDE).shape)
        torch.cuda.empty_cache()


class LocalStainer(FoldedStainer):
    """Statistics are a smooth field over the slide, which a first pass measures cell by cell."""

    statistics = Statistics.LOCAL

    def __init__(self, model: Model, target: Target, options: InferOptions) -> None:
        super().__init__(model, target, options)
        assert isinstance(model.generator, Generator)
        self._alone = AloneGenerator(model.generator, target, careful=False)
        self._channels = [unit.conv.out_channels for _, unit in model.generator.named_units()]
        self._cell_size = model.card.cell_px

    def begin(self, slide: Slide, view: View) -> None:
        super().begin(slide, view)
        batch = 1 if self.target.device.type == "cpu" else max(_CELL_BATCH_PIXELS // self._cell_size**2, 1)
        self._cells = CellStatistics(slide, view, self._cell_size, self._alone, self.transfer, batch)

    def read(self, cores: list[Box]) -> list[Window]:
        windows = super().read(cores)
        tiles = self._cells.read(cell for w in windows for cell in self._cells.cells_for(w.seen).points())
        return [replace(window, cells=tiles) for window in windows]

    def _normaliser(self, window: Window) -> FieldNormaliser:
        cells = self._cells.cells_for(window.seen)
        return FieldNormaliser(
            self._cells.table(cells, window.cells), cells, self._cell_size, window.seen, self._channels
        )


class TileStainer(Stainer):
    """The paper's way: each window of a fixed grid alone. It has seams."""

    statistics = Statistics.TILE

    def __init__(self, model: Model, target: Target, options: InferOptions) -> None:
        super().__init__(model, target)
        assert isinstance(model.generator, Generator)
        self._net = AloneGenerator(model.generator, target, careful=True)
        self._size = options.tile_size or TILE
        self._overlap = self._size // 4 if options.overlap is None else options.overlap
        if self._size - self._overlap < LEAST_SIDE:
            raise UsageError(f"--overlap {self._overlap} leaves no room inside --tile-size {self._size}.")

    def begin(self, slide: Slide, view: View) -> None:
        super().begin(slide, view)
        if min(view.bounds.shape) < LEAST_SIDE:
            raise SlideError(
                f"{slide.path} is under {LEAST_SIDE} px at the model's scale. Use --statistics local."
            )
        self._rows, self._columns = (
            {kept: seen for seen, kept in paper_spans(length, self._size, self._overlap, LEAST_SIDE)}
            for length in view.bounds.shape
        )

    def plan(self, block: Box, needed: NDArray[np.bool_] | None) -> list[Box]:
        rows = [y for y in self._rows if y.start < block.bottom and y.stop > block.y]
        columns = [x for x in self._columns if x.start < block.right and x.stop > block.x]
        cores = [_box(x, y) for y in rows for x in columns]
        cells = block.cells(CELL)
        return [c for c in cores if needed is None or needed[c.clip(block).cells(CELL).within(cells)].any()]

    def _window(self, core: Box) -> Window:
        seen = _box(self._columns[range(core.x, core.right)], self._rows[range(core.y, core.bottom)])
        return Window(core, seen, self.transfer.stage(self.view.read(seen)))

    def run(self, window: Window, pace: Pace = lambda: None) -> Iterator[tuple[Box, Arriving]]:
        try:
            head = self._net(self.transfer.send(window.pixels)[None])
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                # A smaller window would have other statistics, so it is not taken unasked.
                raise _no_memory(self.target, "Lower --tile-size") from error
            raise
        kept = head[(..., *window.core.within(window.seen))]
        yield window.core, self.transfer.fetch([(kept, head.new_empty(0))], window.core, head_to_pixels)


def _box(columns: range, rows: range) -> Box:
    return Box(columns.start, rows.start, len(columns), len(rows))


def _no_memory(target: Target, remedy: str) -> DeviceError:
    return DeviceError(f"{target.device} is out of memory. {remedy} or choose another --device.")
