"""Changes of colour, on (N, 3, H, W) tensors in [-1, 1]."""

import torch
from torch import Tensor

DYES = ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78))
"""Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston 2001)."""


def luminance(x: Tensor) -> Tensor:
    """(N, 1, H, W), by ITU-R BT.601."""
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def paint(amounts: Tensor) -> Tensor:
    """From (N, 2, H, W) amounts of haematoxylin and eosin."""
    return 2 * torch.exp(-torch.einsum("ndyx,dc->ncyx", amounts, torch.tensor(DYES[:2]))) - 1


def draw_stains(count: int, generator: torch.Generator, strength: float = 1) -> Tensor:
    """(count, 4, 3) random affine maps of optical density, for `restain`.

    At strength 1, each dye's amount changes by up to a quarter, its hue a little, and the lamp by 3%.
    """
    noise = (2 * torch.rand(count, 5, 3, generator=generator, device=generator.device).cpu() - 1) * strength
    dyes = torch.tensor(DYES)
    changed = (dyes + 0.04 * noise[:, :3]) * (0.25 * noise[:, 3, :, None]).exp()
    return torch.cat((dyes.inverse() @ changed, 0.02 * noise[:, 4:, :1] + 0.01 * noise[:, 4:]), dim=1)


def restain(x: Tensor, stains: Tensor) -> Tensor:
    """Each image as another laboratory might have stained it."""
    density, maps = -torch.log((x + 1.01) / 2.01), stains[..., None, None]
    density = maps[:, 3] + sum(density[:, n : n + 1] * maps[:, n] for n in range(3))
    return (torch.exp(-density) * 2.01 - 1.01).clamp(-1, 1)


def jitter_stains(x: Tensor, generator: torch.Generator, strength: float = 1) -> Tensor:
    """Random H&E colour jitter, after Tellez et al. (2018)."""
    return restain(x, draw_stains(len(x), generator, strength).to(x))


def change_contrast(x: Tensor, factor: float) -> Tensor:
    return torch.lerp(luminance(x).mean((2, 3), keepdim=True), x, factor).clamp(-1, 1)


def change_brightness(x: Tensor, factor: float) -> Tensor:
    return ((x + 1) * factor - 1).clamp(-1, 1)


def change_saturation(x: Tensor, factor: float) -> Tensor:
    return torch.lerp(luminance(x), x, factor).clamp(-1, 1)
