"""How large each layer's values usually are, and so what one step of `integers` stands for."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from virtstain.nets.generator import Block, Generator
from virtstain.nets.integers import TOP
from virtstain.nets.student import Translator

_HEADROOM = 1.25
"""Real tissue goes a little further than generated tissue. What goes further still is only slower."""
_SHARED = 0.25
"""How far each channel of the stream takes the widest one's step. A much finer step would leave its weights
few digits."""


@dataclass(frozen=True)
class Ranges:
    steps: tuple[Tensor, ...]
    """For each input channel of each convolution, in the order they run."""
    means: tuple[Tensor, ...]
    """Of the same, in steps."""
    stream_step: Tensor
    stream_zero: Tensor
    """The residual stream has both signs. Each channel's 0 lies at this many steps."""


def measure_ranges(generator: Translator, x: Tensor) -> tuple[Ranges, Tensor]:
    """From the input `x`. Also the plain form's output."""
    generator = copy.deepcopy(generator)  # other threads may be using it
    layers = [m for m in generator.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d)]
    seen: dict[nn.Module, tuple[Tensor, ...]] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        pixels = inputs[0].permute(0, 2, 3, 1).flatten(0, 2)
        seen[layer] = pixels.amin(0), pixels.amax(0), pixels.mean(0)

    for layer in layers:
        layer.register_forward_pre_hook(note)
    output = generator(x)
    last = generator.get_submodule("up.0.conv" if isinstance(generator, Generator) else "head")
    readers = [*(m.first.conv for m in generator.modules() if isinstance(m, Block)), last]
    least = torch.stack([seen[layer][0] for layer in readers]).amin(0)
    most = torch.stack([seen[layer][1] for layer in readers]).amax(0)
    stream = _step(torch.lerp(most - least, (most - least).max(), _SHARED))
    zero = (TOP / 2 - (least + most) / 2 / stream).round()

    steps, means = [torch.full((layers[0].in_channels,), 1 / 127.5)], [(seen[layers[0]][2] + 1) * 127.5]
    for layer in layers[1:]:
        # After a ReLU, values have long tails, and overflow is dear: all channels take the widest one's step.
        steps.append(stream if layer in readers else _step(seen[layer][1].max().expand(layer.in_channels)))
        means.append(seen[layer][2] / steps[-1] + (zero if layer in readers else 0))
    return Ranges(tuple(steps), tuple(means), stream, zero), output


def _step(spans: Tensor) -> Tensor:
    return (spans * _HEADROOM / TOP).clamp(min=1e-6)
