"""A small generator without norms, which `distill` teaches to copy a large one."""

import torch
from torch import Tensor, nn

from virtstain.nets import kernels
from virtstain.nets.architecture import STRIDE, Architecture
from virtstain.nets.generator import Block, Generator, Unit

_GROUPED = 3 * STRIDE**2


class Student(nn.Module):
    """Works on squares of 4 x 4 pixels throughout (see `filters`), so sizes must be multiples of 4."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        width = architecture.width
        self.stem = Unit(nn.Conv2d(_GROUPED, width, 3, padding=1), architecture)
        self.blocks = nn.ModuleList(Block(width, architecture, "zeros") for _ in range(architecture.blocks))
        self.head = nn.Conv2d(width, _GROUPED, 3, padding=1)

    def encode(self, x: Tensor) -> Tensor:
        """The embedding: the output of the last residual block."""
        x = self.stem(kernels.group(STRIDE).kernel(x))
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(kernels.ungroup(STRIDE).kernel(self.head(self.encode(x))).float())


Translator = Generator | Student
"""The networks that draw the whole image themselves, and share one fast form."""
