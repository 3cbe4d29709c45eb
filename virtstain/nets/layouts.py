"""Laying a generator's layers out as stages, for a kind of device."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.nets import kernels
from virtstain.nets.architecture import STRIDE
from virtstain.nets.filters import Filter
from virtstain.nets.generator import FixedNorm, Unit
from virtstain.nets.kernels import Convolver, Target
from virtstain.nets.pixels import EXACT_GAIN, to_exact_input
from virtstain.nets.stages import Chain, Normalise, Residual, Stage
from virtstain.nets.student import Translator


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

_NARROW = 96


def layout_for(device: torch.device) -> Layout:
    return CACHED if device.type == "cpu" else MATRIX_UNITS


class Builder:
    """In floating point. With `fold`, stored statistics go into the weights.

    Without, a `Normaliser` supplies them for each window.
    """

    def __init__(self, generator: Translator, target: Target, layout: Layout, fold: bool = True) -> None:
        self.architecture, self.generator = generator.architecture, generator
        self.target, self.layout, self.fold = target, layout, fold
        self.band_pixels = layout.band_pixels and layout.band_pixels * 2 // target.dtype.itemsize
        if self.band_pixels and self.architecture.family == "student":
            self.band_pixels *= 3  # it has no full-size layers, so more of its rows fit the cache
        self.convolver: Convolver = target.convolution
        self.units = enumerate(unit for unit in generator.modules() if isinstance(unit, Unit))
        # A block's last bias is a constant on the residual stream. It is never added there: its effect goes
        # into the biases of the layers that read the stream.
        self.owed = torch.zeros(self.architecture.embedding_channels)

    def build(self) -> tuple[Chain, Chain]:
        """Up to the embedding, and from it."""
        is_student = self.architecture.family == "student"
        stages = self.student_stem() if is_student else self.encoder()
        return Chain(stages + self.trunk()), Chain(self.student_head() if is_student else self.decoder())

    def input(self, pixels: Tensor) -> Tensor:
        """uint8 (1, H, W, 3) as the first stage takes them."""
        return to_exact_input(F.pad(pixels, (0, self.layout.input_channels - 3)), self.target.dtype)

    def embedding(self) -> tuple[Tensor, Tensor]:
        """The scale and shift from the built stream to the true embedding."""
        return torch.ones_like(self.owed), self.owed

    def student_stem(self) -> list[Stage]:
        stem, _ = self.next_unit(relu=False)
        return [kernels.group(STRIDE), *self.starting_stream(self.reading_pixels(stem), relu=False)]

    def student_head(self) -> list[Stage]:
        return [self.direct(self.reading_stream(self.head()), relu=False), kernels.ungroup(STRIDE)]

    def encoder(self) -> list[Stage]:
        group, blur = self.layout.group, self.architecture.down == "blur"
        stem, norm = self.next_unit(relu=True)
        stages: list[Stage] = [kernels.group(group)] if group > 1 else []
        stages += [self.direct(self.reading_pixels(stem).regrouped(group, group)), *norm]
        if blur and group > 1:
            stages.append(kernels.ungroup(group))
        for is_first in (True, False):
            down, norm = self.next_unit(relu=True)
            down = down.regrouped(group if is_first and not blur else 1, 1)
            stages += [self.direct(down)] if is_first else self.starting_stream(down, relu=True)
            stages += norm
            if blur:
                stages.append(kernels.blur_down(len(down.bias), self.target))
        return stages

    def trunk(self) -> list[Stage]:
        return [self.block() for _ in range(self.architecture.blocks)]

    def block(self) -> Residual:
        first, first_norm = self.next_unit(relu=True)
        second, second_norm = self.next_unit(relu=False)
        first = self.reading_stream(first)
        self.owed = self.owed + second.bias
        second = replace(second, bias=torch.zeros_like(second.bias))
        # In narrow layers, Winograd's extra passes cost more than its products save.
        run = kernels.winograd if self.layout.winograd and len(first.bias) > _NARROW else kernels.direct
        stages = [
            run(first, self.convolver, self.fold),
            *first_norm,
            run(second, self.convolver, False),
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
                stages += [kernels.by_phase(up, self.convolver, relu=self.fold), *norm]
            else:
                stages += [self.direct(up), *norm] + ([kernels.ungroup(2)] if is_first else [])
        head = self.head().regrouped(self.layout.group, STRIDE)
        return [*stages, self.direct(head, relu=False), kernels.ungroup(STRIDE)]

    def next_unit(self, relu: bool) -> tuple[Filter, list[Stage]]:
        """The next convolution, and what is left to do of its norm."""
        layer, unit = next(self.units)
        if self.fold:
            return self.folded(layer, unit), []
        conv = Filter.of(unit.conv)
        # Subtracting the mean cancels a bias.
        return replace(conv, bias=torch.zeros_like(conv.bias)), [Normalise(layer, relu)]

    def folded(self, layer: int, unit: Unit) -> Filter:
        conv, norm = Filter.of(unit.conv), unit.norm
        if isinstance(norm, torch.nn.Identity):
            return conv
        assert isinstance(norm, FixedNorm), "instance norm cannot be folded"
        return conv.then_affine(*norm.affine())

    def head(self) -> Filter:
        return Filter.of(self.generator.head)

    def reading_pixels(self, conv: Filter) -> Filter:
        weight = (conv.weight * EXACT_GAIN).unflatten(1, (-1, 3))
        spare = self.layout.input_channels - 3
        return replace(conv, weight=F.pad(weight, (0, 0, 0, 0, 0, spare)).flatten(1, 2))

    def starting_stream(self, conv: Filter, relu: bool) -> list[Stage]:
        return [self.direct(conv, relu)]

    def reading_stream(self, conv: Filter) -> Filter:
        return conv.after_shift(self.owed)

    def direct(self, conv: Filter, relu: bool = True) -> Stage:
        return kernels.direct(conv, self.convolver, relu and self.fold)
