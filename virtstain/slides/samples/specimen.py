"""A generated block of tissue, and two sections of it. Any box can be drawn on its own."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from virtstain.errors import UsageError
from virtstain.geometry import Box
from virtstain.slides.provenance import CHROMOGENS
from virtstain.slides.readers.base import Pixels
from virtstain.slides.samples.textures import Field, Textures, make_textures, noise
from virtstain.slides.slide import GIVEN_MPP, MAX_AREA, MAX_SIDE

Stain = Literal["he", "ihc"]
Points = NDArray[np.float64]

GLASS = {"he": (250, 250, 250), "ihc": (242, 241, 242)}
# Optical densities of one unit of nucleus and of cytoplasm, in each section.
_DYES = {"he": ((0.62, 1.05, 0.42), (0.09, 0.42, 0.19)), "ihc": ((1.45, 1.35, 0.85), (0.2, 0.24, 0.15))}
_STEP = 8
"""Slowly varying fields are computed every so many pixels, and interpolated."""
_MAPS = 256
_LEAST_SIDE = 32


@dataclass(frozen=True)
class Specimen:
    """Tumour nests, which carry the marker, in stroma with dark lymphoid aggregates, which do not."""

    width: int = 3072
    height: int = 2048
    mpp: float = 1.05
    seed: int = 0
    dense: bool = False
    """Tissue from edge to edge, with no glass."""
    chromogen: str = "red"
    rotation: float = 7.0
    """Degrees by which the IHC section is turned about the centre."""
    bend: float = 0.01
    """How far the IHC section is bent, as a share of the shorter side."""

    def __post_init__(self) -> None:
        sides = (self.width, self.height)
        if min(sides) < _LEAST_SIDE or max(sides) > MAX_SIDE or math.prod(sides) > MAX_AREA:
            raise UsageError(
                f"A sample cannot be {self.width} x {self.height} px. Each side must be {_LEAST_SIDE} to "
                f"{MAX_SIDE:,} px, and the whole at most {MAX_AREA // 10**9} gigapixels."
            )
        if not GIVEN_MPP[0] <= self.mpp <= GIVEN_MPP[1]:
            raise UsageError(f"A sample's pixel size must be {GIVEN_MPP[0]:g} to {GIVEN_MPP[1]:g} µm.")
        if self.seed < 0 or not 0 <= self.bend <= 0.1 or not math.isfinite(self.rotation):
            raise UsageError("A sample needs a seed of 0 or more, a finite rotation and a bend of 0 to 0.1.")
        if self.chromogen not in CHROMOGENS:
            raise UsageError(f"The chromogen {self.chromogen!r} is not one of {', '.join(CHROMOGENS)}.")

    @property
    def bounds(self) -> Box:
        return Box(0, 0, self.width, self.height)

    def to_he(self, points: ArrayLike) -> Points:
        """Where x, y points of the IHC section lie in the H&E section."""
        centre, side = np.array((self.width, self.height)) / 2, min(self.width, self.height)
        x, y = np.moveaxis(np.asarray(points, np.float64) - centre, -1, 0)
        cos, sin = math.cos(math.radians(self.rotation)), math.sin(math.radians(self.rotation))
        wave = self.bend * side * np.stack((np.sin(5 * y / side + 1), np.sin(4 * x / side + 2)), -1)
        return np.stack((cos * x - sin * y, sin * x + cos * y), -1) + wave + centre

    def render(self, box: Box, stain: Stain = "he") -> Pixels:
        smooth = self._smooth_fields(box, stain)
        tissue, nest, lymphoid = self._shares(smooth)
        if not tissue.any():
            return np.full((*box.shape, 3), GLASS[stain], np.uint8)
        x, y, swirl = smooth[3:]
        # Fibres swirl; round cells must stay round.
        stroma, tumour, lymphocytes = (
            cv2.remap(texture, x, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
            for texture, rows in zip(_textures(self.seed, stain), (y + swirl, y, y), strict=True)
        )
        amounts = cv2.blendLinear(lymphocytes, stroma, lymphoid, 1 - lymphoid)
        amounts = cv2.blendLinear(tumour, amounts, nest, 1 - nest)
        marker = nest * tumour[..., 1] * (1.7 if stain == "ihc" else 0)
        layers = cv2.merge([layer * tissue for layer in (*cv2.split(amounts), marker)])
        dyes = np.array((*_DYES[stain], -np.log(np.array(CHROMOGENS[self.chromogen].rgb) / 255)))
        light = cv2.exp(cv2.transform(layers, np.column_stack((-dyes.T, np.log(GLASS[stain])))))
        return np.asarray(cv2.convertScaleAbs(light))

    def marker(self, box: Box, stain: Stain = "he") -> NDArray[np.bool_]:
        """The truth: which pixels of a section are marker-positive."""
        tissue, nest, _ = self._shares(self._smooth_fields(box, stain))
        return tissue * nest > 0.5

    @staticmethod
    def _shares(smooth: list[Field]) -> list[Field]:
        return [field.clip(0, 1) for field in smooth[:3]]

    def _smooth_fields(self, box: Box, stain: Stain) -> list[Field]:
        """Tissue, nest and lymphoid shares, unclipped; where to look in the textures, and the swirl."""
        nodes = box.cells(_STEP).grow(1)
        points = (np.mgrid[nodes.slices][::-1].transpose(1, 2, 0) + 0.5) * _STEP
        points = self.to_he(points) if stain == "ihc" else points
        x, y = np.moveaxis(points * self.mpp, -1, 0)

        def wave(index: int, microns: float) -> Field:
            # Two scales with no common period, so that a large slide does not repeat.
            return (
                self._lookup(index, x, y, microns) + self._lookup(index + 1, y, x, microns * 1.618)
            ) / 1.414

        size = min(self.width, self.height) * self.mpp
        radius = np.hypot(points[..., 0] / self.width - 0.5, points[..., 1] / self.height - 0.5)
        outline = (0.37 - radius + 0.035 * wave(0, size / 9)) * size / 4 + 4 * wave(2, 30)
        tissue = np.ones_like(x) if self.dense else outline
        nest = (wave(2, 60) + 0.55 * wave(4, 330) + 0.12 * wave(0, 14) - 0.6) * 25
        lymphoid = (wave(6, 90) - 1.5) * 3
        across, down = x + 40 * wave(4, 500), y + 40 * wave(6, 500)
        swirl = 34 * self._lookup(1, x, y / 6, 55) + 50 * self._lookup(3, x, y / 3.1, 160)
        # OpenCV's coordinates are 16-bit, so whole periods of the textures are taken off.
        looks = [(values - values.min() // 1024 * 1024) for values in (across / 1.05, down / 1.05)]
        covered = nodes.scale(_STEP)
        return [
            np.ascontiguousarray(
                cv2.resize(field.astype(np.float32), covered.shape[::-1])[box.within(covered)]
            )
            for field in (tissue, nest, lymphoid, *looks, swirl)
        ]

    def _lookup(self, index: int, x: Points, y: Points, microns: float) -> Field:
        across, down = ((values * (2 / microns) % _MAPS).astype(np.float32) for values in (x, y))
        return np.asarray(
            cv2.remap(self._maps[index], across, down, cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP)
        )

    @cached_property
    def _maps(self) -> list[Field]:
        rng = np.random.default_rng((self.seed, 0))
        return [noise(rng, 1.2, side=_MAPS) for _ in range(8)]


@lru_cache(2)
def _textures(seed: int, stain: Stain) -> Textures:
    # A serial section has the same structures, but other cells.
    return make_textures(np.random.default_rng((seed, 1 + list(GLASS).index(stain))))
