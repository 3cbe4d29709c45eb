"""Trying a model in 8 bits, on generated tissue. The outcome follows from the model alone, never a slide."""

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.geometry import Box
from virtstain.nets.colours import jitter_stains, paint
from virtstain.nets.devices import running_on
from virtstain.nets.families import Network
from virtstain.nets.fast import FastGenerator, FastNetwork
from virtstain.nets.fp8 import Fp8Builder
from virtstain.nets.int8 import IntegerBuilder
from virtstain.nets.kernels import Target
from virtstain.nets.marker.fast import FastMarkerNetwork
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.nets.pixels import to_input, to_pixels
from virtstain.nets.ranges import measure_ranges

LEAST_DECIBELS = {"resnet": 50, "student": 50, "marker": 40}
"""By family. Real tissue has scored up to 5 dB below the trial, and a generator must stay 45 dB from fp32.
Most of a marker branch's error is an outline that moves by a fraction of a pixel, so it may have more."""
_PATCH, _PATCHES = 48, 4
_BORDER = 32
"""Where the plain form's padding shows."""


def try_8_bits(generator: Network, target: Target) -> tuple[FastNetwork, float]:
    """The generator in int8 for a CPU or in FP8 for a GPU, and its PSNR from fp32."""
    pixels, on_cpu = _tissue(), target.device.type == "cpu"
    core = Box.of_shape(pixels.shape[1:]).grow(-_BORDER)
    fast: FastNetwork
    with running_on(target):
        if isinstance(generator, MarkerNetwork):
            fast = FastMarkerNetwork(generator, target, int8=True)
            # It reaches too far for the plain form, whose padding would show everywhere.
            exact = _stain(FastMarkerNetwork(generator, Target(target.device, torch.float32)), pixels, core)
        else:
            ranges, output = measure_ranges(generator, to_input(pixels))
            fast = FastGenerator(
                IntegerBuilder(generator, ranges) if on_cpu else Fp8Builder(generator, target, ranges)
            )
            exact = to_pixels(output[(..., *core.slices)])
        error = _stain(fast, pixels.to(target.device), core).float() - exact
    return fast, float(10 * torch.log10(255**2 / error.square().mean()))


def _stain(network: FastNetwork, pixels: Tensor, core: Box) -> Tensor:
    around = F.pad(pixels[0].permute(2, 0, 1), (network.margin - _BORDER,) * 4, "replicate").permute(1, 2, 0)
    bands = network.bands(around.contiguous(), core, None, lambda: None)
    return torch.cat([network.to_pixels(band)[..., :3] for band, _ in bands], dim=1).cpu()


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
