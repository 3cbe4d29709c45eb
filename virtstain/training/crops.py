"""Random crops to learn from. None touches a held-out square."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.errors import SlideError
from virtstain.geometry import Box, ceil_div
from virtstain.slides.provenance import Colour
from virtstain.slides.readers.base import Pixels
from virtstain.slides.tissue import glass_colour
from virtstain.training.options import Reporter
from virtstain.training.sections import PLOT, Grid, Section
from virtstain.training.shelf import Shelf

GLASS_SHARE = 0.1
"""Of the crops. A model that never saw glass stains it."""
LEAST_CROP = 32
LEAST_TISSUE = 0.25
_ATTEMPTS = 20


@dataclass(frozen=True)
class Place:
    section: Section
    box: Box

    def mask(self, grid: Grid, step: int) -> Grid:
        """One of the section's grids, at the centres of squares of `step` pixels."""
        rows, columns = (np.arange(s.start + step // 2, s.stop, step) // PLOT for s in self.box.slices)
        return grid[np.ix_(rows, columns)]


class Places:
    """Where crops of one size can be taken, by area. Pairs get at least half of the draws."""

    def __init__(self, sections: Sequence[Section], size: int) -> None:
        self.size, self._sections = size, list(sections)
        self._tissue, self._glass = zip(*(self._corners(section) for section in sections), strict=True)
        self._odds = [self._cumulated(corners) for corners in (self._tissue, self._glass)]

    @property
    def used(self) -> list[Section]:
        return [section for section, found in zip(self._sections, self._tissue, strict=True) if len(found)]

    @property
    def tissue_pixels(self) -> int:
        return sum(int((section.tissue & ~section.held).sum()) for section in self.used) * PLOT**2

    def draw(self, rng: np.random.Generator, glass_share: float) -> Place:
        on_glass = bool(rng.random() < glass_share and self._odds[1][-1])
        odds = self._odds[on_glass]
        number = int(np.searchsorted(odds, rng.random() * odds[-1], "right"))
        section, corners = self._sections[number], (self._glass if on_glass else self._tissue)[number]
        row, column = divmod(int(corners[rng.integers(len(corners))]), self._room(section)[1])
        y, x = (
            int(rng.integers(n * PLOT, min((n + 1) * PLOT, side - self.size + 1)))
            for n, side in zip((row, column), section.bounds.shape, strict=True)
        )
        return Place(section, Box(x, y, self.size, self.size))

    def _room(self, section: Section) -> tuple[int, ...]:
        """The rows and columns of squares in which a crop's corner can lie."""
        return tuple(max((side - self.size) // PLOT + 1, 0) for side in section.bounds.shape)

    def _corners(self, section: Section) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        (rows, columns), span = self._room(section), ceil_div(self.size, PLOT)
        free = _shares(section.held, span + 1)[:rows, :columns] == 0
        tissue = _shares(section.tissue, span)[:rows, :columns]
        enough = (tissue > 0) & (tissue >= min(LEAST_TISSUE, tissue[free].max(initial=0)))
        on_tissue, on_glass = (np.flatnonzero(free & kind).astype(np.int32) for kind in (enough, ~enough))
        return on_tissue, on_glass

    def _cumulated(self, corners: Sequence[NDArray[np.int32]]) -> NDArray[np.float64]:
        weights = np.array([len(found) for found in corners], float)
        paired = np.array([section.partner is not None for section in self._sections])
        if weights[paired].sum():
            weights[paired] *= max(weights[~paired].sum() / weights[paired].sum(), 1)
        return weights.cumsum()


def _shares(grid: Grid, span: int) -> NDArray[np.float32]:
    """The share of `grid` in the `span` x `span` squares that start at each square."""
    sums = cv2.boxFilter(
        grid.astype(np.float32), -1, (span, span), None, (0, 0), False, borderType=cv2.BORDER_CONSTANT
    )
    return np.asarray(sums / span**2)


def find_places(sides: Sequence[Sequence[Section]], stated: int | None, usual: int) -> list[Places]:
    """For each side, at the `stated` size; else at `usual` or, if the images are smaller, at what fits."""
    typical = min(median_low(min(section.bounds.shape) for section in side) for side in sides)
    size = stated or max(min(usual, typical // 32 * 32), LEAST_CROP)
    while True:
        found = [Places(side, size) for side in sides]
        if (empty := next((n for n, places in enumerate(found) if not places.used), None)) is None:
            return found
        if stated or size == LEAST_CROP:
            others = f" or {len(sides[empty]) - 1} other files" * (len(sides[empty]) > 1)
            raise SlideError(
                f"No {size} px crop of tissue fits in {sides[empty][0].scan.entry.path}{others} at "
                f"{sides[empty][0].mpp:g} µm/px, outside what is held out. Use smaller crops or more slides."
            )
        size = max(size // 64 * 32, LEAST_CROP)


@dataclass(frozen=True)
class Cutter:
    """Reads random crops. What it returns depends only on the generator that it is given."""

    places: Places
    shelf: Shelf
    reporter: Reporter

    def cut(
        self, rng: np.random.Generator, glass_share: float = GLASS_SHARE, pool: int | None = None
    ) -> tuple[Pixels, Pixels]:
        """A crop, and its guide: the partner averaged over squares of `pool`, with 255 as a fourth channel
        where it can be trusted."""
        return self.cut_place(rng, glass_share, pool)[1:]

    def cut_place(
        self, rng: np.random.Generator, glass_share: float, pool: int | None = None
    ) -> tuple[Place, Pixels, Pixels]:
        """Like `cut`, after the crop's place."""
        for _ in range(_ATTEMPTS):
            place = self.places.draw(rng, glass_share)
            try:
                return place, self.shelf.read(place.section, place.box), self._guide(place, pool)
            except SlideError as error:
                # One bad tile must not end a run of days.
                cause = error
                self.reporter.warn(unreadable(place.section))
        raise cause

    def _guide(self, place: Place, pool: int | None) -> Pixels:
        side = self.places.size // (pool or self.places.size)
        guide = np.zeros((side, side, 4), np.uint8)
        if pool and (trusted := place.mask(place.section.trusted, pool)).any():
            partner = self.shelf.read_partner(place.section, place.box)
            guide[..., :3] = cv2.resize(partner, (side, side), interpolation=cv2.INTER_AREA)
            guide[trusted, 3] = 255
        return guide

    def glass(self) -> Colour:
        rng = np.random.default_rng(0)
        crops = [cv2.resize(self.cut(rng, 0.5)[0], (32, 32), interpolation=cv2.INTER_AREA) for _ in range(48)]
        return glass_colour(np.vstack(crops))


def unreadable(section: Section) -> str:
    return f"Parts of {section.scan.entry.path} cannot be read and are not used."


def turned(image: Pixels, pose: int) -> Pixels:
    """One of the eight turns and mirrorings. Poses 0 and 1 are the image and its mirror."""
    return np.rot90(image[:, ::-1] if pose % 2 else image, pose // 2)
