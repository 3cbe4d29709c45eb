"""The StyPath loss and its gradient, for a batch of images that do not affect one another.

The gradient is written out, and not left to autograd: the weights are fixed, and a Gram matrix is symmetric,
so half of its products and most saved activations are not needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.nets import imagenet
from virtstain.nets.kernels import Target

CONTENT_LAYER = 3
POOLED_LAYERS = (1, 3)
_GRAM_PIECES = 16

Bands = list[Tensor]
"""One (N, C, H, W) tensor, cut into bands of rows."""


@dataclass(frozen=True)
class _Layer:
    features: Bands
    """Before the ReLU."""
    pooled: list[tuple[Tensor, Tensor]]
    """What the next layer reads, and where each maximum was. Empty if no pooling follows."""


class Features:
    """VGG's first five convolutions. An image passes in bands of about `band_pixels`, or else whole."""

    def __init__(self, convolutions: Sequence[tuple[Tensor, Tensor]], target: Target, band_pixels: int = 0):
        self.target, self._band_pixels = target, band_pixels
        self._mean, self._std = imagenet.statistics(target.device)
        (first, first_bias), *rest = convolutions
        doubled = [(first.repeat(1, 2, 1, 1), first_bias), *rest]
        self._forward = [(target.put(weight), target.put(bias)) for weight, bias in doubled]
        self._backward = [target.put(weight.transpose(0, 1).flip(2, 3)) for weight, _ in convolutions]

    def forward(self, images: Tensor) -> list[_Layer]:
        # bf16 would round a pixel by up to half a grey level, so the remainder is three more channels.
        exact = (images - self._mean) / self._std
        bands = self._cut(self.target.put(torch.cat((exact, exact - exact.to(self.target.dtype)), 1)))
        layers = []
        for index, (weight, bias) in enumerate(self._forward):
            features, pooled = _convolve(bands, weight, bias), []
            if index in POOLED_LAYERS:
                pooled = [F.max_pool2d(band, 2, return_indices=True) for band in features]
                bands = [values.relu_() for values, _ in pooled]
            elif index + 1 < len(self._forward):
                bands = [band.relu() for band in features]
            layers.append(_Layer(features, pooled))
        return layers

    def backward(self, index: int, gradient: Bands, below: _Layer) -> Bands:
        """From the gradient of layer `index`'s features to that of the features `below`."""
        gradient = _convolve(gradient, self._backward[index])
        if not below.pooled:
            return [_through_relu(g, band) for g, band in zip(gradient, below.features, strict=True)]
        unpool = torch.ops.aten.max_pool2d_with_indices_backward
        return [
            unpool(_through_relu(g, values), band, [2, 2], [2, 2], [0, 0], [1, 1], False, where)
            for g, band, (values, where) in zip(gradient, below.features, below.pooled, strict=True)
        ]

    def to_images(self, gradient: Bands) -> Tensor:
        """From the gradient of the first layer's features to that of the images."""
        return torch.cat(_convolve(gradient, self._backward[0]), 2).float() / self._std

    def grams(self, images: Tensor) -> list[Tensor]:
        """The style of each image: an (N, C, C) matrix for each layer."""
        return [_gram(layer.features) for layer in self.forward(images)]

    def _cut(self, images: Tensor) -> Bands:
        height, width = images.shape[2:]
        rows = max(self._band_pixels // width // 4, 1) * 4  # each band is pooled twice
        cuts = list(range(rows, height - 3, rows)) if self._band_pixels else []
        return list(images.tensor_split(cuts, 2))


class Objective:
    """Eq. 7 divided by alpha, with the mean-reduced terms of the authors' code."""

    def __init__(self, features: Features, contents: Tensor, styles: Sequence[Tensor], alpha: float) -> None:
        """`contents` are (N, 3, H, W) in [0, 1], and `styles` are from `Features.grams`."""
        self._features, self._styles, self._style_weight = features, styles, 1 / alpha
        self._content = features.forward(contents)[CONTENT_LAYER].features

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's loss, and its gradient."""
        layers = self._features.forward(images)
        loss = images.new_zeros(len(images))
        gradient: Bands = []
        for index in reversed(range(len(layers))):
            bands = layers.pop().features
            size = sum(band[0].numel() for band in bands)
            excess = _gram(bands) - self._styles[index]
            loss += self._style_weight * excess.square().mean((1, 2))
            pull = (excess * (4 * self._style_weight / (excess[0].numel() * size))).to(bands[0].dtype)
            if not gradient:
                gradient = [torch.zeros_like(band) for band in bands]
            for band, part in zip(bands, gradient, strict=True):
                _by_pixel(part).baddbmm_(_by_pixel(band), pull)
            if index == CONTENT_LAYER:
                for band, content, part in zip(bands, self._content, gradient, strict=True):
                    change = band - content
                    loss += _sum_of_squares(change) / size
                    part.add_(change, alpha=2 / size)
            if layers:
                gradient = self._features.backward(index, gradient, layers[-1])
        return loss, self._features.to_images(gradient)


def _convolve(bands: Bands, weight: Tensor, bias: Tensor | None = None) -> Bands:
    """A 3 x 3 convolution of the whole, padded with zeros."""
    if len(bands) == 1:
        return [_channels_last(F.conv2d(bands[0], weight, bias, padding=1))]
    rows = [band.permute(0, 2, 3, 1) for band in bands]
    edge = torch.zeros_like(rows[0][:, :1])
    windows = (
        torch.cat((above[:, -1:], band, below[:, :1]), 1).permute(0, 3, 1, 2)
        for above, band, below in zip([edge, *rows], rows, [*rows[1:], edge], strict=False)
    )
    return [_channels_last(F.conv2d(window, weight, bias, padding=(0, 1))) for window in windows]


def _through_relu(gradient: Tensor, features: Tensor) -> Tensor:
    """In place, and in one pass."""
    return torch.ops.aten.threshold_backward.grad_input(gradient, features, 0, grad_input=gradient)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _by_pixel(band: Tensor) -> Tensor:
    """A view as (N, pixels, C)."""
    return band.permute(0, 2, 3, 1).view(len(band), -1, band.shape[1])


def _gram(bands: Bands) -> Tensor:
    """Eq. 3, divided by channels x height x width.

    Products of pieces are added in fp32, which averages their rounding, and gives a GPU work for every core.
    """
    products = []
    for band in bands:
        flat = _by_pixel(band)
        count, pixels, channels = flat.shape
        wanted = max(min(_GRAM_PIECES // len(bands), pixels // (4 * channels)), 1)
        pieces = next(n for n in range(wanted, 0, -1) if pixels % n == 0)
        flat = flat.view(count, pieces, -1, channels)
        products.append((flat.mT @ flat).sum(1, dtype=torch.float32))
    return sum(products[1:], products[0]) / sum(band[0].numel() for band in bands)


def _sum_of_squares(band: Tensor) -> Tensor:
    return band.square().sum((1, 2, 3), dtype=torch.float32)
