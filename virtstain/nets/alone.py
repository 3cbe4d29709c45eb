"""Running whole tiles, each with its own statistics and the borders that training saw."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets import kernels
from virtstain.nets.architecture import STRIDE
from virtstain.nets.filters import Filter
from virtstain.nets.generator import EPSILON, FixedNorm, Generator, Unit
from virtstain.nets.kernels import Target
from virtstain.nets.pixels import EXACT_GAIN, to_exact_input
from virtstain.nets.stages import empty

LEAST_SIDE = 2 * STRIDE
"""Reflection needs two pixels at the coarsest scale."""


class AloneGenerator:
    """The plain generator with instance norm, channels last, in the target's precision.

    With `careful`, only the convolutions after the first are in low precision.
    """

    def __init__(self, generator: Generator, target: Target, careful: bool) -> None:
        outer = replace(target, dtype=torch.float32) if careful else target
        self._dtype = outer.dtype
        self._net = net = copy.deepcopy(generator)
        self._units: list[_Unit] = []
        for name, unit in list(net.named_units()):
            is_stem = unit is net.stem
            self._units.append(_Unit(unit, outer if is_stem else target, outer, EXACT_GAIN if is_stem else 1))
            parent, _, child = name.rpartition(".")
            net.get_submodule(parent).add_module(child, self._units[-1])
        net.head.to(outer.device, outer.dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 (N, H, W, 3) to the head's output, before tanh."""
        return self._net.head(self._features(pixels))[:, :, : pixels.shape[1], : pixels.shape[2]]

    def statistics(self, pixels: Tensor) -> Tensor:
        """(N, 2, channels of all norms in turn): the shift and divisor of each norm, for each tile."""
        self._features(pixels)
        return torch.cat([unit.applied() for unit in self._units], dim=2)

    def _features(self, pixels: Tensor) -> Tensor:
        return self._net.expand(self._net.encode(to_exact_input(pixels, self._dtype)))


class _Unit(nn.Module):
    def __init__(self, unit: Unit, inner: Target, outer: Target, gain: float) -> None:
        super().__init__()
        conv = Filter.of(unit.conv)
        # Subtracting the mean cancels a bias.
        conv = replace(conv, weight=conv.weight * gain, bias=torch.zeros_like(conv.bias))
        self._inner, self._outer = inner.dtype, outer.dtype
        self._reflect = unit.conv.padding_mode == "reflect"
        self._conv, self._weight = conv, inner.put(conv.weight)
        self._phases = (
            kernels.by_phase(conv.regrouped(1, 2), inner.convolution, False) if conv.up == 2 else None
        )
        norm = unit.norm if isinstance(unit.norm, FixedNorm) else FixedNorm(len(conv.bias))
        self._gain, self._offset = norm.gain.to(inner.device), norm.offset.to(inner.device)

    def forward(self, x: Tensor) -> Tensor:
        x = self._convolve(x.to(self._inner)).to(self._outer)
        if len(x) == 1:
            # One image's batch statistics are its instance statistics, and this kernel keeps channels last.
            x, mean, inverse = torch.native_batch_norm(
                x, self._gain, self._offset, None, None, True, 0, EPSILON
            )
            self._mean, self._deviation = mean.float()[None], 1 / inverse.float()[None]
            return x
        # bfloat16 has too few digits for the statistics themselves.
        wide = x.float() if x.dtype == torch.bfloat16 else x
        deviation, mean = torch.std_mean(wide, (2, 3), correction=0)
        self._mean, self._deviation = mean.float(), (deviation.float().square() + EPSILON).sqrt()
        scale = self._gain / self._deviation
        scale, shift = (t.to(wide.dtype)[..., None, None] for t in (scale, self._offset - self._mean * scale))
        return torch.addcmul(shift, wide, scale, out=x)

    def applied(self) -> Tensor:
        """The last call's norm, with its gain and offset, as `(x - shift) / divisor`."""
        divisor = self._deviation / self._gain.where(self._gain.abs() > 1e-4, 1e-4)
        return torch.stack((self._mean - self._offset * divisor, divisor), dim=1)

    def _convolve(self, x: Tensor) -> Tensor:
        if self._phases is not None:
            return self._phases.kernel(F.pad(x, (0, 1, 0, 1)))
        if self._reflect:
            return F.conv2d(_reflected(x, -self._conv.first), self._weight)
        return F.conv2d(x, self._weight, None, self._conv.stride, -self._conv.first)


def _reflected(x: Tensor, n: int) -> Tensor:
    """Reflection padding that stays channels last on every device."""
    y = empty(x, x.shape[2] + 2 * n, x.shape[3] + 2 * n)
    y[:, :, n:-n, n:-n] = x
    for axis in (2, 3):
        last = y.shape[axis] - 1
        for i in range(n):
            y.select(axis, i).copy_(y.select(axis, 2 * n - i))
            y.select(axis, last - i).copy_(y.select(axis, last - 2 * n + i))
    return y
