"""A whole generator laid out for `integers`."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from virtstain.nets import integers
from virtstain.nets.filters import Filter
from virtstain.nets.generator import Unit
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import CACHED, Builder, Layout
from virtstain.nets.ranges import Ranges
from virtstain.nets.stages import Chain, Residual, Stage, Sweep
from virtstain.nets.student import Translator

_NARROWING = Sweep(integers.narrowed, size=1, first=0)


class IntegerBuilder(Builder):
    """The residual stream stays float32, so its rounding does not add up."""

    def __init__(self, generator: Translator, ranges: Ranges, layout: Layout = CACHED) -> None:
        super().__init__(generator, Target(torch.device("cpu"), torch.float32), layout)
        self.ranges = ranges
        self.owed = -ranges.stream_zero

    def input(self, pixels: Tensor) -> Tensor:
        return pixels.permute(0, 3, 1, 2)

    def embedding(self) -> tuple[Tensor, Tensor]:
        return self.ranges.stream_step, (self.owed - 0.5) * self.ranges.stream_step

    def build(self) -> tuple[Chain, Chain]:
        encoder, decoder = super().build()
        return encoder, Chain([_NARROWING, decoder])

    def block(self) -> Residual:
        first = self.direct(self.reading_stream(self.next_unit(relu=True)[0]))
        return Residual(Chain([_NARROWING, first, self.direct(self.next_unit(relu=False)[0], relu=False)]))

    def folded(self, layer: int, unit: Unit) -> Filter:
        self.at(layer)
        conv, (before, after) = super().folded(layer, unit), self.ranges.steps[layer : layer + 2]
        return replace(
            conv, weight=conv.weight * (before / after[:, None])[..., None, None], bias=conv.bias / after
        )

    def head(self) -> Filter:
        self.at(-1)
        head = super().head()
        return replace(head, weight=head.weight * self.ranges.steps[-1][:, None, None])

    def at(self, layer: int) -> None:
        self.convolver = partial(integers.convolution, usual=self.ranges.means[layer])

    def reading_pixels(self, conv: Filter) -> Filter:
        return conv.after_shift(torch.full(conv.weight.shape[1:2], -127.5))

    def starting_stream(self, conv: Filter, relu: bool) -> list[Stage]:
        shift = (0.5 - self.owed)[:, None, None]  # the half makes rounding down round to nearest
        start = Sweep(lambda x: (x.relu_() if relu else x).add_(shift), size=1, first=0)
        return [self.direct(conv, relu=False), start]
