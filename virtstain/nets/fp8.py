"""The residual blocks in FP8, which a recent NVIDIA GPU multiplies twice as fast as fp16."""

from importlib.util import find_spec

import torch
from torch import Tensor

from virtstain.nets.generator import Unit
from virtstain.nets.integers import TOP
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import MATRIX_UNITS, Builder
from virtstain.nets.ranges import Ranges
from virtstain.nets.stages import Stage, Sweep
from virtstain.nets.student import Translator

CHANNEL_MULTIPLE = 32
_LARGEST = 448
_HEADROOM = 16
"""Values can be this many times their usual largest before they are clipped. FP8 has range to spare."""


def has_fp8(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return (
        is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9) and find_spec("triton") is not None
    )


class Fp8Builder(Builder):
    """The residual stream and the other layers keep the target's format."""

    def __init__(self, generator: Translator, target: Target, ranges: Ranges) -> None:
        super().__init__(generator, target, MATRIX_UNITS)
        self.ranges = ranges

    def trunk(self) -> list[Stage]:
        from virtstain.nets.fp8_kernel import FP8, convolve

        def weights(layer: int, unit: Unit, gain: float, zero: Tensor | float) -> tuple[Tensor, ...]:
            """For an input that is multiplied by `gain`. The bias makes up for their rounding, on average."""
            conv, usual = self.folded(layer, unit), (ranges.means[layer] - zero) * ranges.steps[layer]
            step = conv.weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / _LARGEST
            weight = (conv.weight / step[:, None, None, None]).permute(0, 2, 3, 1).contiguous().to(FP8)
            bias = conv.bias + (conv.weight.sum((2, 3)) - step[:, None] * weight.float().sum((1, 2))) @ usual
            return tuple(part.to(self.target.device) for part in (weight, step / gain, bias))

        ranges, blocks = self.ranges, []
        outer = _gain(torch.maximum(ranges.stream_zero, TOP - ranges.stream_zero) * ranges.stream_step)
        for _ in range(self.architecture.blocks):
            first, second = next(self.units), next(self.units)
            inner = _gain(TOP * ranges.steps[second[0]])
            blocks.append((weights(*first, outer, ranges.stream_zero), inner, weights(*second, inner, 0)))

        def kernel(x: Tensor) -> Tensor:
            stream = x[0].permute(1, 2, 0).contiguous()
            narrow = (stream * outer).clamp_(-_LARGEST, _LARGEST).to(FP8)
            for first, inner, second in blocks:
                narrow, stream = convolve(convolve(narrow, first, inner, None)[0], second, outer, stream)
            return stream[None].permute(0, 3, 1, 2)

        return [Sweep(kernel, size=4 * len(blocks) + 1, first=-2 * len(blocks))]


def _gain(usual: Tensor) -> float:
    return _LARGEST / _HEADROOM / float(usual.max())
