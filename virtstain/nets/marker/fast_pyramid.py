"""A feature pyramid with its norms folded and no padding, in floating point or in int8.

In int8, each channel counts steps of a size that the model stores, and values beyond 255 steps are clipped.
Sums of integers are exact, so no pixel depends on the windows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.geometry import Box, ceil_div
from virtstain.nets import integers, kernels
from virtstain.nets.filters import Filter
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import layout_for
from virtstain.nets.marker.pyramid import BasicBlock, Convolution, FeaturePyramid, enlarge
from virtstain.nets.pixels import EXACT_GAIN, to_bytes, to_exact_input
from virtstain.nets.stages import Chain, Place, Sweep

_LEAST_STEP = 0.2
"""Of the widest channel's step. A much finer one would leave that channel's weights few digits."""
_BAND_PIXELS = 600_000
"""A CPU takes the input in bands of about this size, which bounds its memory."""


@dataclass(frozen=True)
class FeatureMap:
    """A (1, C, H, W) tensor, and the box that it covers in the grid of its own pixels."""

    values: Tensor
    box: Box

    @classmethod
    def joined(cls, bands: list[Tensor], place: Place) -> "FeatureMap":
        values = bands[0] if len(bands) == 1 else torch.cat(bands, dim=2)
        return cls(values, Box(place.x, place.y, values.shape[3], values.shape[2]))

    def crop(self, box: Box) -> Tensor:
        assert box.clip(self.box) == box
        return self.values[(..., *box.within(self.box))]

    def enlarged(self, factor: int, box: Box) -> Tensor:
        """Interpolated onto `box` of a grid that is `factor` times as fine."""
        nodes = nodes_around(box, factor)
        return enlarge(self.crop(nodes), factor)[(..., *box.within(nodes.scale(factor)))]


def nodes_around(box: Box, factor: int) -> Box:
    """The pixels of the coarser grid between which those of `box` lie."""
    return Box(box.x, box.y, box.width + factor - 1, box.height + factor - 1).cells(factor)


def round_for_interpolation(x: Tensor) -> Tensor:
    """In place, to 256ths. Interpolating those by 2 or 4 is exact, in whatever order it adds."""
    return x.mul_(256).round_().div_(256)


class FastPyramid:
    """Computes any box of the output's grid from the pixels that it `needs`."""

    def __init__(self, pyramid: FeaturePyramid, target: Target, int8: bool) -> None:
        self._target, self._int8 = target, int8
        self._layout = layout_for(target.device)
        encoder = pyramid.encoder
        layers = encoder.layer1, encoder.layer2, encoder.layer3
        stages = [[block for block in layer if isinstance(block, BasicBlock)] for layer in layers]
        # A stage's blocks add to one tensor, so they share its steps.
        streams = [
            self._steps(lateral, *(block.conv1 for block in blocks if not block.downsample))
            for lateral, blocks in zip(pyramid.laterals, stages, strict=True)
        ]
        chains = [self._stem(encoder.conv1, encoder.bn1, streams[0]), [], []]
        before = streams[0]
        for chain, blocks, stream in zip(chains, stages, streams, strict=True):
            for block in blocks:
                chain.append(self._block(block, before, stream))
                before = stream
        self._stages = [Chain(chain) for chain in chains]
        self._embedding_steps = streams[2].to(target.device)

        merged, smoothed = self._steps(pyramid.smooth), self._steps(pyramid.head)
        self._laterals = [
            self._layer(lateral, None, stream, merged, relu=False)
            for lateral, stream in zip(pyramid.laterals, streams, strict=True)
        ]
        self._smooth = self._layer(pyramid.smooth, None, merged, smoothed, relu=True)
        # The head is small, and its outputs need more digits than half precision has.
        self._head = self._layer(pyramid.head, None, smoothed, torch.ones(1), relu=False, dtype=torch.float32)

    def needs(self, output: Box) -> Box:
        """The pixels from which `output` is computed."""
        box = self._boxes(output)[2]
        for stage in reversed(self._stages):
            box = stage.needs(box)
        return box

    def encode(self, pixels: FeatureMap, output: Box, pace: Callable[[], None]) -> list[FeatureMap]:
        """The three stages' features under `output`, from uint8 pixels. `pace` is called before each band."""
        box = self.needs(output)
        pushes, places = [], [Place(box.x, box.y, span=1)]
        for stage in self._stages:
            push, place = stage.open(places[-1], None)
            pushes.append(push)
            places.append(place)
        rows = ceil_div(_BAND_PIXELS, box.width * 16) * 16 if self._layout.band_pixels else box.height
        found: list[list[Tensor]] = [[] for _ in pushes]
        for band in pixels.crop(box).split(rows, dim=2):
            pace()
            x: Tensor | None = self._input(band)
            for push, parts in zip(pushes, found, strict=True):
                if x is not None and (x := push(x)) is not None:
                    parts.append(x)
        return [FeatureMap.joined(parts, place) for parts, place in zip(found, places[1:], strict=True)]

    def decode(self, features: list[FeatureMap], output: Box) -> Tensor:
        """Any part of the `output` that was encoded, in float32."""
        fine, middle, coarse = (
            FeatureMap(lateral(stage.crop(box)), box)
            for lateral, stage, box in zip(self._laterals, features, self._boxes(output), strict=True)
        )
        middle.values.add_(self._rounded(coarse).enlarged(2, middle.box))
        fine.values.add_(self._rounded(middle).enlarged(2, fine.box))
        smoothed = self._smooth(self._rectified(fine.values))
        return self._head(smoothed if self._int8 else smoothed.float())

    def embedding(self, features: FeatureMap, box: Box) -> Tensor:
        """Of the last stage's features, as float32 (rows, columns, C)."""
        return features.crop(box)[0].permute(1, 2, 0).to(torch.float32, copy=True).mul_(self._embedding_steps)

    def _boxes(self, output: Box) -> list[Box]:
        """What is needed of each stage."""
        fine = output.grow(1)
        middle = nodes_around(fine, 2)
        return [fine, middle, nodes_around(middle, 2)]

    def _input(self, pixels: Tensor) -> Tensor:
        if self._int8:
            return pixels
        padded = F.pad(pixels.permute(0, 2, 3, 1), (0, self._layout.input_channels - 3))
        return to_exact_input(padded, self._target.dtype)

    def _rectified(self, x: Tensor) -> Tensor:
        return to_bytes(x.add_(0.5).clamp_(0, integers.TOP)) if self._int8 else x.relu_()

    def _rounded(self, found: FeatureMap) -> FeatureMap:
        if self._int8:
            round_for_interpolation(found.values)
        return found

    def _steps(self, *readers: nn.Module) -> Tensor:
        """What one step stands for in each channel of the tensor that `readers` take."""
        peaks = torch.stack([reader.get_buffer("input_peak") for reader in readers]).amax(0)
        if not self._int8:
            return torch.ones_like(peaks)
        return peaks.clamp(min=max(_LEAST_STEP * float(peaks.max()), 1e-6)) / integers.TOP

    def _stem(self, conv: Convolution, norm: nn.BatchNorm2d, after: Tensor) -> list[Sweep]:
        before = torch.full((3,), 1 / 127.5 if self._int8 else EXACT_GAIN)
        stem = _folded(conv, norm, before, after)
        if self._int8:
            stem = stem.after_shift(torch.full((3,), -127.5))
            usual = (conv.input_mean + 1) * 127.5
            layers = [Sweep(integers.Convolution(stem, usual).clipped, stem.size, stem.first, stem.stride)]
        else:
            group, spare = self._layout.group, self._layout.input_channels - 3
            stem = replace(stem, weight=F.pad(stem.weight, (0, 0, 0, 0, 0, spare))).regrouped(group, 1)
            layers = [kernels.group(group)] if group > 1 else []
            layers.append(kernels.direct(stem, self._target.convolution, relu=True))
        return [*layers, Sweep(_max_pool, size=3, first=-1, stride=2)]

    def _layer(
        self,
        conv: nn.Module,
        norm: nn.Module | None,
        before: Tensor,
        after: Tensor,
        relu: bool,
        dtype: torch.dtype | None = None,
    ) -> Callable[[Tensor], Tensor]:
        """In int8, the output is uint8 with `relu`, and float32 without."""
        folded = _folded(conv, norm, before, after)
        if not self._int8:
            target = replace(self._target, dtype=dtype or self._target.dtype)
            return target.convolution(folded.weight, folded.bias, folded.stride, relu)
        whole = integers.Convolution(folded, conv.get_buffer("input_mean") / before)
        return whole.clipped if relu else whole.signed

    def _block(self, block: BasicBlock, before: Tensor, after: Tensor) -> Sweep:
        inner, stride = self._steps(block.conv2), block.conv1.stride[0]
        reach = 1 + stride
        first = self._layer(block.conv1, block.bn1, before, inner, relu=True)
        shortcut = None
        if block.downsample:
            conv, norm = block.downsample
            shortcut = self._layer(conv, norm, before, after, relu=False)
        if self._int8 and shortcut is None:
            folded = _folded(block.conv2, block.bn2, inner, after)
            finish = integers.Convolution(folded, block.conv2.input_mean / inner).added_to
        else:
            finish = partial(self._sum, self._layer(block.conv2, block.bn2, inner, after, relu=False))

        def kernel(x: Tensor) -> Tensor:
            passed = x[:, :, reach:-reach, reach:-reach]
            return finish(first(x), shortcut(passed) if shortcut else passed)

        return Sweep(kernel, size=2 * reach + 1, first=-reach, stride=stride)

    def _sum(self, second: Callable[[Tensor], Tensor], x: Tensor, passed: Tensor) -> Tensor:
        return self._rectified(second(x).add_(passed))


def _folded(conv: nn.Module, norm: nn.Module | None, before: Tensor, after: Tensor) -> Filter:
    """One filter from steps of `before` to steps of `after`."""
    folded = Filter.of(conv)
    if isinstance(norm, nn.BatchNorm2d):
        scale = norm.weight * torch.rsqrt(norm.get_buffer("running_var") + norm.eps)
        folded = folded.then_affine(scale, norm.bias - norm.get_buffer("running_mean") * scale)
    weight = folded.weight * (before / after[:, None])[..., None, None]
    return replace(folded, weight=weight, bias=folded.bias / after)


def _max_pool(x: Tensor) -> Tensor:
    """Over 3 x 3 pixels at stride 2. On a CPU, torch's own also finds where each maximum lies, slowly."""
    if not x.is_cpu:
        return F.max_pool2d(x, 3, 2)
    x = torch.maximum(torch.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])
    x = torch.maximum(torch.maximum(x[..., :-2], x[..., 1:-1]), x[..., 2:])
    return x[..., ::2].contiguous(memory_format=torch.channels_last)
