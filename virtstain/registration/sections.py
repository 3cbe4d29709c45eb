"""Two slides at one working scale, reduced to what different stains have in common."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field
from functools import cached_property, partial

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.errors import RegistrationError
from virtstain.geometry import Box
from virtstain.registration.warp import Scaling
from virtstain.slides.readers.base import Pixels
from virtstain.slides.slide import Slide
from virtstain.slides.tissue import CLEAR, glass_level
from virtstain.threads import together

Image = NDArray[np.float32]
Mask = NDArray[np.bool_]

WORKING_PIXELS = 4_000_000
"""The larger section's tissue is framed in about this many pixels, so time and memory do not grow with it."""
COARSE = 4
"""Masks are kept at this fraction of the working scale."""
_SATURATIONS = (0.5, 3.0)
"""Darkness, in units of the tissue's median, at which each of two channels levels off. The first shows holes
and edges, which carry over between any stains. The second shows shades, which often do."""
_FINE, _BROAD, _FLOOR = 0.7, 7.0, 0.02
"""The band-pass filter's two sigmas, and the contrast below which nothing is amplified."""


@dataclass
class Section:
    picture: Pixels
    glass: float
    to_slide: Scaling
    """From working pixels to level 0."""
    _features: dict[int, Image] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def density(self) -> Image:
        """Two channels that are 0 on glass and rise toward 1 with any stain."""
        grey = cv2.cvtColor(self.picture, cv2.COLOR_RGB2GRAY)
        darkness = np.maximum(self.glass - np.arange(256), 0)
        counts = np.bincount(grey.ravel(), minlength=256) * (darkness >= CLEAR / 2)
        typical = max(darkness[np.searchsorted(counts.cumsum(), counts.sum() / 2)], CLEAR)
        tables = (np.tanh(darkness / (typical * level)).astype(np.float32) for level in _SATURATIONS)
        return np.asarray(cv2.merge([cv2.LUT(grey, table) for table in tables]))

    @cached_property
    def solid(self) -> Mask:
        """Tissue that is dense enough to be matched, at the coarse scale."""
        return cv2.GaussianBlur(shrink(self.density[..., 0], COARSE), (0, 0), 1) > 0.6

    @cached_property
    def tissue(self) -> Mask:
        """All tissue, fat included, at the coarse scale."""
        darkness = self.glass - shrink(self.picture[..., 1].astype(np.float32), COARSE)
        found = (cv2.GaussianBlur(darkness, (0, 0), 1) > 4) | self.solid
        return cv2.morphologyEx(found.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8)) > 0

    def features(self, step: int) -> Image:
        """Band-passed and contrast-normalised, with pixels of `step` working pixels."""
        with self._lock:
            if step not in self._features:
                image = shrink(self.density, step)
                band = cv2.GaussianBlur(image, (0, 0), _FINE) - cv2.GaussianBlur(image, (0, 0), _BROAD)
                contrast = cv2.GaussianBlur(band * band, (0, 0), 2 * _BROAD)
                self._features[step] = band / np.sqrt(contrast + _FLOOR**2)
            return self._features[step]


def extent_of(mask: Mask) -> Box:
    """The box around a coarse mask, in working pixels."""
    return Box(*cv2.boundingRect(mask.astype(np.uint8))).scale(COARSE)


def shrink(image: Image, step: int) -> Image:
    """Means of `step` x `step` squares, anchored at the corner."""
    if step == 1:
        return image
    size = Box.of_shape(image.shape).cells(step)
    below, right = size.height * step - image.shape[0], size.width * step - image.shape[1]
    padded = cv2.copyMakeBorder(image, 0, below, 0, right, cv2.BORDER_REPLICATE)
    return np.asarray(cv2.resize(padded, (size.width, size.height), interpolation=cv2.INTER_AREA))


def load_sections(fixed: Slide, moving: Slide) -> tuple[Section, Section]:
    slides = (fixed, moving)
    sizes = [slide.require_mpp() for slide in slides]
    frames = together(*(partial(_tissue_frame, slide) for slide in slides))
    mpp = max(
        *sizes, *(math.sqrt(f.area / WORKING_PIXELS) * size for f, size in zip(frames, sizes, strict=True))
    )
    first, second = together(*(partial(_section, slides[n], frames[n], mpp / sizes[n]) for n in (0, 1)))
    return first, second


def _tissue_frame(slide: Slide) -> Box:
    green = slide.thumbnail[..., 1]
    stained = cv2.medianBlur((green < glass_level(slide.thumbnail) - 4).astype(np.uint8), 3)
    found, scale = Box(*cv2.boundingRect(stained)), slide.width / green.shape[1]
    if not found.area:
        raise RegistrationError(f"{slide.path} shows no tissue, so there is nothing to align.")
    found = found.grow(max(found.shape) // 25 + 2)
    edges = (round(edge * scale) for edge in (found.x, found.y, found.right, found.bottom))
    return Box.from_edges(*edges).clip(slide.bounds)


def _section(slide: Slide, frame: Box, downsample: float) -> Section:
    view = slide.overview(downsample)
    box, factor = view.covering(frame), view.downsample / downsample
    if min(box.shape) * factor < 32:
        raise RegistrationError(
            f"{slide.path} is too small to align with the other slide. Check its pixel size."
        )
    picture = cv2.resize(view.read_large(box), None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
    to_slide = Scaling(box.x * view.downsample, box.y * view.downsample, downsample)
    return Section(np.asarray(picture), glass_level(slide.thumbnail), to_slide)
