"""Ways to run one filter on a device, each as a stage."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.nets.filters import Filter
from virtstain.nets.generator import BLUR_DOWN, blur_kernel
from virtstain.nets.stages import Sweep, empty, join

Convolve = Callable[[Tensor], Tensor]
Convolver = Callable[[Tensor, Tensor, int, bool], Convolve]
"""Makes an unpadded convolution of weights, a bias, a stride, and whether a ReLU follows."""


@dataclass(frozen=True)
class Target:
    """Where a network runs, and in which number format."""

    device: torch.device
    dtype: torch.dtype

    def put(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device, self.dtype)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    def convolution(self, weight: Tensor, bias: Tensor, stride: int, relu: bool) -> Convolve:
        # On a GPU, adding a bias of zeros is a pass of its own.
        weight, added = self.put(weight), self.put(bias) if bias.any() else None

        def plain(x: Tensor) -> Tensor:
            y = F.conv2d(x, weight, added, stride)
            return y.relu_() if relu else y

        def fused(x: Tensor) -> Tensor:
            x = x.contiguous(memory_format=torch.channels_last)
            try:
                return torch.cudnn_convolution_relu(x, weight, added, (stride, stride), (0, 0), (1, 1), 1)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # cuDNN has no fused kernel for every shape on every GPU
                return plain(x)

        return fused if relu and self.device.type == "cuda" and self.dtype == torch.float16 else plain


def direct(filter_: Filter, convolver: Convolver, relu: bool) -> Sweep:
    convolve = convolver(filter_.weight, filter_.bias, filter_.stride, relu)
    return Sweep(convolve, filter_.size, filter_.first, filter_.stride)


def winograd(filter_: Filter, convolver: Convolver, relu: bool) -> Sweep:
    """A 3x3 filter by F(2, 3) down the rows (Lavin and Gray 2016): four products for two rows, not six."""
    top, middle, bottom = filter_.weight.split(1, dim=2)
    mixes = (top, (top + middle + bottom) / 2, (top - middle + bottom) / 2, bottom)
    # Both rows take the second product as it is, so it carries the bias.
    c0, c1, c2, c3 = (convolver(mix, filter_.bias * (n == 1), 1, False) for n, mix in enumerate(mixes))

    def kernel(x: Tensor) -> Tensor:
        height = x.shape[2] - 2
        if height % 2:
            x = join(x, x[:, :, -1:])
        d0, d1, d2, d3 = x[:, :, :-2:2], x[:, :, 1:-2:2], x[:, :, 2::2], x[:, :, 3::2]
        m1, m2 = c1(d1 + d2), c2(d2 - d1)
        y = empty(m1, 2 * m1.shape[2], m1.shape[3])
        torch.add(c0(d0 - d2).add_(m2), m1, out=y[:, :, 0::2])
        torch.sub(m1, c3(d1 - d3).add_(m2), out=y[:, :, 1::2])
        return (y.relu_() if relu else y)[:, :, :height]

    return Sweep(kernel, size=3, first=-1)


def by_phase(filter_: Filter, convolver: Convolver, relu: bool) -> Sweep:
    """A filter whose output is grouped by 2, as four convolutions without their zero taps; ungrouped."""
    phases = []
    for weight, bias in zip(filter_.weight.chunk(4), filter_.bias.chunk(4), strict=True):
        used = weight.flatten(0, 1).any(0)
        rows, columns = (max(map(int, used.any(axis).nonzero()), default=0) + 1 for axis in (1, 0))
        phases.append(convolver(weight[:, :, :rows, :columns], bias, 1, relu))

    def kernel(x: Tensor) -> Tensor:
        height, width = (n - filter_.size + 1 for n in x.shape[2:])
        parts = [convolve(x) for convolve in phases]
        y = empty(max(parts, key=Tensor.element_size), 2 * height, 2 * width)  # see `integers`
        for index, part in enumerate(parts):
            y[:, :, index // 2 :: 2, index % 2 :: 2] = part[:, :, :height, :width]
        return y

    return Sweep(kernel, filter_.size, filter_.first, up=2)


def blur_down(channels: int, target: Target) -> Sweep:
    weight = target.put(blur_kernel(BLUR_DOWN, channels, torch.empty(0)))
    return Sweep(lambda x: F.conv2d(x, weight, stride=2, groups=channels), size=3, first=-1, stride=2)


def group(size: int) -> Sweep:
    """Group pixels by `size` (see `filters`)."""

    def kernel(x: Tensor) -> Tensor:
        height, width = x.shape[2] // size, x.shape[3] // size
        x = x[:, :, : height * size, : width * size].permute(0, 2, 3, 1)
        x = x.unflatten(2, (width, size)).unflatten(1, (height, size))
        return x.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)

    return Sweep(kernel, size, first=0, stride=size)


def ungroup(size: int) -> Sweep:
    def kernel(x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1).unflatten(3, (size, size, -1)).transpose(2, 3)
        return x.reshape(len(x), x.shape[1] * size, x.shape[3] * size, -1).permute(0, 3, 1, 2)

    return Sweep(kernel, size=1, first=0, up=size)
