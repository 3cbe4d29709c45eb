"""Convolutions in 8-bit integers, which a CPU with VNNI multiplies twice as fast as bfloat16.

A tensor counts steps of a size that is fixed for its layer. It is uint8 where that holds it, and float32
where it does not: nothing is ever clipped. The part beyond 8 bits is multiplied in floating point, so an
unusual slide costs time and no accuracy. Sums of integers are exact, so no pixel depends on the windows.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.nets.kernels import Convolve

TOP = 255
_TOP_WEIGHT = 127


def cpu_has_int8() -> bool:
    # Without VNNI, oneDNN adds pairs of products in 16 bits, and they overflow.
    return hasattr(torch.ops.onednn, "qconv2d_pointwise") and torch.cpu._is_vnni_supported()


def narrowed(x: Tensor) -> Tensor:
    """Rounded down into uint8 if all of it fits, else as it is."""
    return x if x.dtype == torch.uint8 or not (x.amin() >= 0 and x.amax() < TOP + 1) else _bytes(x)


def convolution(weight: Tensor, bias: Tensor, stride: int, relu: bool, usual: Tensor) -> Convolve:
    """With `relu` the output is whole steps, and without it float32. `usual` is each input channel's mean."""
    scale = weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / _TOP_WEIGHT
    whole = _rounded(weight / scale[:, None, None, None])
    bias = bias + (weight.sum((2, 3)) - scale[:, None] * whole.sum((2, 3))) @ usual
    zeros, geometry = torch.zeros(len(bias), dtype=torch.int64), ([stride, stride], [0, 0], [1, 1], 1)
    packed = torch.ops.onednn.qconv_prepack(whole.to(torch.int8).contiguous(), scale, 1.0, 0, *geometry, None)

    def multiply(x: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Into uint8 by default, which rounds, and saturates at both ends: the lower one is the ReLU."""
        return torch.ops.onednn.qconv2d_pointwise(
            x, 1.0, 0, packed, scale, zeros, bias, *geometry, 1.0, 0, dtype, "none", [], ""
        )

    def convolve(x: Tensor) -> Tensor:
        if x.dtype == torch.uint8 and relu and (y := multiply(x, None)).amax() < TOP:
            return y
        if x.dtype == torch.uint8:
            y = multiply(x, torch.float32)
        else:
            y = multiply(_bytes(x.clamp(0, TOP)), torch.float32)
            _add_excess(y, x, whole, scale, stride)
        return narrowed(y.relu_().round_()) if relu else y

    return convolve


def _bytes(x: Tensor) -> Tensor:
    return x.to(torch.int16).to(torch.uint8)  # three times as fast as the direct cast


def _add_excess(y: Tensor, x: Tensor, whole: Tensor, scale: Tensor, stride: int) -> None:
    """Add the convolution of what lies outside 8 bits. Few channels have any, and their sums are exact."""
    pixels = x.permute(0, 2, 3, 1).flatten(0, 2)
    channels = ((pixels.amin(0) >= 0) & (pixels.amax(0) < TOP + 1)).logical_not().nonzero()[:, 0]
    if len(channels):
        steps = x[:, channels].floor()
        excess = (steps - steps.clamp(0, TOP)).contiguous(memory_format=torch.channels_last)
        y += F.conv2d(excess, whole[:, channels], None, stride).mul_(scale[:, None, None])


def _rounded(weight: Tensor) -> Tensor:
    """To nearest, but for the fewest changes that keep each kernel's sum: neighbouring pixels are alike.

    That is worth about 10 dB.
    """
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
