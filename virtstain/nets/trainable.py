"""Networks laid out for fast gradients: channels last, in low precision, over the same fp32 weights."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets import kernels
from virtstain.nets.architecture import STRIDE
from virtstain.nets.filters import Filter, scatter, untransposed
from virtstain.nets.generator import EPSILON, FixedNorm, Generator, Unit
from virtstain.nets.student import Student

N = TypeVar("N", Generator, Student)


def trainable(network: N, dtype: torch.dtype) -> N:
    """A twin of `network` that shares its parameters and buffers. Sizes must be multiples of 4."""
    twin = copy.deepcopy(network, {id(t): t for t in (*network.parameters(), *network.buffers())})
    for name, unit in list(twin.named_modules()):
        if isinstance(unit, Unit):
            parent, _, child = name.rpartition(".")
            twin.get_submodule(parent).add_module(child, _Layer(unit.conv, unit.norm, dtype))
    twin.add_module("head", _Layer(twin.head, nn.Identity(), dtype))
    return twin


def instance_norm(x: Tensor) -> Tensor:
    """Stays channels last, and takes its statistics in fp32."""
    if torch.compiler.is_compiling() or x.device.type != "cpu":
        wide = x.float()
        variance, mean = torch.var_mean(wide, (2, 3), correction=0, keepdim=True)
        return ((wide - mean) * torch.rsqrt(variance + EPSILON)).to(x.dtype)
    # One image's batch statistics are its instance statistics, and a CPU's batch norm is many times faster.
    gain = x.new_ones(x.shape[1], dtype=torch.float32)
    images = (image.permute(0, 3, 1, 2) for image in x.permute(0, 2, 3, 1).split(1))
    normed = [F.batch_norm(image, None, None, gain, training=True, eps=EPSILON) for image in images]
    return torch.cat([image.permute(0, 2, 3, 1) for image in normed]).permute(0, 3, 1, 2)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """In the precision of `x`."""
    weight = weight.to(x.dtype, memory_format=torch.channels_last)
    return F.conv2d(x, weight, None if bias is None else bias.to(x.dtype), stride, padding)


class _Layer(nn.Module):
    """Transposed convolutions, and those to three colours, run as plain and wide ones (see `filters`)."""

    taps: Tensor | None

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d, norm: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv, self.norm, self._dtype = conv, norm, dtype
        plain = Filter.of(conv)
        self._group = STRIDE if conv.out_channels == 3 and plain.size == 7 else plain.up
        self._transposed, self._reflect = plain.up > 1, conv.padding_mode == "reflect"
        self._padding = -plain.first
        taps, _, self._stride = plain.regrouping(1, self._group)
        self.register_buffer("taps", taps if self._group > 1 else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = untransposed(self.conv.weight) if self._transposed else self.conv.weight
        # Subtracting the mean cancels a bias.
        own_statistics = isinstance(self.norm, nn.InstanceNorm2d)
        assert self.conv.bias is not None
        bias: Tensor | None = None if own_statistics else self.conv.bias
        if isinstance(self.norm, FixedNorm):
            scale, shift = self.norm.affine()
            weight, bias = weight * scale[:, None, None, None], self.conv.bias * scale + shift
        if self.taps is not None:
            weight, bias = scatter(weight, self.taps), None if bias is None else bias.repeat(self._group**2)
        x, padding = x.to(self._dtype, memory_format=torch.channels_last), self._padding
        if self._transposed:
            x, padding = F.pad(x, (0, 1, 0, 1)), 0
        elif self._reflect:
            x, padding = F.pad(x, (padding,) * 4, mode="reflect"), 0
        x = convolve(x, weight, bias, self._stride, padding)
        if self.taps is not None:
            x = kernels.ungroup(self._group).kernel(x)
        return instance_norm(x) if own_statistics else x
