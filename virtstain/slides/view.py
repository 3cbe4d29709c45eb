"""A slide at one scale. Pieces read separately equal the whole, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import cv2
import numpy as np

from virtstain.geometry import Box
from virtstain.slides.readers.base import Pixels, Reader
from virtstain.threads import ahead

SNAP = 0.10
"""A scale this close to a stored level, or to a whole multiple of one, is read without interpolation."""

_PIECE = 4096
"""The side, in stored pixels, of what is held at once while shrinking."""


@dataclass(frozen=True)
class View:
    """Coordinates are this view's pixels; multiply them by `downsample` for level 0."""

    reader: Reader
    level: int
    factor: Fraction
    """Pixels of the level to one of the view. Its denominator is a power of two, so that the resampling
    weights are exact in floating point and repeat exactly along the slide."""
    slide_mpp: float | None

    @classmethod
    def near(cls, reader: Reader, downsample: float, slide_mpp: float | None) -> View:
        """The sharpest cheap view within `SNAP` of `downsample`, else one resampled to within 2% of it."""
        levels = [(i, level.downsample) for i, level in enumerate(reader.levels) if level.exact]
        for index, stored in reversed(levels):
            whole = max(round(downsample / stored), 1)
            if abs(whole * stored / downsample - 1) <= SNAP:
                return cls(reader, index, Fraction(whole), slide_mpp)
        index, stored = max((level for level in levels if level[1] <= downsample), default=levels[0])
        period = 32 * 2 ** max(math.ceil(math.log2(stored / downsample)), 0)
        return cls(reader, index, Fraction(round(downsample / stored * period), period), slide_mpp)

    @classmethod
    def rough(cls, reader: Reader, downsample: float, slide_mpp: float | None) -> View:
        """The cheapest view that is no coarser than `downsample`, and at most twice as fine."""
        index = max(
            i for i, level in enumerate(reader.levels) if not i or level.downsample <= downsample * 1.01
        )
        steps = math.floor(math.log2(downsample * 1.01 / reader.levels[index].downsample))
        return cls(reader, index, Fraction(2 ** max(steps, 0)), slide_mpp)

    @property
    def downsample(self) -> float:
        return float(self.reader.levels[self.level].downsample * self.factor)

    @property
    def mpp(self) -> float:
        """The true pixel size, in microns."""
        assert self.slide_mpp is not None
        return self.slide_mpp * self.downsample

    @property
    def bounds(self) -> Box:
        base = self.reader.levels[0]
        return Box(0, 0, *(max(int(side / self.downsample), 1) for side in (base.width, base.height)))

    def covering(self, box: Box, downsample: float = 1) -> Box:
        """The part of this view under `box`, which is in pixels of another scale (level 0 by default)."""
        scale = downsample / self.downsample
        left, top = math.floor(box.x * scale), math.floor(box.y * scale)
        return Box.from_edges(left, top, math.ceil(box.right * scale), math.ceil(box.bottom * scale))

    def to_base(self, box: Box) -> Box:
        """`box` in level-0 pixels."""
        return Box.from_edges(
            *(round(edge * self.downsample) for edge in (box.x, box.y, box.right, box.bottom))
        )

    def read(self, box: Box, outside: Literal["white", "reflect", "edge"] = "white") -> Pixels:
        """RGB pixels as (height, width, 3). `outside` says what lies beyond the slide."""
        inside = box.clip(self.bounds)
        if inside == box and box.area:
            return self._read_inside(box)
        if outside == "white":
            pixels = np.full((*box.shape, 3), 255, np.uint8)
            if inside.area:
                pixels[inside.within(box)] = self._read_inside(inside)
            return pixels
        # What is mirrored may lie beyond `box`.
        reach = max(-box.x, -box.y, box.right - self.bounds.right, box.bottom - self.bounds.bottom)
        inside = box.grow(reach + 1).clip(self.bounds)
        return extend(self._read_inside(inside), inside, box, outside)

    def read_large(self, box: Box) -> Pixels:
        """Like `read`, on all cores, and holding only a piece of the stored level for each."""
        pixels = np.empty((*box.shape, 3), np.uint8)
        pieces = list(box.split(max(int(_PIECE / 2 / self.factor), 1)))
        with ahead(lambda piece: self.read(piece, "edge"), pieces) as results:
            for piece, result in zip(pieces, results, strict=True):
                pixels[piece.within(box)] = result
        return pixels

    def _read_inside(self, box: Box) -> Pixels:
        side = max(int(_PIECE / self.factor), 1)
        return self._resample(box) if max(box.shape) <= side else in_pieces(box, side, self._resample)

    def _resample(self, box: Box) -> Pixels:
        shrink = 1
        if self.factor.denominator == 1:
            shrink = math.gcd(self.factor.numerator, self.reader.levels[self.level].max_shrink)
        factor = self.factor / shrink
        if factor == 1:
            return self._stored(box, shrink)
        periods = box.cells(factor.denominator)
        if factor < 1:
            periods = periods.grow(2)  # interpolation looks at neighbours
        target = periods.scale(factor.denominator)
        method = cv2.INTER_AREA if factor > 1 else cv2.INTER_LINEAR_EXACT
        stored = self._stored(periods.scale(factor.numerator), shrink)
        resized = cv2.resize(stored, (target.width, target.height), interpolation=method)
        return np.ascontiguousarray(resized[box.within(target)])

    def _stored(self, box: Box, shrink: int) -> Pixels:
        level = self.reader.levels[self.level]
        bounds = Box(0, 0, max(level.width // shrink, 1), max(level.height // shrink, 1))
        if box.clip(bounds) == box:
            return self.reader.read(self.level, box, shrink)
        inside = box.grow(1).clip(bounds)
        return extend(self.reader.read(self.level, inside, shrink), inside, box, "edge")


def in_pieces(box: Box, side: int, draw: Callable[[Box], Pixels]) -> Pixels:
    """`box`, drawn in squares of at most `side` pixels."""
    pixels = np.empty((*box.shape, 3), np.uint8)
    for piece in box.split(side):
        pixels[piece.within(box)] = draw(piece)
    return pixels


def extend(pixels: Pixels, inside: Box, box: Box, mode: str) -> Pixels:
    """`box`, from `pixels` that cover `inside`, continued outward."""
    both = Box.around((inside, box))
    margins = inside.y - both.y, both.bottom - inside.bottom, inside.x - both.x, both.right - inside.right
    border = cv2.BORDER_REFLECT_101 if mode == "reflect" else cv2.BORDER_REPLICATE
    return np.ascontiguousarray(cv2.copyMakeBorder(pixels, *margins, border)[box.within(both)])
