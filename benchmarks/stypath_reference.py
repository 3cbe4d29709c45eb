"""StyPath stated plainly, for one image, with autograd and `torch.optim.LBFGS`. The tests use it too."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from skimage.color import rgb2lab
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.slides.readers.base import Pixels
from virtstain.stypath.backbone import Backbone
from virtstain.stypath.options import PAPER_ITERATIONS


def vgg() -> nn.Sequential:
    """The start of VGG's `features`."""
    layers: list[nn.Module] = []
    for inputs, outputs, pools in (3, 64, 0), (64, 64, 1), (64, 128, 0), (128, 128, 1), (128, 256, 0):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), *[nn.MaxPool2d(2)] * pools]
    return nn.Sequential(*layers[:-1])


def write_random_vgg(path: Path, seed: int = 0) -> Path:
    torch.manual_seed(seed)
    network = vgg()
    for layer in network:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    save_file(network.state_dict(prefix="features."), path)
    return path


class PlainLoss(nn.Module):
    def __init__(self, backbone: Backbone, alpha: float = 2e-4) -> None:
        super().__init__()
        self.layers, self.alpha = vgg().requires_grad_(False), alpha
        for parameter, value in zip(self.layers.parameters(), sum(backbone.convolutions, ()), strict=True):
            parameter.copy_(value)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def describe(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The content features and the Gram matrices of (3, H, W)."""
        x, features = ((image - self.mean) / self.std)[None], []
        for layer in self.layers:
            x = layer(x)
            features += [x[0]] if isinstance(layer, nn.Conv2d) else []
        return features[3].float(), [(f.flatten(1) @ f.flatten(1).T).float() / f.numel() for f in features]

    def forward(self, image: Tensor, content: Tensor, grams: list[Tensor]) -> Tensor:
        own_content, own_grams = self.describe(image)
        return F.mse_loss(own_content, content) + sum(map(F.mse_loss, own_grams, grams)) / self.alpha

    def of(self, content: Tensor, style: Tensor) -> Callable[[Tensor], Tensor]:
        targets = self.describe(content)[0], self.describe(style)[1]
        return lambda image: self(image, *targets)


def descend(loss: Callable[[Tensor], Tensor], content: Tensor) -> Iterator[tuple[Tensor, float]]:
    """The authors' optimiser. After each evaluation: the image, and the loss that it had before."""
    image = content.clone(memory_format=torch.contiguous_format).requires_grad_()
    optimiser = torch.optim.LBFGS([image], max_iter=1)

    def closure() -> Tensor:
        optimiser.zero_grad()
        value = loss(image)
        value.backward()
        return value.detach()

    while True:
        value = optimiser.step(closure)
        yield image.data.clamp_(0, 1), float(value)


def transfer_alone(
    loss: Callable[[Tensor], Tensor], content: Tensor, evaluations: int = PAPER_ITERATIONS
) -> Tensor:
    return next(islice(descend(loss, content), evaluations - 1, None))[0]


def colour_gap(a: Pixels, b: Pixels) -> float:
    """The distance between the means and deviations of two images' CIELAB channels."""
    first, second = (np.r_[lab.mean((0, 1)), lab.std((0, 1))] for lab in (rgb2lab(a), rgb2lab(b)))
    return float(np.linalg.norm(first - second))


def structure_kept(a: Pixels, b: Pixels) -> float:
    """The correlation of two images' lightness."""
    return float(np.corrcoef(rgb2lab(a)[..., 0].ravel(), rgb2lab(b)[..., 0].ravel())[0, 1])
