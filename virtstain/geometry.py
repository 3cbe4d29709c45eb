"""Boxes and grids. Geometry is x, y and arrays are row, column; `Box` is where the two meet."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def whole_numbers(text: str, count: int) -> list[int] | None:
    """Numbers as people type them, between commas, semicolons, spaces or an x; None if `text` is not that."""
    parts = re.split(r"\s*[,;xX\u00d7]\s*|\s+", text.strip(" ()[]"))
    matches = [re.fullmatch(r"([+-]?\d{1,12})(?:\.0*)?", part) for part in parts]
    numbers = [int(match[1]) for match in matches if match]
    return numbers if len(numbers) == len(parts) == count else None


@dataclass(frozen=True, slots=True)
class Box:
    """A rectangle of whole pixels. The frame is that of whatever takes or returns it."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def from_edges(cls, left: int, top: int, right: int, bottom: int) -> Box:
        return cls(left, top, max(right - left, 0), max(bottom - top, 0))

    @classmethod
    def of_shape(cls, shape: tuple[int, ...]) -> Box:
        """The box that an image array of this shape fills."""
        return cls(0, 0, shape[1], shape[0])

    @classmethod
    def around(cls, boxes: Iterable[Box]) -> Box:
        """The smallest box that holds all of `boxes`."""
        left, top, right, bottom = zip(*((b.x, b.y, b.right, b.bottom) for b in boxes), strict=True)
        return cls.from_edges(min(left), min(top), max(right), max(bottom))

    @property
    def right(self) -> int:
        return self.x + self.width

    @property
    def bottom(self) -> int:
        return self.y + self.height

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.height, self.width

    @property
    def slices(self) -> tuple[slice, slice]:
        """This box as an index into an array that starts at 0, 0."""
        return slice(self.y, self.bottom), slice(self.x, self.right)

    def within(self, outer: Box) -> tuple[slice, slice]:
        """This box as an index into an array that holds `outer`."""
        return self.shift(-outer.x, -outer.y).slices

    def shift(self, x: int, y: int) -> Box:
        return Box(self.x + x, self.y + y, self.width, self.height)

    def grow(self, margin: int) -> Box:
        return Box(self.x - margin, self.y - margin, self.width + 2 * margin, self.height + 2 * margin)

    def clip(self, other: Box) -> Box:
        """The part of this box inside `other`; its area is 0 if there is none."""
        left, top = max(self.x, other.x), max(self.y, other.y)
        return Box.from_edges(left, top, min(self.right, other.right), min(self.bottom, other.bottom))

    def scale(self, factor: int) -> Box:
        return Box(self.x * factor, self.y * factor, self.width * factor, self.height * factor)

    def cells(self, size: int) -> Box:
        """The cells that this box touches, in a grid of `size` anchored at 0, 0."""
        right, bottom = ceil_div(self.right, size), ceil_div(self.bottom, size)
        return Box.from_edges(self.x // size, self.y // size, right, bottom)

    def lattice(self, size: int) -> Box:
        """The cells whose centre pixel lies in this box, in a grid of `size` anchored at 0, 0."""
        edges = self.x, self.y, self.right, self.bottom
        return Box.from_edges(*(ceil_div(edge - size // 2, size) for edge in edges))

    def align(self, size: int) -> Box:
        """This box grown outward to multiples of `size`."""
        return self.cells(size).scale(size)

    def points(self) -> Iterator[tuple[int, int]]:
        """Every x, y in the box, row by row."""
        return ((x, y) for y in range(self.y, self.bottom) for x in range(self.x, self.right))

    def split(self, size: int) -> Iterator[Box]:
        """Cut into squares from the top left corner, row by row; the last ones are clipped."""
        for y in range(self.y, self.bottom, size):
            for x in range(self.x, self.right, size):
                yield Box(x, y, size, size).clip(self)

    def __str__(self) -> str:
        return f"{self.x},{self.y},{self.width},{self.height}"
