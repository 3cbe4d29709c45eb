"""A model of the marker family, laid out for speed. Away from the image's border it equals the plain form."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.geometry import Box, ceil_div
from virtstain.nets.architecture import STRIDE
from virtstain.nets.fast import PROBE_SPACING, Band
from virtstain.nets.kernels import Target
from virtstain.nets.marker import painting
from virtstain.nets.marker.fast_pyramid import FastPyramid, FeatureMap, nodes_around, round_for_interpolation
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.nets.marker.pyramid import OUTPUT_STRIDE
from virtstain.nets.pixels import to_bytes
from virtstain.nets.stages import Normaliser

_DECODED_PIXELS, _PAINTED_PIXELS = 1 << 19, 1 << 16
"""A CPU works on bands of these sizes, which stay in its cache."""


class FastMarkerNetwork:
    """Computes a core of the image from the pixels around it."""

    def __init__(self, network: MarkerNetwork, target: Target, int8: bool = False) -> None:
        self._marker = FastPyramid(network.marker, target, int8)
        self._painter = FastPyramid(network.painter, target, int8)
        self._int8 = int8
        self._dyes = network.dyes.to(target.device)
        self._is_nuclear = bool(network.is_nuclear)
        # How far a core's context reaches depends on where it lies in the coarsest grid.
        cores = [Box(x, x, STRIDE, STRIDE) for x in range(0, PROBE_SPACING, STRIDE)]
        reach = max(self._reach(pyramid, core) for pyramid in (self._marker, self._painter) for core in cores)
        self.margin = ceil_div(reach, STRIDE) * STRIDE
        """The context, in pixels on each side, that a core needs."""

    def bands(
        self, pixels: Tensor, core: Box, normaliser: Normaliser | None, pace: Callable[[], None]
    ) -> Iterator[Band]:
        """Stain uint8 (H, W, 3) that cover `core.grow(margin)`, from the top.

        The edges of `core` are multiples of `STRIDE`. Each band holds grey levels: red, green, blue, and the
        marker's probability.
        """
        source = FeatureMap(pixels[None].permute(0, 3, 1, 2), core.grow(self.margin))
        nodes = nodes_around(core, OUTPUT_STRIDE)
        pyramids = self._marker, self._painter
        features = [pyramid.encode(source, nodes, pace) for pyramid in pyramids]
        probes = self._marker.embedding(features[0][2], core.lattice(PROBE_SPACING))
        for part in _rows(core, _DECODED_PIXELS if pixels.is_cpu else core.area):
            pace()
            nodes = nodes_around(part, OUTPUT_STRIDE)
            logits, outputs = (
                pyramid.decode(own, nodes).contiguous()
                for pyramid, own in zip(pyramids, features, strict=True)
            )
            usual = painting.local_density(source.crop(nodes.grow(painting.SURROUND).scale(OUTPUT_STRIDE)))
            values = torch.cat((logits, painting.linear_maps(outputs, usual)), dim=1)
            both = FeatureMap(round_for_interpolation(values) if self._int8 else values, nodes)
            for band in _rows(part, _PAINTED_PIXELS if pixels.is_cpu else part.area):
                yield self._paint(source.crop(band), _at_every_pixel(both, band)), probes
                probes = probes[:0]

    @staticmethod
    def to_pixels(levels: Tensor) -> Tensor:
        return to_bytes(levels + 0.5).permute(0, 2, 3, 1)

    def _paint(self, pixels: Tensor, outputs: Tensor) -> Tensor:
        density = painting.optical_density(pixels.to(torch.float32, memory_format=torch.contiguous_format))
        probability = painting.logistic(outputs[:, 0])
        shares = painting.separate(density, outputs[:, 1:])
        strength = painting.marker_strength(probability)
        amounts = painting.dye_amounts(shares, strength, density, self._is_nuclear)
        return torch.cat((painting.transmitted(amounts, self._dyes), probability.mul_(255)[:, None]), dim=1)

    @staticmethod
    def _reach(pyramid: FastPyramid, core: Box) -> int:
        seen = pyramid.needs(nodes_around(core, OUTPUT_STRIDE))
        return max(core.x - seen.x, seen.right - core.right)


def _rows(box: Box, pixels: int) -> list[Box]:
    """`box` in bands of about this many pixels."""
    height = ceil_div(pixels, box.width * STRIDE) * STRIDE
    return [Box(box.x, top, box.width, height).clip(box) for top in range(box.y, box.bottom, height)]


def _at_every_pixel(outputs: FeatureMap, band: Box) -> Tensor:
    """`outputs.enlarged`, but three times as fast: most of the work is done on whole rows."""
    nodes = outputs.crop(nodes_around(band, OUTPUT_STRIDE))
    size = nodes.shape[2], band.width + 1
    rows = F.interpolate(nodes, size, mode="bilinear", align_corners=True)[:, :, :, None, :-1]
    shares = torch.arange(OUTPUT_STRIDE, device=rows.device)[:, None] / OUTPUT_STRIDE
    return torch.addcmul(rows[:, :, :-1], rows.diff(dim=2), shares).flatten(2, 3)
