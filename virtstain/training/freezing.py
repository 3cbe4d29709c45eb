"""Turning instance norm into fixed statistics, so that no pixel depends on its tile."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from virtstain.nets.generator import EPSILON, FixedNorm, Generator


@torch.no_grad()
def pooled_statistics(generator: Generator, batches: Iterable[Tensor]) -> list[Tensor]:
    """(2, channels) for each norm: its mean and variance over `batches`, with earlier norms pooled too."""
    probe, norms = copy.deepcopy(generator), []
    for _, unit in probe.named_units():
        device = unit.conv.weight.device
        norms.append(nn.BatchNorm2d(unit.conv.out_channels, EPSILON, None, affine=False, device=device))
        unit.norm = norms[-1]
    for batch in batches:
        probe.expand(probe.encode(batch))
    return [
        torch.stack([norm.get_buffer(f"running_{name}") for name in ("mean", "var")]).cpu() for norm in norms
    ]


def freeze(generator: Generator, statistics: list[Tensor] | None) -> None:
    """In place. Without `statistics`, they are left to be loaded."""
    generator.architecture = generator.architecture.model_copy(update={"norm": "fixed"})
    for number, (_, unit) in enumerate(generator.named_units()):
        norm = FixedNorm(unit.conv.out_channels)
        if statistics is not None:
            norm.mean, norm.variance = (values.clone() for values in statistics[number])
        unit.norm = norm.to(unit.conv.weight.device)
