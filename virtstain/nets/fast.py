"""The generator folded and re-laid for speed. Away from the image's border it equals the plain form."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.geometry import Box, ceil_div
from virtstain.nets import kernels
from virtstain.nets.architecture import STRIDE
from virtstain.nets.filters import Filter
from virtstain.nets.generator import FixedNorm, Unit
from virtstain.nets.kernels import Target
from virtstain.nets.pixels import EXACT_GAIN, to_exact_input
from virtstain.nets.stages import Chain, Normalise, Normaliser, Place, Residual, Stage
from virtstain.nets.student import Network


@dataclass(frozen=True)
class Layout:
    """How the same arithmetic is arranged for a kind of device."""

    group: int
    """Full-size tensors are grouped by this (see `filters`)."""
    input_channels: int
    band_pixels: int | None
    """The input is taken in bands of about this many pixels (half as many in fp32), or whole."""
    winograd: bool


MATRIX_UNITS = Layout(group=2, input_channels=4, band_pixels=None, winograd=False)
"""For GPUs: 13% more arithmetic, but every layer is wide enough for tensor cores."""
CACHED = Layout(group=1, input_channels=3, band_pixels=130_000, winograd=True)
"""For CPUs: no zero taps, and every tensor stays in cache."""


PROBE_SPACING = 16
_NARROW = 96


def layout_for(device: torch.device) -> Layout:
    return CACHED if device.type == "cpu" else MATRIX_UNITS


class FastGenerator:
    """Computes a core of the image from the pixels around it, with no padding anywhere.

    With `fold`, stored statistics go into the weights. Without, a `Normaliser` supplies them for each window.
    """

    def __init__(self, generator: Network, target: Target, layout: Layout, fold: bool = True) -> None:
        self._target, self._layout = target, layout
        if layout.band_pixels is not None and generator.architecture.family == "student":
            # It has no full-size layers, so more of its rows fit the cache.
            self._layout = replace(layout, band_pixels=3 * layout.band_pixels)
        builder = _Builder(generator, target, layout, fold)
        self._encoder, self._decoder = builder.build()
        self._chain, self._owed = Chain((self._encoder, self._decoder)), builder.owed.to(target.device)
        seen = self._chain.needs(Box(0, 0, STRIDE, STRIDE))
        self.margin = ceil_div(max(-seen.x, seen.right - STRIDE), STRIDE) * STRIDE
        """The context, in pixels on each side, that a core needs."""

    def __call__(
        self, pixels: Tensor, core: Box, normaliser: Normaliser | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map uint8 (H, W, 3) that cover `core.grow(margin)` to the head's output, before tanh, on `core`;
        and to the embedding at the points of `core.lattice(PROBE_SPACING)`, as (rows, columns, C).

        The edges of `core` are multiples of `STRIDE` in the slide.
        """
        needed = self._chain.needs(core)
        pixels = pixels[needed.within(core.grow(self.margin))][None]
        encode, middle = self._encoder.open(Place(needed.x, needed.y, span=1), normaliser)
        decode, start = self._decoder.open(middle, normaliser)
        assert (start.x, start.y) == (core.x, core.y)
        step, points = PROBE_SPACING // STRIDE, core.lattice(PROBE_SPACING)
        left, top = points.x * step + step // 2 - middle.x, points.y * step + step // 2 - middle.y
        outputs, probes = [], []
        rows = needed.height
        if self._layout.band_pixels is not None:
            band = self._layout.band_pixels * 2 // self._target.dtype.itemsize
            rows = ceil_div(band, needed.width * 4 * STRIDE) * 4 * STRIDE
        for band in pixels.split(rows, dim=1):
            if (embedding := encode(self._input(band))) is not None:
                probes.append(embedding[0, :, top::step, left::step].permute(1, 2, 0) + self._owed)
                top += len(probes[-1]) * step - embedding.shape[2]
                outputs.append(decode(embedding))
        head = torch.cat([output for output in outputs if output is not None], dim=2)
        return head, torch.cat(probes)[: points.height, : points.width]

    def _input(self, pixels: Tensor) -> Tensor:
        return to_exact_input(F.pad(pixels, (0, self._layout.input_channels - 3)), self._target.dtype)


