"""A ResNet (He et al. 2016) of three stages under a feature pyramid (Lin et al. 2017), in its plain form."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

OUTPUT_STRIDE = 4
"""Output `n` lies on the input's pixel `4 n`."""


def enlarge(x: Tensor, factor: int) -> Tensor:
    """Bilinear interpolation that puts input `n` on output `factor * n`, where a strided layer took it from.

    A side of `n` pixels becomes `factor * (n - 1) + 1`.
    """
    size = [factor * (side - 1) + 1 for side in x.shape[2:]]
    return F.interpolate(x, size, mode="bilinear", align_corners=True)


def enlarge_to(x: Tensor, factor: int, like: Tensor) -> Tensor:
    """`enlarge`, to the size of `like`. The last row and column are held to the edge."""
    height, width = like.shape[2:]
    return enlarge(F.pad(x, (0, 1, 0, 1), mode="replicate"), factor)[:, :, :height, :width]


class Convolution(nn.Conv2d):
    """A convolution that also stores how large each channel of its input gets, which int8 needs to know."""

    input_peak: Tensor
    input_mean: Tensor

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False) -> None:
        super().__init__(inputs, outputs, size, stride, padding=size // 2, bias=bias)
        self.register_buffer("input_peak", torch.ones(inputs))
        self.register_buffer("input_mean", torch.zeros(inputs))


class BasicBlock(nn.Module):
    """Two convolutions and a shortcut. The names are torchvision's, so that its weights load."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = Convolution(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = Convolution(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend((Convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu_()


class Encoder(nn.Module):
    """With widths of 64, 128 and 256 and two blocks a stage, this is ResNet-18 up to its third stage."""

    def __init__(self, widths: tuple[int, int, int], blocks: int) -> None:
        super().__init__()
        self.conv1 = Convolution(3, widths[0], 7, 2)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.layer1 = _stage(widths[0], widths[0], 1, blocks)
        self.layer2 = _stage(widths[0], widths[1], 2, blocks)
        self.layer3 = _stage(widths[1], widths[2], 2, blocks)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features at every 4th, 8th and 16th pixel."""
        x = F.max_pool2d(self.bn1(self.conv1(x)), 3, 2, padding=1).relu_()
        fine = self.layer1(x)
        middle = self.layer2(fine)
        return fine, middle, self.layer3(middle)


def _stage(inputs: int, outputs: int, stride: int, blocks: int) -> nn.Sequential:
    rest = (BasicBlock(outputs, outputs, 1) for _ in range(blocks - 1))
    return nn.Sequential(BasicBlock(inputs, outputs, stride), *rest)


class FeaturePyramid(nn.Module):
    """Maps RGB in [-1, 1] to `outputs` channels at every 4th pixel."""

    def __init__(self, widths: tuple[int, int, int], blocks: int, merged: int, outputs: int) -> None:
        super().__init__()
        self.encoder = Encoder(widths, blocks)
        self.laterals = nn.ModuleList(Convolution(width, merged, 1, bias=True) for width in widths)
        self.smooth = Convolution(merged, merged, 3, bias=True)
        self.head = Convolution(merged, outputs, 1, bias=True)

    def embed(self, x: Tensor) -> Tensor:
        """The three stages' features, merged at every 4th pixel."""
        stages = self.encoder(x)
        fine, middle, coarse = (lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True))
        middle = middle + enlarge_to(coarse, 2, middle)
        fine = fine + enlarge_to(middle, 2, fine)
        return self.smooth(fine.relu()).relu()

    def read_out(self, embedding: Tensor) -> Tensor:
        """The outputs, always in float32."""
        with torch.autocast(embedding.device.type, enabled=False):
            return self.head(embedding.float())

    def forward(self, x: Tensor) -> Tensor:
        return self.read_out(self.embed(x))

    @torch.no_grad()
    def measure_inputs(self, batches: Iterable[Tensor]) -> None:
        """Set every convolution's `input_peak` and `input_mean` from these images."""
        seen: dict[Convolution, list[Tensor]] = {m: [] for m in self.modules() if isinstance(m, Convolution)}

        def note(layer: Convolution, inputs: tuple[Tensor, ...]) -> None:
            seen[layer].append(torch.stack((inputs[0].amax((0, 2, 3)), inputs[0].mean((0, 2, 3)))))

        hooks = [layer.register_forward_pre_hook(note) for layer in seen]
        for batch in batches:
            self(batch)
        for hook, (layer, found) in zip(hooks, seen.items(), strict=True):
            hook.remove()
            peaks, means = torch.stack(found).unbind(1)
            layer.input_peak.copy_(peaks.amax(0))
            layer.input_mean.copy_(means.mean(0))
