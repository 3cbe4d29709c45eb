"""Layers without padding, which take an image a band of rows at a time.

A stage keeps the few rows that its next output needs, so nothing is computed twice and the margin shrinks
from layer to layer. A CPU takes bands that fit its cache; a GPU takes the whole window as one band.
Tensors are (1, C, H, W), channels last.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from virtstain.geometry import Box, ceil_div

Push = Callable[[Tensor], Tensor | None]
"""Takes the next rows of the input; returns the next rows of the output, or None if there are none yet."""


class Normaliser(Protocol):
    def __call__(self, x: Tensor, layer: int, place: Place, relu: bool) -> Tensor:
        """Normalise the rows of `layer` that start at `place`."""


@dataclass(frozen=True)
class Place:
    """Where a tensor starts, in its own pixels, and how many slide pixels one of those spans."""

    x: int
    y: int
    span: int


class Stage(Protocol):
    def needs(self, output: Box) -> Box:
        """The input from which `output` is computed."""

    def open(self, place: Place, normaliser: Normaliser | None) -> tuple[Push, Place]:
        """Start on an input at `place`. Also returns where the output starts."""


def empty(like: Tensor, height: int, width: int, channels: int | None = None) -> Tensor:
    """An uninitialised channels-last tensor."""
    return like.new_empty(len(like), height, width, channels or like.shape[1]).permute(0, 3, 1, 2)


def join(top: Tensor | None, bottom: Tensor) -> Tensor:
    """Down the rows, always channels last. `torch.cat` would copy on one core."""
    if top is None or not top.shape[2]:
        return bottom
    both = empty(max(top, bottom, key=Tensor.element_size), top.shape[2] + bottom.shape[2], top.shape[3])
    both[:, :, : top.shape[2]], both[:, :, top.shape[2] :] = top, bottom
    return both


@dataclass(frozen=True)
class Sweep:
    """Slides a `size` x `size` kernel, whose output `o` starts at input `o * stride + first`."""

    kernel: Callable[[Tensor], Tensor]
    size: int
    first: int
    stride: int = 1
    up: int = 1
    """The kernel makes `up` x `up` output pixels at each position."""

    def needs(self, output: Box) -> Box:
        steps = output.cells(self.up).scale(self.stride).shift(self.first, self.first)
        extra = self.size - self.stride
        return Box(steps.x, steps.y, steps.width + extra, steps.height + extra)

    def open(self, place: Place, normaliser: Normaliser | None) -> tuple[Push, Place]:
        x, y = (ceil_div(start - self.first, self.stride) for start in (place.x, place.y))
        left, top = x * self.stride + self.first - place.x, y * self.stride + self.first - place.y
        kept: Tensor | None = None

        def push(rows: Tensor) -> Tensor | None:
            nonlocal kept, top
            rows = join(kept, rows[..., left:])
            if rows.shape[2] - top < self.size:
                kept = rows
                return None
            rows, top = rows[:, :, top:], 0
            steps = (rows.shape[2] - self.size) // self.stride + 1
            # A copy, so that the band that it is cut from can be freed.
            kept = rows[:, :, steps * self.stride :].clone() if self.size > 1 else None
            return self.kernel(rows)

        return push, Place(x * self.up, y * self.up, place.span * self.stride // self.up)


@dataclass(frozen=True)
class Normalise:
    """Hands the rows to the window's normaliser, which knows the statistics at each place."""

    layer: int
    relu: bool

    def needs(self, output: Box) -> Box:
        return output

    def open(self, place: Place, normaliser: Normaliser | None) -> tuple[Push, Place]:
        assert normaliser is not None
        y = place.y

        def push(rows: Tensor) -> Tensor:
            nonlocal y
            here, y = replace(place, y=y), y + rows.shape[2]
            return normaliser(rows, self.layer, here, self.relu)

        return push, place


@dataclass(frozen=True)
class Chain:
    stages: Sequence[Stage]

    def needs(self, output: Box) -> Box:
        for stage in reversed(self.stages):
            output = stage.needs(output)
        return output

    def open(self, place: Place, normaliser: Normaliser | None) -> tuple[Push, Place]:
        pushes = []
        for stage in self.stages:
            step, place = stage.open(place, normaliser)
            pushes.append(step)

        def push(rows: Tensor) -> Tensor | None:
            for step in pushes:
                output = step(rows)
                if output is None:
                    return None
                rows = output
            return rows

        return push, place


@dataclass(frozen=True)
class Residual:
    """Adds the input to what `branch` makes of it."""

    branch: Stage

    def needs(self, output: Box) -> Box:
        return self.branch.needs(output)

    def open(self, place: Place, normaliser: Normaliser | None) -> tuple[Push, Place]:
        branch, start = self.branch.open(place, normaliser)
        left, top = start.x - place.x, start.y - place.y
        waiting: deque[Tensor] = deque()

        def push(rows: Tensor) -> Tensor | None:
            nonlocal top
            waiting.append(rows)
            output, done = branch(rows), 0
            while output is not None and done < output.shape[2]:
                part = waiting[0][:, :, top : top + output.shape[2] - done, left : left + output.shape[3]]
                output[:, :, done : done + part.shape[2]].add_(part)
                done, top = done + part.shape[2], top + part.shape[2]
                if top >= waiting[0].shape[2]:
                    top -= waiting.popleft().shape[2]
            if waiting and output is not None:
                # A copy, so that the band that it is cut from can be freed.
                waiting[0], top = waiting[0][:, :, top:].clone(), 0
            return output

        return push, start
