"""The losses. Each is a mean over images, so a batch can be divided between processes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.nets.colours import luminance

_NOISE = 0.02**2
"""A variance of luminance, about 2.5 grey levels squared, below which an image is blank."""


def fooling(scores: Tensor) -> Tensor:
    """The generator's least-squares adversarial loss (Mao et al. 2017)."""
    return (scores - 1).square().mean()


def judging(real: Tensor, generated: Tensor) -> Tensor:
    """The critic's, halved as in CycleGAN."""
    return (fooling(real) + generated.square().mean()) / 2


def distance(a: Tensor, b: Tensor) -> Tensor:
    """For the cycle and the identity."""
    return (a - b).abs().mean()


def embedding(a: Tensor, b: Tensor) -> Tensor:
    """One term of Eq. 1, as a root mean square: the plain norm grows with the tile and swamps the rest."""
    return ((a.float() - b.float()).square().mean((1, 2, 3)) + 1e-12).sqrt().mean()


def guiding(output: Tensor, guide: Tensor, trusted: Tensor) -> Tensor:
    """The distance to a serial section, after averaging away what registration cannot align."""
    return ((F.avg_pool2d(output, output.shape[-1] // guide.shape[-1]) - guide).abs() * trusted).mean()


def inversion(source: Tensor, output: Tensor) -> Tensor:
    """One minus the correlation of luminance: what is bright must stay bright."""
    a, b = (y - y.mean((2, 3), keepdim=True) for y in (luminance(source), luminance(output)))
    covariance, spread_a, spread_b = (product.mean((1, 2, 3)) for product in (a * b, a * a, b * b))
    return 1 - (covariance * torch.rsqrt((spread_a + _NOISE) * (spread_b + _NOISE))).mean()
