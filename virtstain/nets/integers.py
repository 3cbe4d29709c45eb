"""Convolutions in 8-bit integers, which a CPU with VNNI multiplies twice as fast as bfloat16.

A tensor counts steps of a size that is fixed for its layer. It is uint8 where that holds it, and float32
where it does not. Nothing is clipped: pixels that overflow are done again in floating point, so an unusual
slide costs time and no accuracy. Sums of integers are exact, so no pixel depends on the windows.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.nets.filters import Filter
from virtstain.nets.kernels import Convolve
from virtstain.nets.pixels import to_bytes

TOP = 255
_TOP_WEIGHT = 127
_AT_ONCE = 512


def cpu_has_int8() -> bool:
    # Without VNNI, oneDNN adds pairs of products in 16 bits, and they overflow.
    return hasattr(torch.ops.onednn, "qconv2d_pointwise") and torch.cpu._is_vnni_supported()


def narrowed(x: Tensor) -> Tensor:
    """Rounded down into uint8 if all of it fits, else as it is."""
    return to_bytes(x) if x.dtype != torch.uint8 and x.amin() >= 0 and x.amax() < TOP + 1 else x


class Convolution:
    """A filter with its weights rounded to int8, for uint8 input. `usual` is each input channel's mean."""

    def __init__(self, filter_: Filter, usual: Tensor) -> None:
        weight = filter_.weight
        self.scale = weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / _TOP_WEIGHT
        self.whole = _rounded(weight / self.scale[:, None, None, None])
        self.bias = filter_.bias + (weight.sum((2, 3)) - self.scale[:, None] * self.whole.sum((2, 3))) @ usual
        self._geometry = [filter_.stride] * 2, [0, 0], [1, 1], 1
        weights = self.whole.to(torch.int8).contiguous()
        packed = torch.ops.onednn.qconv_prepack(weights, self.scale, 1.0, 0, *self._geometry, None)
        self._weights = packed, self.scale, torch.zeros(len(self.bias), dtype=torch.int64)

    def clipped(self, x: Tensor) -> Tensor:
        """As uint8, which rounds, and saturates at both ends: the lower one is the ReLU."""
        return self._run(x, None)

    def signed(self, x: Tensor) -> Tensor:
        return self._run(x, torch.float32)

    def added_to(self, x: Tensor, shortcut: Tensor) -> Tensor:
        """Like `clipped`, with a uint8 `shortcut` added before the rounding."""
        total = shortcut.clone(memory_format=torch.channels_last)  # oneDNN writes into it
        adding: tuple[object, ...] = 1.0, 0, "sum", None, "none", [], ""
        return torch.ops.onednn.qconv2d_pointwise.binary(
            _dense(x), 1.0, 0, *self._weights, total, self.bias, *self._geometry, 1.0, 0, None, *adding
        )

    def _run(self, x: Tensor, dtype: torch.dtype | None) -> Tensor:
        return torch.ops.onednn.qconv2d_pointwise(
            _dense(x), 1.0, 0, *self._weights, self.bias, *self._geometry, 1.0, 0, dtype, "none", [], ""
        )


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def convolution(weight: Tensor, bias: Tensor, stride: int, relu: bool, usual: Tensor) -> Convolve:
    """With `relu` the output is whole steps, and without it float32. Nothing is clipped."""
    rounded = Convolution(Filter(weight, bias, first=0, stride=stride), usual)
    scale, bias, size = rounded.scale, rounded.bias, weight.shape[2:]
    matrix = rounded.whole.permute(2, 3, 1, 0).flatten(0, 2)

    def convolve(x: Tensor) -> Tensor:
        y = rounded.clipped(to_bytes(x)) if relu else rounded.signed(to_bytes(x))
        saturated = relu and y.amax() == TOP
        if x.dtype == torch.uint8 and not saturated:
            return y
        x, y = x[0].permute(1, 2, 0), y[0].permute(1, 2, 0)
        wrong = y.amax(2) == TOP if saturated else y.new_zeros(y.shape[:2], dtype=torch.bool)
        if x.dtype != torch.uint8:
            outside = (x.amin(2) < 0) | (x.amax(2) >= TOP + 1)
            wrong |= F.max_pool2d(outside[None].float(), size, stride)[0] > 0
        patches = x.unfold(0, size[0], stride).unfold(1, size[1], stride).permute(0, 1, 3, 4, 2)
        for places in wrong.nonzero().split(_AT_ONCE):
            rows, columns = places.T
            right = (patches[rows, columns].flatten(1).float().floor_() @ matrix).mul_(scale).add_(bias)
            if relu and (right.relu_().round_() > TOP).any():
                y = y.float()
            y[rows, columns] = right.to(y.dtype)
        return y[None].permute(0, 3, 1, 2)

    return convolve


def _rounded(weight: Tensor) -> Tensor:
    """To nearest, but for the fewest changes that keep each kernel's sum: neighbouring pixels are alike."""
    whole = weight.round()
    errors = (weight - whole).flatten(2)
    missing = errors.sum(2, keepdim=True).round()
    sign, flat = missing.sign(), whole.flatten(2)
    errors *= sign
    for done in range(int(missing.abs().max())):
        tap = errors.argmax(2, keepdim=True)
        flat = flat.scatter_add(2, tap, sign * (missing.abs() > done))
        errors.scatter_(2, tap, -1)
    return flat.view_as(weight)
