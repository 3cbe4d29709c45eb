"""DenseNet (Huang et al. 2017), with the parameter names of its published ImageNet weights."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

BLOCKS_121, GROWTH_121 = (6, 12, 24, 16), 32


class _Bottleneck(nn.Sequential):
    def __init__(self, channels: int, growth: int, dropout: float) -> None:
        layers = OrderedDict(
            norm1=nn.BatchNorm2d(channels),
            relu1=nn.ReLU(inplace=True),
            conv1=nn.Conv2d(channels, 4 * growth, 1, bias=False),
            norm2=nn.BatchNorm2d(4 * growth),
            relu2=nn.ReLU(inplace=True),
            conv2=nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False),
            dropout=nn.Dropout(dropout),
        )
        super().__init__(layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat((x, super().forward(x)), 1)


class DenseNet(nn.Module):
    """Takes ImageNet-normalised images of at least 32 px, and gives logits."""

    def __init__(
        self, classes: int, dropout: float, blocks: tuple[int, ...] = BLOCKS_121, growth: int = GROWTH_121
    ) -> None:
        super().__init__()
        channels = 2 * growth
        layers = OrderedDict[str, nn.Module](
            conv0=nn.Conv2d(3, channels, 7, 2, 3, bias=False),
            norm0=nn.BatchNorm2d(channels),
            relu0=nn.ReLU(inplace=True),
            pool0=nn.MaxPool2d(3, 2, 1),
        )
        for number, depth in enumerate(blocks, 1):
            block = layers[f"denseblock{number}"] = nn.Sequential()
            for index in range(depth):
                block.add_module(f"denselayer{index + 1}", _Bottleneck(channels, growth, dropout))
                channels += growth
            if number < len(blocks):
                layers[f"transition{number}"] = _transition(channels)
                channels //= 2
        layers |= {"norm5": nn.BatchNorm2d(channels), "relu5": nn.ReLU(inplace=True)}
        self.features, self.classifier = nn.Sequential(layers), nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))

    def head(self, maps: Tensor) -> Tensor:
        with torch.autocast(maps.device.type, enabled=False):
            return self.classifier(maps.float().mean((2, 3)))

    def sample(self) -> "DenseNet":
        """For Monte Carlo dropout: stored statistics, with dropout left on."""
        for module in self.eval().modules():
            module.training = isinstance(module, nn.Dropout)
        return self


def _transition(channels: int) -> nn.Sequential:
    # Pooling commutes with a 1 x 1 convolution, which has a quarter of the work if it comes second.
    layers = OrderedDict(
        norm=nn.BatchNorm2d(channels),
        relu=nn.ReLU(inplace=True),
        pool=nn.AvgPool2d(2),
        conv=nn.Conv2d(channels, channels // 2, 1, bias=False),
    )
    return nn.Sequential(layers)
