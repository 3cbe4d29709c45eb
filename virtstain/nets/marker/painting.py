"""From the two branches' outputs to colours, by the Beer-Lambert law.

The painter gives, at each place, two linear maps of the H&E's optical density: to how far a pixel is nucleus,
and to how dense its protein is. So every detail comes from the H&E, and there is no grid that could show.

Only single operations are used, never fused ones such as `addcmul` or `sigmoid`. Those round differently at
the end of a row, and a pixel would then depend on its window.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.nets.marker.pyramid import OUTPUT_STRIDE

COEFFICIENTS = 8
"""A weight for each of red, green and blue, and an offset: first for the nucleus, then for protein."""
SURROUND = 2
GLASS = 243
COUNTERSTAIN = (0.68, 0.655, 0.25)
"""Haematoxylin's optical densities in an IHC section, where it is bluer than in H&E. Colour
deconvolution finds no DAB in it."""
_BLANK = 0.03
"""A share below this is none, so that glass is exactly clear."""


class Shares(NamedTuple):
    """Each is (N, H, W), from 0 to 1."""

    nucleus: Tensor
    protein: Tensor


def optical_density(levels: Tensor) -> Tensor:
    """Of grey levels from 0 to 255, as a natural logarithm."""
    return (levels + 1).div_(256).log_().neg_()


def logistic(x: Tensor) -> Tensor:
    return x.sigmoid() if x.requires_grad else x.neg().exp_().add_(1).reciprocal_()


def local_density(levels: Tensor) -> Tensor:
    """The optical density of the mean colour around every 4th pixel.

    `levels` is (N, 3, H, W) in whole squares of 4 x 4 pixels, with `SURROUND` more squares on each side.
    """
    rows = levels.unflatten(2, (-1, OUTPUT_STRIDE)).sum(3, dtype=torch.float32)
    squares = F.avg_pool2d(rows.contiguous(), (1, OUTPUT_STRIDE)) / OUTPUT_STRIDE
    return optical_density(F.avg_pool2d(squares, 2 * SURROUND + 1, stride=1))


def linear_maps(outputs: Tensor, usual: Tensor) -> Tensor:
    """The coefficients for `separate`, from the painter's outputs and the `local_density`.

    The outputs speak of how a pixel differs from its surroundings, relative to their strength. So they need
    hardly change between a pale section and a dark one.
    """
    gain, maps = 0.7 / (usual[:, 1:2] + 0.15), []
    for own in outputs.chunk(2, dim=1):
        weights = own[:, :3] * gain
        red, green, blue = (weights * usual).split(1, dim=1)
        maps += [weights, own[:, 3:] - red - green - blue]
    return torch.cat(maps, dim=1)


def separate(density: Tensor, coefficients: Tensor) -> Shares:
    """From (N, 3, H, W) optical densities and (N, 8, H, W) coefficients."""
    red, green, blue = density.unbind(1)
    shares = []
    for maps in coefficients.chunk(2, dim=1):
        for_red, for_green, for_blue, offset = maps.unbind(1)
        score = (for_red * red).add_(for_green * green).add_(for_blue * blue).add_(offset)
        shares.append(logistic(score))
    return Shares(*shares)


def marker_strength(probability: Tensor) -> Tensor:
    """The share of the full chromogen that a place gets: at even odds a third, which is just positive."""
    absence = 1 - probability
    for_it = (probability * probability).mul_(probability)
    against = (absence * absence).mul_(absence).mul_(2)
    return for_it.div_(against.add_(for_it))


def probability_for(strength: Tensor) -> Tensor:
    """The inverse of `marker_strength`."""
    for_it, against = (2 * strength) ** (1 / 3), (1 - strength) ** (1 / 3)
    return for_it / (for_it + against)


def dye_amounts(shares: Shares, strength: Tensor, density: Tensor, is_nuclear: bool) -> tuple[Tensor, Tensor]:
    """The counterstain and the chromogen.

    The chromogen is `strength` times a factor that is bounded, and on tissue is above zero. So whatever the
    painter learns, it can neither add marker nor take it away.
    """
    nucleus, protein = ((share - _BLANK).relu_() for share in shares)
    tissue = (density[:, 1] - 0.13).mul_(8).clamp_(0, 1)
    if is_nuclear:
        counterstain = 1.5 * nucleus * (1 - 0.7 * strength) + 0.3 * protein * (1 - nucleus)
        return counterstain, (2.2 * nucleus + 0.05 * tissue) * strength
    # A nucleus stands out less from dense cytoplasm than from stroma, so it counts more in a marked cell.
    nucleus = (nucleus * (strength * 0.8).add_(1)).clamp(max=1)
    cytoplasm = protein * (1 - nucleus)
    counterstain = (nucleus * 1.5).add_(cytoplasm * 0.3)
    # A marked cell shows less counterstain, so that its nucleus is paler than its cytoplasm.
    counterstain = counterstain * (strength * -0.4).add_(1)
    brown = (nucleus * -1.35).add_(1).relu_()
    chromogen = (protein * 2.6).add_(tissue * 0.3) * (brown * brown)
    return counterstain, chromogen.add_(tissue * 0.2) * strength


def transmitted(amounts: tuple[Tensor, Tensor], dyes: Tensor) -> Tensor:
    """(N, 3, H, W) grey levels behind two dyes, whose optical densities are the rows of `dyes`."""
    first, second = (amount[:, None] * -dye[:, None, None] for amount, dye in zip(amounts, dyes, strict=True))
    return first.add_(second).exp_() * GLASS
