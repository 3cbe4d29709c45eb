"""Reading, the network and writing, overlapped. Memory is bounded by the cores, whatever the slide's size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from virtstain.geometry import Box
from virtstain.inference.crew import Pace
from virtstain.inference.stainers import Stainer, Window
from virtstain.inference.transfer import Arriving
from virtstain.nets.devices import running_on
from virtstain.slides.mask import TissueMask
from virtstain.slides.readers.base import Pixels
from virtstain.slides.writers.container import TILE, Canvas
from virtstain.slides.writers.pyramid import BLOCK, EncodedBlock, Pyramid
from virtstain.threads import Behind, ahead

_SWATHE = 16 * BLOCK
"""Blocks run down columns this wide, so that what neighbours share is still at hand on any slide."""


@dataclass(frozen=True)
class Task:
    """One block, and the cores that cover its tissue, in pixels of the view."""

    block: Box
    cores: list[Box]

    @property
    def pixels(self) -> int:
        return sum(core.clip(self.block).area for core in self.cores)


Advance = Callable[[int], None]
"""Is told of output pixels as they leave the network."""
Results = list[tuple[Box, Arriving]]
Stained = tuple[Task, list[Window], Results]
Note = Callable[[Box, list[Window], Results, Pixels], str]
"""What is to be remembered of a block, from its source, its results and its pixels before fading."""


def assemble(block: Box, results: Results, pixels: Pixels) -> Pixels:
    """Paste windows' results into `pixels`, which cover `block`."""
    for box, arriving in results:
        if (part := box.clip(block)).area:
            pixels[part.within(block)] = arriving.wait()[part.within(box)]
    return pixels


class Engine:
    """Stains `area` of the stainer's view onto a canvas of the same size."""

    def __init__(
        self, stainer: Stainer, area: Box, mask: TissueMask | None, canvas: Canvas, note: Note
    ) -> None:
        self._note = note
        self._stainer, self._area, self._mask, self._canvas = stainer, area, mask, canvas
        tasks = (
            Task(block, stainer.plan(block, mask.reach(block) if mask else None)) for block in self._blocks()
        )
        self.tasks = [task for task in tasks if task.cores]

    def remaining(self, pyramid: Pyramid) -> list[Task]:
        return [task for task in self.tasks if not pyramid.has(self._on_canvas(task.block))]

    def run(
        self, tasks: list[Task], pyramid: Pyramid, advance: Advance, make_room: Callable[[], None]
    ) -> None:
        """`make_room` is called if the stainer can start on another slide before this one is done."""
        if self._stainer.crew is None:
            self._in_turn(tasks, pyramid, advance)
            return

        def stain(task: Task, pace: Pace) -> EncodedBlock:
            windows = self._stainer.read(task.cores)
            results = [result for window in windows for result in self._stainer.run(window, pace)]
            return self._encode(pyramid, (task, windows, results))

        def handed_out() -> Iterator[Task]:
            yield from tasks
            make_room()

        with self._stainer.crew.working(stain, handed_out()) as blocks:
            for task, block in zip(tasks, blocks, strict=True):
                pyramid.commit(block)
                advance(task.pixels)

    def _in_turn(self, tasks: list[Task], pyramid: Pyramid, advance: Advance) -> None:
        with (
            ahead(self._stainer.read, (task.cores for task in tasks)) as blocks,
            Behind(partial(self._encode, pyramid), pyramid.commit) as writer,
            running_on(self._stainer.target),
        ):
            for task, windows in zip(tasks, blocks, strict=True):
                results: Results = []
                for window in windows:
                    results += self._stainer.run(window)
                    advance(window.core.clip(task.block).area)
                writer.put((task, windows, results))

    def _encode(self, pyramid: Pyramid, stained: Stained) -> EncodedBlock:
        task, windows, results = stained
        pixels = self._joined(task.block, results)
        note = self._note(task.block, windows, results, pixels)
        return pyramid.encode(self._on_canvas(task.block), self._faded(task.block, pixels), note)

    def _blocks(self) -> Iterator[Box]:
        for x in range(self._area.x, self._area.right, _SWATHE):
            yield from Box(x, self._area.y, _SWATHE, self._area.height).clip(self._area).split(BLOCK)

    def _on_canvas(self, block: Box) -> Box:
        return block.shift(-self._area.x, -self._area.y)

    def _joined(self, block: Box, results: Results) -> Pixels:
        if [box for box, _ in results] == [block]:
            return results[0][1].wait()
        return assemble(block, results, self._canvas.blank(block))

    def _faded(self, block: Box, pixels: Pixels) -> Pixels:
        """Into glass, by the mask."""
        if self._mask is not None:
            for tile in block.split(TILE):
                if (weights := self._mask.weights(tile)) is not None:
                    place, glass = tile.within(block), self._canvas.blank(tile)
                    if weights.any():
                        share = weights / np.float32(255)
                        glass = np.asarray(cv2.blendLinear(pixels[place], glass, share, 1 - share))
                    pixels[place] = glass
        return pixels
