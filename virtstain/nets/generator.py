"""The generator in its plain form: the definition that every fast form is tested against."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets.architecture import Architecture

Padding = Literal["reflect", "zeros"]

EPSILON = 1e-5
BLUR_DOWN = (0.25, 0.5, 0.25)
BLUR_UP = (0.25, 0.75, 0.75, 0.25)


def blur_kernel(taps: tuple[float, ...], channels: int, like: Tensor) -> Tensor:
    """The depthwise weights of a separable blur."""
    line = like.new_tensor(taps)
    return torch.outer(line, line).repeat(channels, 1, 1, 1)


class FixedNorm(nn.Module):
    """Normalisation by stored statistics, as batch norm does in eval mode."""

    mean: Tensor
    variance: Tensor
    gain: Tensor
    offset: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        for name, value in (("mean", 0.0), ("variance", 1.0), ("gain", 1.0), ("offset", 0.0)):
            self.register_buffer(name, torch.full((channels,), value))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, self.gain, self.offset, eps=EPSILON)

    def affine(self) -> tuple[Tensor, Tensor]:
        """The same map as a scale and a shift of each channel."""
        scale = self.gain * torch.rsqrt(self.variance + EPSILON)
        return scale, self.offset - self.mean * scale


class Unit(nn.Module):
    """A convolution and the norm after it."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d, architecture: Architecture) -> None:
        super().__init__()
        self.conv = conv
        self.norm: nn.Module = nn.Identity()
        if architecture.norm == "instance":
            self.norm = nn.InstanceNorm2d(conv.out_channels, eps=EPSILON)
        elif architecture.norm == "fixed":
            self.norm = FixedNorm(conv.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Block(nn.Module):
    def __init__(self, channels: int, architecture: Architecture, padding: Padding = "reflect") -> None:
        super().__init__()
        self.first = Unit(_same_size(channels, channels, 3, padding), architecture)
        self.second = Unit(_same_size(channels, channels, 3, padding), architecture)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.relu(self.first(x)))


class Generator(nn.Module):
    """Maps RGB in [-1, 1] to RGB in [-1, 1]. Sizes are rounded up to a multiple of 4."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        width = architecture.width
        self.stem = Unit(_same_size(3, width, 7), architecture)
        self.down = nn.ModuleList(self._down_unit(channels) for channels in (width, 2 * width))
        self.blocks = nn.ModuleList(Block(4 * width, architecture) for _ in range(architecture.blocks))
        self.up = nn.ModuleList(self._up_unit(channels) for channels in (4 * width, 2 * width))
        self.head = _same_size(width, 3, 7)

    def _down_unit(self, channels: int) -> Unit:
        stride = 1 if self.architecture.down == "blur" else 2
        return Unit(nn.Conv2d(channels, 2 * channels, 3, stride, padding=1), self.architecture)

    def _up_unit(self, channels: int) -> Unit:
        if self.architecture.up == "blur":
            return Unit(nn.Conv2d(channels, channels // 2, 3, padding=1), self.architecture)
        conv = nn.ConvTranspose2d(channels, channels // 2, 3, stride=2, padding=1, output_padding=1)
        return Unit(conv, self.architecture)

    def named_units(self) -> Iterator[tuple[str, Unit]]:
        """Every convolution that has a norm, in the order they run."""
        return ((name, module) for name, module in self.named_modules() if isinstance(module, Unit))

    def encode(self, x: Tensor) -> Tensor:
        """The embedding: the output of the last residual block."""
        x = F.relu(self.stem(x))
        for unit in self.down:
            x = F.relu(unit(x))
            if self.architecture.down == "blur":
                x = _blur_down(x)
        for block in self.blocks:
            x = block(x)
        return x

    def expand(self, embedding: Tensor) -> Tensor:
        """Full-size features, which the head turns into colours."""
        x = embedding
        for unit in self.up:
            x = F.relu(unit(_blur_up(x) if self.architecture.up == "blur" else x))
        return x

    def decode(self, embedding: Tensor) -> Tensor:
        return torch.tanh(self.head(self.expand(embedding)).float())

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))


def _same_size(inputs: int, outputs: int, size: int, padding: Padding = "reflect") -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, padding_mode=padding)


# The anti-aliased resampling of Zhang (ICML 2019), with the borders that CUT gives it.
def _blur_down(x: Tensor) -> Tensor:
    channels = x.shape[1]
    x = F.pad(x, (1, 1, 1, 1), mode="reflect")
    return F.conv2d(x, blur_kernel(BLUR_DOWN, channels, x), stride=2, groups=channels)


def _blur_up(x: Tensor) -> Tensor:
    # A transposed convolution with `BLUR_UP` over a replicated border is exactly this.
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False)