class _Builder:
    def __init__(self, generator: Network, target: Target, layout: Layout, fold: bool) -> None:
        self.architecture, self.head = generator.architecture, Filter.of(generator.head)
        self.target, self.layout, self.fold = target, layout, fold
        self.units = enumerate(unit for unit in generator.modules() if isinstance(unit, Unit))
        # A block's last bias is a constant on the residual stream. It is never added there: its effect goes
        # into the biases of the layers that read the stream.
        self.owed = torch.zeros(self.architecture.embedding_channels)

    def build(self) -> tuple[Chain, Chain]:
        """Up to the embedding, and from it."""
        is_student = self.architecture.family == "student"
        stages = self.student_stem() if is_student else self.encoder()
        stages += [self.block() for _ in range(self.architecture.blocks)]
        return Chain(stages), Chain(self.student_head() if is_student else self.decoder())

    def student_stem(self) -> list[Stage]:
        stem, _ = self.next_unit(relu=False)
        weight = (stem.weight * EXACT_GAIN).unflatten(1, (-1, 3))
        weight = F.pad(weight, (0, 0, 0, 0, 0, self.layout.input_channels - 3)).flatten(1, 2)
        return [kernels.group(STRIDE), self.direct(replace(stem, weight=weight), relu=False)]

    def student_head(self) -> list[Stage]:
        return [self.direct(self.reading_stream(self.head), relu=False), kernels.ungroup(STRIDE)]

    def encoder(self) -> list[Stage]:
        group, blur = self.layout.group, self.architecture.down == "blur"
        stem, norm = self.next_unit(relu=True)
        weight = F.pad(stem.weight * EXACT_GAIN, (0, 0, 0, 0, 0, self.layout.input_channels - 3))
        stages: list[Stage] = [kernels.group(group)] if group > 1 else []
        stages += [self.direct(replace(stem, weight=weight).regrouped(group, group)), *norm]
        if blur and group > 1:
            stages.append(kernels.ungroup(group))
        for grouped_by in (1 if blur else group, 1):
            down, norm = self.next_unit(relu=True)
            stages += [self.direct(down.regrouped(grouped_by, 1)), *norm]
            if blur:
                stages.append(kernels.blur_down(len(down.bias), self.target))
        return stages

    def block(self) -> Residual:
        first, first_norm = self.next_unit(relu=True)
        second, second_norm = self.next_unit(relu=False)
        first = self.reading_stream(first)
        self.owed = self.owed + second.bias
        second = replace(second, bias=torch.zeros_like(second.bias))
        # In narrow layers, Winograd's extra passes cost more than its products save.
        run = kernels.winograd if self.layout.winograd and len(first.bias) > _NARROW else kernels.direct
        stages = [
            run(first, self.target, self.fold),
            *first_norm,
            run(second, self.target, False),
            *second_norm,
        ]
        return Residual(Chain(stages))

    def decoder(self) -> list[Stage]:
        stages: list[Stage] = []
        for is_first in (True, False):
            up, norm = self.next_unit(relu=True)
            up = (up.after_blur_up() if self.architecture.up == "blur" else up).regrouped(1, 2)
            up = self.reading_stream(up) if is_first else up
            if self.layout.group == 1:
                stages += [kernels.by_phase(up, self.target, relu=self.fold), *norm]
            else:
                stages += [self.direct(up), *norm] + ([kernels.ungroup(2)] if is_first else [])
        head = self.head.regrouped(self.layout.group, STRIDE)
        return [*stages, self.direct(head, relu=False), kernels.ungroup(STRIDE)]

    def next_unit(self, relu: bool) -> tuple[Filter, list[Stage]]:
        """The next convolution, and what is left to do of its norm."""
        layer, unit = next(self.units)
        if self.fold:
            return _folded(unit), []
        conv = Filter.of(unit.conv)
        # Subtracting the mean cancels a bias.
        return replace(conv, bias=torch.zeros_like(conv.bias)), [Normalise(layer, relu)]

    def reading_stream(self, conv: Filter) -> Filter:
        return replace(conv, bias=conv.bias + conv.weight.sum((2, 3)) @ self.owed)

    def direct(self, conv: Filter, relu: bool = True) -> Stage:
        return kernels.direct(conv, self.target, relu and self.fold)


def _folded(unit: Unit) -> Filter:
    conv, norm = Filter.of(unit.conv), unit.norm
    if isinstance(norm, torch.nn.Identity):
        return conv
    assert isinstance(norm, FixedNorm), "instance norm cannot be folded"
    return conv.then_affine(*norm.affine())
