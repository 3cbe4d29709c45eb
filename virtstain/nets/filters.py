"""Rewriting a convolution for another layout without changing what it computes.

A tensor *grouped by g* holds each g x g square of pixels as one pixel with g² times the channels, ordered
row in the square, column in the square, channel. Grouping turns a transposed convolution into a plain one,
and gives layers with three channels enough work to fill a matrix unit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets.generator import BLUR_UP, blur_kernel


@dataclass(frozen=True)
class Filter:
    """Along each axis, out[o] = bias + sum over t of weight[t] * in[(o * stride + first + t) / up].

    Terms whose index is not whole are left out. There is no padding.
    """

    weight: Tensor
    bias: Tensor
    first: int
    stride: int = 1
    up: int = 1

    @classmethod
    def of(cls, conv: nn.Module) -> Filter:
        assert isinstance(conv, nn.Conv2d | nn.ConvTranspose2d)
        weight = conv.weight.detach()
        bias = weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias.detach()
        first = -(weight.shape[-1] // 2)
        if isinstance(conv, nn.ConvTranspose2d):
            return cls(untransposed(weight), bias, first, up=conv.stride[0])
        return cls(weight, bias, first, stride=conv.stride[0])

    @property
    def size(self) -> int:
        return self.weight.shape[-1]

    def after_blur_up(self) -> Filter:
        """One filter that does the anti-aliased doubling and then this convolution."""
        kernel = blur_kernel(BLUR_UP, 1, self.weight)
        weight = F.conv_transpose2d(self.weight.flatten(0, 1)[:, None], kernel)
        return Filter(weight[:, 0].unflatten(0, self.weight.shape[:2]), self.bias, self.first - 2, up=2)

    def then_affine(self, scale: Tensor, shift: Tensor) -> Filter:
        """The filter followed by `scale * out + shift` on each channel."""
        return replace(self, weight=self.weight * scale[:, None, None, None], bias=self.bias * scale + shift)

    def after_shift(self, shift: Tensor) -> Filter:
        """One filter that adds `shift` to each channel and then convolves. `up` must be 1."""
        return replace(self, bias=self.bias + self.weight.sum((2, 3)) @ shift)

    def regrouped(self, inputs: int, outputs: int) -> Filter:
        """The same map, from a tensor grouped by `inputs` to one grouped by `outputs`, with `up` 1."""
        taps, first, stride = self.regrouping(inputs, outputs)
        return Filter(scatter(self.weight, taps), self.bias.repeat(outputs**2), first, stride)

    def regrouping(self, inputs: int, outputs: int) -> tuple[Tensor, int, int]:
        """Where `regrouped` puts each tap, for `scatter`; and its `first` and `stride`."""
        stride, remainder = divmod(outputs * self.stride, inputs * self.up)
        assert remainder == 0, "an output group must advance by whole input groups"
        groups = torch.arange(-self.size, self.size + stride)
        position = (groups * inputs + torch.arange(inputs)[:, None]) * self.up
        # taps[place in the output group, place in the input group, which input group, tap] is 0 or 1
        wanted = position - torch.arange(outputs)[:, None, None] * self.stride - self.first
        taps = wanted[..., None] == torch.arange(self.size)
        used = taps.any(3).flatten(0, 1).any(0)
        return taps[:, :, used].to(self.weight), int(groups[used][0]), stride


def untransposed(weight: Tensor) -> Tensor:
    """A transposed convolution's weights as a `Filter` holds them."""
    return weight.transpose(0, 1).flip(2, 3)


def scatter(weight: Tensor, taps: Tensor) -> Tensor:
    """A product, not a look-up, so that its gradient is summed in a fixed order."""
    spread = torch.einsum("abyx,pigy->abxpig", weight, taps)
    return torch.einsum("abxpig,qjhx->pqaijbgh", spread, taps).flatten(3, 5).flatten(0, 2)
