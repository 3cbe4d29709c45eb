"""Each source section's labels at the model's scale, from a file or from its serial section's chromogen."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from skimage.measure import block_reduce

from virtstain.errors import EmptyLabelsError, SlideError
from virtstain.geometry import Box
from virtstain.metrics.markers import GRAIN, THRESHOLD, Unmixer, over_whole_cells
from virtstain.nets.marker.painting import probability_for
from virtstain.slides.labels import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    Frame,
    Labels,
    misplaced,
    positive_for,
    read_labels,
    require_on_tissue,
)
from virtstain.slides.mask import disc
from virtstain.slides.readers.base import Pixels
from virtstain.slides.slide import open_slide
from virtstain.slides.view import extend
from virtstain.threads import ahead
from virtstain.training.crops import Place, unreadable
from virtstain.training.fields import spread
from virtstain.training.marker.augmentation import to_density
from virtstain.training.marker.deconvolution import Staining
from virtstain.training.options import Reporter
from virtstain.training.sections import PLOT, Section
from virtstain.training.shelf import Shelf

Targets = NDArray[np.uint8]
"""The marker's probability out of `SURE`, or `UNKNOWN`."""
SURE = 254
TILE, CENTRE_SPACING = 512, 16
_MOST_TILES = 4000
"""Of all sections' labelled tissue: a gigapixel, which is about what a whole run looks at."""
_GLASS_DENSITY = 0.07
_BACKGROUND, _FULL_STRENGTH = 0.05, 0.7
"""Optical densities of chromogen: what negative tissue may show, and the most that is usually painted."""
_OUTLINE_ERROR = 2
"""Pixels on each side of an outline between the classes, which are unknown."""


class Kind(IntEnum):
    """What lies at a place where a crop can be centred."""

    BORDER = 0
    POSITIVE = 1
    NEGATIVE = 2
    UNLABELLED = 3


@dataclass(eq=False)
class LabelMap:
    """One section's labels. They are kept in compressed tiles, so a whole slide takes little memory."""

    section: Section
    staining: Staining
    tiles: dict[Box, bytes] = field(default_factory=dict)
    centres: NDArray[np.int32] = field(default_factory=lambda: np.zeros((0, 3), np.int32))
    """Rows of x, y and `Kind`, on tissue."""

    def read(self, box: Box) -> Targets:
        """Mirrored beyond the section, as its pixels are."""
        bounds = self.section.bounds
        reach = max(-box.x, -box.y, box.right - bounds.right, box.bottom - bounds.bottom, 0)
        inside = box.grow(reach + 1).clip(bounds)
        found = np.full(inside.shape, UNKNOWN, np.uint8)
        for tile in inside.align(TILE).clip(bounds).split(TILE):
            if tile in self.tiles:
                stored = np.frombuffer(zlib.decompress(self.tiles[tile]), np.uint8).reshape(tile.shape)
                part = tile.clip(inside)
                found[part.within(inside)] = stored[part.within(tile)]
        return extend(found, inside, box, "reflect")


