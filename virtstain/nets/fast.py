"""The generator folded and re-laid for speed. Away from the image's border it equals the plain form."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from virtstain.geometry import Box, ceil_div
from virtstain.nets.architecture import STRIDE
from virtstain.nets.layouts import Builder
from virtstain.nets.pixels import head_to_pixels
from virtstain.nets.stages import Chain, Normaliser, Place

PROBE_SPACING = 16
Band = tuple[Tensor, Tensor]
"""Rows of the head's output, before tanh; and rows of the embedding at the points of
`core.lattice(PROBE_SPACING)`, as (rows, columns, C)."""


class FastNetwork(Protocol):
    """All that the engine knows of a network."""

    margin: int

    def bands(
        self, pixels: Tensor, core: Box, normaliser: Normaliser | None, pace: Callable[[], None]
    ) -> Iterator[Band]: ...

    def to_pixels(self, band: Tensor, /) -> Tensor:
        """uint8 (1, H, W, C): RGB, and then the marker's probability if the network has one."""


class FastGenerator:
    """Computes a core of the image from the pixels around it, with no padding anywhere."""

    def __init__(self, builder: Builder) -> None:
        self._band_pixels = builder.band_pixels
        self._encoder, self._decoder = builder.build()
        self._chain, self._input = Chain((self._encoder, self._decoder)), builder.input
        self._scale, self._shift = (part.to(builder.target.device) for part in builder.embedding())
        seen = self._chain.needs(Box(0, 0, STRIDE, STRIDE))
        self.margin = ceil_div(max(-seen.x, seen.right - STRIDE), STRIDE) * STRIDE
        """The context, in pixels on each side, that a core needs."""

    to_pixels = staticmethod(head_to_pixels)

    def __call__(self, pixels: Tensor, core: Box, normaliser: Normaliser | None = None) -> Band:
        """All of `bands` at once."""
        heads, probes = zip(*self.bands(pixels, core, normaliser, lambda: None), strict=True)
        return torch.cat(heads, dim=2), torch.cat(probes)

    def bands(
        self, pixels: Tensor, core: Box, normaliser: Normaliser | None, pace: Callable[[], None]
    ) -> Iterator[Band]:
        """Stain uint8 (H, W, 3) that cover `core.grow(margin)`, from the top.

        The edges of `core` are multiples of `STRIDE` in the slide. `pace` is called before each band.
        """
        needed = self._chain.needs(core)
        pixels = pixels[needed.within(core.grow(self.margin))][None]
        encode, middle = self._encoder.open(Place(needed.x, needed.y, span=1), normaliser)
        decode, start = self._decoder.open(middle, normaliser)
        assert (start.x, start.y) == (core.x, core.y)
        step, points = PROBE_SPACING // STRIDE, core.lattice(PROBE_SPACING)
        left, top = points.x * step + step // 2 - middle.x, points.y * step + step // 2 - middle.y
        rows, probes, wanted = needed.height, [], points.height
        if self._band_pixels:
            rows = ceil_div(self._band_pixels, needed.width * 4 * STRIDE) * 4 * STRIDE
        for band in pixels.split(rows, dim=1):
            pace()
            if (embedding := encode(self._input(band))) is None:
                continue
            probed = embedding[0, :, top::step, left::step].permute(1, 2, 0)
            top += len(probed) * step - embedding.shape[2]
            probes.append(self._shift.addcmul(probed[:wanted, : points.width], self._scale))
            wanted -= len(probes[-1])
            if (head := decode(embedding)) is not None:
                yield head, torch.cat(probes)
                probes = []
