"""The discriminator: a 70 x 70 PatchGAN (Isola et al. 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets.trainable import convolve, instance_norm


class Critic(nn.Module):
    """Scores each patch of RGB in [-1, 1]: toward 1 if real, and 0 if generated."""

    def __init__(self, width: int, inputs: int = 3) -> None:
        super().__init__()
        channels = (inputs, width, 2 * width, 4 * width, 8 * width, 1)
        # The middle layers are normalised, which cancels a bias.
        self.layers = nn.ModuleList(
            nn.Conv2d(channels[n], channels[n + 1], 4, 2 if n < 3 else 1, 1, bias=n in (0, 4))
            for n in range(5)
        )

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32, learning: bool = True) -> Tensor:
        """Unless it is `learning`, gradients reach `x` but not the critic's weights."""
        x = x.to(dtype, memory_format=torch.channels_last)
        for layer in self.layers:
            assert isinstance(layer, nn.Conv2d)
            weight, bias = layer.weight, layer.bias
            if not learning:
                weight, bias = weight.detach(), None if bias is None else bias.detach()
            x = convolve(x, weight, bias, layer.stride[0], 1)
            x = instance_norm(x) if bias is None else x
            x = F.leaky_relu(x, 0.2) if layer.out_channels > 1 else x
        return x.float()
