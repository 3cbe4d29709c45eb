"""Random crops of source tissue with their labels, at any angle. None shows held-out tissue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.labels import UNKNOWN
from virtstain.slides.readers.base import Pixels
from virtstain.training.crops import unreadable
from virtstain.training.marker.label_maps import Kind, LabelMap, Targets
from virtstain.training.options import Reporter
from virtstain.training.sections import PLOT
from virtstain.training.shelf import Shelf

LABELLED = {Kind.BORDER: 0.5, Kind.POSITIVE: 0.2, Kind.NEGATIVE: 0.3}
"""Shares of the crops. A border between the classes teaches most."""
ANY_TISSUE = {Kind.POSITIVE: 0.4, Kind.NEGATIVE: 0.4, Kind.UNLABELLED: 0.2}
_MOST_ZOOM = 1.35
_ATTEMPTS = 20


@dataclass(frozen=True)
class Crop:
    source: LabelMap
    pixels: Pixels
    targets: Targets


class CropSampler:
    """Draws a collection, and then a section in it, by the square root of its area.

    So a small collection counts for more than its size, which helps on other laboratories' slides.
    """

    def __init__(self, maps: Sequence[LabelMap], shelf: Shelf, reporter: Reporter) -> None:
        self._maps, self._shelf, self._reporter = list(maps), shelf, reporter
        free = [m.centres[~m.section.held[m.centres[:, 1] // PLOT, m.centres[:, 0] // PLOT]] for m in maps]
        self._centres = {kind: [own[own[:, 2] == kind, :2] for own in free] for kind in Kind}
        names = [m.section.scan.entry.collection or m.section.scan.group for m in maps]
        collections = np.unique(names, return_inverse=True)[1]
        self._odds = {kind: _odds(centres, collections) for kind, centres in self._centres.items()}

    def has(self, kind: Kind) -> bool:
        return bool(self._odds[kind][-1])

    def draw(
        self, rng: np.random.Generator, shares: dict[Kind, float], size: int, zoom: float | None = None
    ) -> Crop:
        """`zoom` enlarges the tissue. By default it is random, and near 1."""
        kinds = [kind for kind in shares if self.has(kind)]
        kind_odds = np.cumsum([shares[kind] for kind in kinds])
        for _ in range(_ATTEMPTS):
            kind = kinds[_pick(kind_odds, rng)]
            number = _pick(self._odds[kind], rng)
            centres, source = self._centres[kind][number], self._maps[number]
            try:
                centre = centres[rng.integers(len(centres))]
                return self._cut(source, centre, size, zoom or _MOST_ZOOM ** rng.uniform(-1, 1), rng)
            except SlideError as error:
                cause = error
                self._reporter.warn(unreadable(source.section))
        raise cause

    def _cut(
        self, source: LabelMap, centre: NDArray[np.int32], size: int, zoom: float, rng: np.random.Generator
    ) -> Crop:
        section, angle = source.section, rng.uniform(0, 360)
        x, y = (centre + rng.uniform(-1, 1, 2) * size / 6).astype(int).tolist()
        turn = math.radians(angle)
        radius = math.ceil(size / 2 / zoom * (abs(math.cos(turn)) + abs(math.sin(turn)))) + 2
        box = Box(x, y, 1, 1).grow(radius)
        pixels, targets = self._shelf.read(section, box), source.read(box)
        if section.held[box.clip(section.bounds).cells(PLOT).slices].any():
            rows, columns = (
                _mirrored(span, side) // PLOT
                for span, side in zip(box.slices, section.bounds.shape, strict=True)
            )
            is_held = section.held[np.ix_(rows, columns)]
            pixels = np.where(is_held[..., None], np.uint8(section.glass), pixels)
            targets = np.where(is_held, np.uint8(UNKNOWN), targets)
        if zoom < 1 / _MOST_ZOOM:
            pixels = np.asarray(cv2.GaussianBlur(pixels, (0, 0), 0.3 / zoom))  # against aliasing
        matrix = np.asarray(cv2.getRotationMatrix2D((radius, radius), angle, zoom), float)
        matrix[:, 2] += size / 2 - radius
        pixels, targets = (
            np.asarray(cv2.warpAffine(image, matrix, (size, size), flags=method), np.uint8)
            for image, method in ((pixels, cv2.INTER_CUBIC), (targets, cv2.INTER_NEAREST))
        )
        if rng.random() < 0.5:
            pixels, targets = pixels[::-1].copy(), targets[::-1].copy()
        return Crop(source, pixels, targets)


def _odds(centres: Sequence[NDArray[np.int32]], collections: NDArray[np.intp]) -> NDArray[np.float64]:
    """Cumulated over the sections."""
    areas = np.array([len(own) for own in centres], float)
    within = np.sqrt(areas)
    scale = np.sqrt(np.bincount(collections, areas)) / np.bincount(collections, within).clip(1)
    return (within * scale[collections]).cumsum()


def _pick(cumulated: NDArray[np.float64], rng: np.random.Generator) -> int:
    return int(np.searchsorted(cumulated, rng.random() * cumulated[-1], "right"))


def _mirrored(span: slice, side: int) -> NDArray[np.int64]:
    """The pixels that a mirrored read shows along one axis."""
    period = max(2 * side - 2, 1)
    places = np.arange(span.start, span.stop) % period
    return np.minimum(places, period - places)
