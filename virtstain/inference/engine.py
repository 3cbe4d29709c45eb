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
Note = Callable[[Box, list[Window], Results], str]
"""What is to be remembered of a block, from its source and its results before fading."""
Take = Callable[[Arriving], Pixels]
"""Picks an image from a window's result: the virtual stain, or the marker map."""


@dataclass(frozen=True)
class Destination:
    """One of the images that a run writes."""

    pyramid: Pyramid
    canvas: Canvas
    take: Take


Encoded = list[tuple[Pyramid, EncodedBlock]]


def assemble(block: Box, results: Results, pixels: Pixels, take: Take = Arriving.wait) -> Pixels:
    """Paste windows' results into `pixels`, which cover `block`."""
    for box, arriving in results:
        if (part := box.clip(block)).area:
            pixels[part.within(block)] = take(arriving)[part.within(box)]
    return pixels


class Engine:
    """Stains `area` of the stainer's view onto canvases of the same size."""

    def __init__(self, stainer: Stainer, area: Box, mask: TissueMask | None, note: Note) -> None:
        self._note = note
        self._stainer, self._area, self._mask = stainer, area, mask
        tasks = (
            Task(block, stainer.plan(block, mask.reach(block) if mask else None)) for block in self._blocks()
        )
        self.tasks = [task for task in tasks if task.cores]

    def remaining(self, destinations: list[Destination]) -> list[Task]:
        return [task for task in self.tasks if self._lacking(destinations, task)]

    def run(
        self,
        tasks: list[Task],
        destinations: list[Destination],
        advance: Advance,
        make_room: Callable[[], None],
    ) -> None:
        """`make_room` is called if the stainer can start on another slide before this one is done."""
        if self._stainer.crew is None:
            self._in_turn(tasks, destinations, advance)
            return

        def stain(task: Task, pace: Pace) -> Encoded:
            windows = self._stainer.read(task.cores)
            results = [result for window in windows for result in self._stainer.run(window, pace)]
            return self._encode(destinations, (task, windows, results))

        def handed_out() -> Iterator[Task]:
            yield from tasks
            make_room()

        with self._stainer.crew.working(stain, handed_out()) as blocks:
            for task, encoded in zip(tasks, blocks, strict=True):
                _commit(encoded)
                advance(task.pixels)

    def _in_turn(self, tasks: list[Task], destinations: list[Destination], advance: Advance) -> None:
        with (
            ahead(self._stainer.read, (task.cores for task in tasks)) as blocks,
            Behind(partial(self._encode, destinations), _commit) as writer,
            running_on(self._stainer.target),
        ):
            for task, windows in zip(tasks, blocks, strict=True):
                results: Results = []
                for window in windows:
                    results += self._stainer.run(window)
                    advance(window.core.clip(task.block).area)
                writer.put((task, windows, results))

    def _encode(self, destinations: list[Destination], stained: Stained) -> Encoded:
        task, windows, results = stained
        note, encoded = self._note(task.block, windows, results), []
        for destination in self._lacking(destinations, task):
            pixels = self._faded(
                task.block, self._joined(task.block, results, destination), destination.canvas
            )
            encoded.append(
                (destination.pyramid, destination.pyramid.encode(self._on_canvas(task.block), pixels, note))
            )
        return encoded

    def _lacking(self, destinations: list[Destination], task: Task) -> list[Destination]:
        return [each for each in destinations if not each.pyramid.has(self._on_canvas(task.block))]

    def _blocks(self) -> Iterator[Box]:
        for x in range(self._area.x, self._area.right, _SWATHE):
            yield from Box(x, self._area.y, _SWATHE, self._area.height).clip(self._area).split(BLOCK)

    def _on_canvas(self, block: Box) -> Box:
        return block.shift(-self._area.x, -self._area.y)

    def _joined(self, block: Box, results: Results, destination: Destination) -> Pixels:
        if [box for box, _ in results] == [block]:
            return destination.take(results[0][1])
        return assemble(block, results, destination.canvas.blank(block), destination.take)

    def _faded(self, block: Box, pixels: Pixels, canvas: Canvas) -> Pixels:
        """Into glass, by the mask."""
        if self._mask is not None:
            for tile in block.split(TILE):
                if (weights := self._mask.weights(tile)) is not None:
                    place, glass = tile.within(block), canvas.blank(tile)
                    if weights.any():
                        share = weights / np.float32(255)
                        glass = np.asarray(cv2.blendLinear(pixels[place], glass, share, 1 - share))
                    pixels[place] = glass
        return pixels


def _commit(encoded: Encoded) -> None:
    for pyramid, block in encoded:
        pyramid.commit(block)