@dataclass(frozen=True)
class Labeller:
    """Makes the label maps of a run."""

    shelf: Shelf
    reporter: Reporter
    positive: Sequence[str]
    unmix: Unmixer
    smoothing: float
    """How far a serial section's chromogen is blurred, in pixels, for what registration cannot align."""
    empty: list[Path] = field(default_factory=list)

    def __call__(self, sections: Sequence[Section]) -> dict[Section, LabelMap]:
        """Also marks as `trusted` where a file labels a section, so that validation can be put there."""
        positive, notes = positive_for(
            [path for s in sections if (path := s.scan.entry.labels)], self.positive
        )
        for note in notes:
            self.reporter.warn(note)
        most = max(_MOST_TILES // max(sum(section.is_supervised for section in sections), 1), 16)
        maps = {}
        for number, section in enumerate(sections, 1):
            maps[section] = self._label(section, positive, most)
            self.reporter.advance("Reading labels", number, len(sections))
        if self.empty:
            self.reporter.warn(
                f"{len(self.empty)} tiles have empty labels, and count as unlabelled: "
                + ", ".join(map(str, self.empty[:3]))
            )
        return maps

    def _label(self, section: Section, positive: Sequence[str], most: int) -> LabelMap:
        on_tissue = tissue_tiles(section)
        found = LabelMap(section, Staining.of(sample_pixels(section, self.shelf)))
        read: Callable[[Box], Targets] = _all_unknown
        labelled = []
        if (labels := self._open(section, positive)) is not None:
            read = _from_file(labels, section)
            labelled = self._tiles_with_labels(section, read, on_tissue)
        elif section.partner is not None:
            read = partial(self._from_partner, section)
            labelled = [tile for tile in on_tissue if section.trusted[tile.cells(PLOT).slices].any()]
        unlabelled = sorted(set(on_tissue) - set(labelled), key=lambda tile: (tile.y, tile.x))
        tiles = [*spread(labelled, most), *spread(unlabelled, max(most // 4, 9))]

        def prepare(tile: Box) -> tuple[Targets, NDArray[np.int32], NDArray[np.int64]]:
            try:
                return _cleaned(tile, read(tile), self.shelf.read(section, tile), found.staining)
            except SlideError:
                self.reporter.warn(unreadable(section))
                return _all_unknown(tile), found.centres, np.zeros(2, int)

        centres, positives = [found.centres], np.zeros(2, int)
        with ahead(prepare, tiles) as results:
            for tile, (targets, own, counts) in zip(tiles, results, strict=True):
                found.tiles[tile] = zlib.compress(targets.tobytes(), 1)
                centres.append(own)
                positives += counts
        found.centres = np.concatenate(centres)
        if labels is not None and not section.scan.is_tile:
            require_on_tissue(positives[0], positives[1], section.scan.entry.labels, section.scan.entry.path)
        return found

    def _open(self, section: Section, positive: Sequence[str]) -> Labels | None:
        if (path := section.scan.entry.labels) is None:
            return None
        with open_slide(section.scan.entry.path) as slide:
            frame = Frame(slide.width, slide.height, section.downsample, slide.scanned)
        try:
            return read_labels(path, frame, positive)
        except EmptyLabelsError:
            # Of the many tiles that a partly labelled slide was cut into, some have no label.
            if not section.scan.is_tile:
                raise
            self.empty.append(path)
            return None

    def _tiles_with_labels(
        self, section: Section, read: Callable[[Box], Targets], on_tissue: list[Box]
    ) -> list[Box]:
        known, tiles = np.zeros(section.trusted.shape, np.uint8), []
        for tile in on_tissue:
            if (is_known := read(tile) != UNKNOWN).any():
                known[tile.cells(PLOT).slices] = block_reduce(is_known, PLOT, np.max)
                tiles.append(tile)
        if not on_tissue:
            self.reporter.warn(f"{section.scan.entry.path} shows no tissue, and is not used.")
        elif not tiles:
            raise misplaced(section.scan.entry.labels, section.scan.entry.path)
        if section.partner is None:
            section.trusted[:] = cv2.dilate(known, disc(3))
        return tiles

    def _from_partner(self, section: Section, tile: Box) -> Targets:
        assert section.partner is not None
        wide = tile.grow(int(3 * self.smoothing) + 2 * GRAIN).align(GRAIN)
        amounts = self.unmix(self.shelf.read_partner(section, wide), section.partner.glass)[..., 0]
        blurred = cv2.GaussianBlur(over_whole_cells(amounts), (0, 0), self.smoothing / GRAIN)
        # The target is what would be painted this strongly. So a weak stain stays weak, and does not vanish.
        densities = cv2.resize(blurred, wide.shape[::-1])[tile.within(wide)]
        strength = np.interp(densities, (_BACKGROUND, THRESHOLD, _FULL_STRENGTH), (0, 1 / 3, 1))
        probability = probability_for(torch.from_numpy(strength)).numpy()
        targets = (probability * SURE).round().astype(np.uint8)
        return np.where(Place(section, tile).mask(section.trusted, 1), targets, np.uint8(UNKNOWN))


def tissue_tiles(section: Section) -> list[Box]:
    return [tile for tile in section.bounds.split(TILE) if section.tissue[tile.cells(PLOT).slices].any()]


def sample_pixels(section: Section, shelf: Shelf) -> Pixels:
    """A column of pixels from all over a section's tissue."""
    tiles = spread(tissue_tiles(section) or [section.bounds.clip(Box(0, 0, TILE, TILE))], 9)
    parts = [np.full((1, 1, 3), section.glass, np.uint8)]
    for tile in tiles:
        with suppress(SlideError):  # it is reported when a crop meets it
            parts.append(shelf.read(section, tile)[::3, ::3].reshape(-1, 1, 3))
    return np.concatenate(parts[1:] or parts)


def _all_unknown(tile: Box) -> Targets:
    return np.full(tile.shape, UNKNOWN, np.uint8)


def _from_file(labels: Labels, section: Section) -> Callable[[Box], Targets]:
    def read(tile: Box) -> Targets:
        wide = tile.grow(_OUTLINE_ERROR)
        codes = labels.read(wide, section.downsample)
        is_positive = codes == POSITIVE
        is_disputed = _near(is_positive, _OUTLINE_ERROR) & _near(codes == NEGATIVE, _OUTLINE_ERROR)
        targets = np.where(is_disputed, UNKNOWN, np.where(is_positive, SURE, codes))
        return targets[tile.within(wide)].astype(np.uint8)

    return read


def _cleaned(
    tile: Box, targets: Targets, pixels: Pixels, staining: Staining
) -> tuple[Targets, NDArray[np.int32], NDArray[np.int64]]:
    """The targets with glass negative, the tile's centres, and its positives on tissue and in all."""
    is_tissue = (to_density(np.asarray(cv2.blur(pixels, (3, 3)))) - staining.glass).max(2) > _GLASS_DENSITY
    # Outlines take in lumens. A gap as small as a vacuole keeps its label.
    is_glass = cv2.morphologyEx((~is_tissue).astype(np.uint8), cv2.MORPH_OPEN, np.ones((9, 9), np.uint8)) > 0
    is_known = targets != UNKNOWN
    drawn = is_known & (targets > SURE // 2)
    is_positive, is_negative = drawn & ~is_glass, is_known & ~drawn & is_tissue
    is_border = is_known & _near(is_positive, CENTRE_SPACING) & _near(is_negative, CENTRE_SPACING)
    kinds = {Kind.BORDER: is_border, Kind.POSITIVE: is_positive, Kind.NEGATIVE: is_negative}
    kinds[Kind.UNLABELLED] = is_tissue & ~_near(is_known, CENTRE_SPACING)
    centres, half = [], CENTRE_SPACING // 2
    for kind, where in kinds.items():
        rows, columns = np.nonzero(where[half::CENTRE_SPACING, half::CENTRE_SPACING])
        x, y = columns * CENTRE_SPACING + half + tile.x, rows * CENTRE_SPACING + half + tile.y
        centres.append(np.column_stack((x, y, np.full(len(x), kind))))
    counts = np.array((is_positive.sum(), drawn.sum()))
    return np.where(is_glass, np.uint8(0), targets), np.concatenate(centres).astype(np.int32), counts


def _near(where: NDArray[np.bool_], distance: int) -> NDArray[np.bool_]:
    return cv2.dilate(where.astype(np.uint8), np.ones((2 * distance + 1,) * 2, np.uint8)) > 0
