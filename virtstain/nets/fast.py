"""The generator folded and re-laid for speed. Away from the image's border it equals the plain form."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from virtstain.geometry import Box, ceil_div
from virtstain.nets.architecture import STRIDE
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import Builder, IntegerBuilder, Layout
from virtstain.nets.ranges import Ranges
from virtstain.nets.stages import Chain, Normaliser, Place
from virtstain.nets.student import Network

PROBE_SPACING = 16
Band = tuple[Tensor, Tensor]
"""Rows of the head's output, before tanh; and rows of the embedding at the points of
`core.lattice(PROBE_SPACING)`, as (rows, columns, C)."""


class FastGenerator:
    """Computes a core of the image from the pixels around it, with no padding anywhere.

    With `fold`, stored statistics go into the weights. Without, a `Normaliser` supplies them for each window.
    With `ranges`, it multiplies 8-bit integers.
    """

    def __init__(
        self,
        generator: Network,
        target: Target,
        layout: Layout,
        fold: bool = True,
        ranges: Ranges | None = None,
    ) -> None:
        self._band_pixels = layout.band_pixels and layout.band_pixels * 2 // (
            2 if ranges else target.dtype.itemsize
        )
        if self._band_pixels and generator.architecture.family == "student":
            self._band_pixels *= 3  # it has no full-size layers, so more of its rows fit the cache
        builder = (
            IntegerBuilder(generator, target, layout, ranges)
            if ranges
            else Builder(generator, target, layout, fold)
        )
        self._encoder, self._decoder = builder.build()
        self._chain, self._input = Chain((self._encoder, self._decoder)), builder.input
        self._scale, self._shift = (part.to(target.device) for part in builder.embedding())
        seen = self._chain.needs(Box(0, 0, STRIDE, STRIDE))
        self.margin = ceil_div(max(-seen.x, seen.right - STRIDE), STRIDE) * STRIDE
        """The context, in pixels on each side, that a core needs."""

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
