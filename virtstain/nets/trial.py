"""Trying a model in 8 bits, on generated tissue. The outcome follows from the model alone, never a slide."""

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.geometry import Box
from virtstain.nets.colours import jitter_stains, paint
from virtstain.nets.devices import running_on
from virtstain.nets.fast import FastGenerator
from virtstain.nets.fp8 import Fp8Builder
from virtstain.nets.int8 import IntegerBuilder
from virtstain.nets.kernels import Target
from virtstain.nets.pixels import head_to_pixels, to_input, to_pixels
from virtstain.nets.ranges import measure_ranges
from virtstain.nets.student import Network

LEAST_DECIBELS = 50
"""Real tissue has scored up to 5 dB below the trial, and must stay 45 dB from fp32."""
_PATCH, _PATCHES = 48, 4
_BORDER = 32
"""Where the plain form's padding shows."""


def try_8_bits(generator: Network, target: Target) -> tuple[FastGenerator, float]:
    """The generator in int8 for a CPU or in FP8 for a GPU, and its PSNR from fp32."""
    pixels, on_cpu = _tissue(), target.device.type == "cpu"
    with running_on(target):
        ranges, exact = measure_ranges(generator, to_input(pixels))
        fast = FastGenerator(
            IntegerBuilder(generator, ranges) if on_cpu else Fp8Builder(generator, target, ranges)
        )
        core = Box.of_shape(pixels.shape[1:]).grow(-_BORDER)
        around = F.pad(pixels[0].permute(2, 0, 1), (fast.margin - _BORDER,) * 4, "replicate").permute(1, 2, 0)
        found = head_to_pixels(fast(around.contiguous().to(target.device), core)[0]).cpu()
    error = found.float() - to_pixels(exact[(..., *core.slices)])
    return fast, float(10 * torch.log10(255**2 / error.square().mean()))


def _tissue() -> Tensor:
    """uint8 (1, H, W, 3): patches of nuclei and fibres, pale to dark, as many laboratories stain them."""
    rng, side = torch.Generator().manual_seed(0), _PATCH * _PATCHES

    def noise(grain: int) -> Tensor:
        coarse = torch.randn(_PATCHES**2, 1, _PATCH // grain, _PATCH // grain, generator=rng)
        return F.interpolate(coarse, _PATCH, mode="bicubic")

    strength, crowding = torch.rand(2, _PATCHES**2, 1, 1, 1, generator=rng)
    nuclei = torch.sigmoid(6 * (noise(4) + 1.5 * crowding - 1.5)) * (1 + 0.2 * noise(1))
    fibres = (1 + 0.5 * noise(2) + 0.5 * noise(8)).clamp(min=0)
    amounts = torch.cat((1.5 * nuclei + 0.1 * fibres, 0.6 * fibres), 1) * (0.3 + strength)
    patches = to_pixels(jitter_stains(paint(amounts * torch.sigmoid(8 * noise(16) + 6)), rng))
    return patches.unflatten(0, (_PATCHES, _PATCHES)).transpose(1, 2).reshape(1, side, side, 3)
