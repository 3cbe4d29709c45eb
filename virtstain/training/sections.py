"""The listed files at the model's scale: which can be used, and where their tissue is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np
from numpy.typing import NDArray
from skimage.measure import block_reduce

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.inference.inputs import view_to_stain
from virtstain.registration.transform import Direction
from virtstain.slides.mask import CELL
from virtstain.slides.slide import open_among, open_slide
from virtstain.slides.tissue import USUAL_GLASS, find_tissue, glass_level
from virtstain.threads import ahead
from virtstain.training.grouping import UNKNOWN, groups_of
from virtstain.training.listing import Entry
from virtstain.training.options import Reporter

Grid = NDArray[np.bool_]

PLOT = 2 * CELL
"""The side of a section's grid squares, in the model's pixels."""
SMALL = 2048
"""Images up to this side are tiles, if there are `_MANY` of them."""
_MANY = 8
_PAPER_MPP = 1.0


@dataclass(frozen=True)
class Scan:
    """A file's header."""

    entry: Entry
    mpp: float | None
    side: int
    fingerprint: str
    is_tile: bool = False
    group: str = UNKNOWN


@dataclass(eq=False)
class Section:
    """Holds no open file. Boxes are in the model's pixels, and grids in squares of `PLOT`."""

    scan: Scan
    slide_mpp: float
    mpp: float
    bounds: Box
    downsample: float
    tissue: Grid
    held: Grid
    """Kept for validation."""
    trusted: Grid
    """Where the partner shows the same tissue."""
    glass: float = USUAL_GLASS
    """The green of its glass. A tile may show none, so a usual value stands for it."""
    given_transform: str = ""
    """The fingerprint of the user's own, for a source."""
    partner: Section | None = field(default=None, repr=False)
    to_partner: Direction | None = field(default=None, repr=False)
    """None if the two are aligned as they are."""

    @property
    def is_supervised(self) -> bool:
        """Whether labels or a serial section say where its marker is."""
        return self.partner is not None or self.scan.entry.labels is not None


def read_headers(entries: Sequence[Entry], slide_mpp: float | None, reporter: Reporter) -> list[Scan]:
    """A named file must be usable. What only lies in a folder is passed over, with a warning."""

    def read(entry: Entry) -> Scan | SlideError:
        try:
            with open_among(entry.path, entry.mpp, slide_mpp) as slide:
                if not slide.is_colour:
                    raise SlideError(f"{entry.path} is a greyscale image. Training needs RGB.")
                if entry.folder and slide.provenance and slide.provenance.kind == "virtual-stain":
                    raise SlideError(f"{entry.path} is a virtual stain.")
                if max(slide.bounds.shape) > SMALL and slide.mpp is None:
                    return Scan(entry, None, max(slide.bounds.shape), "")
                return Scan(entry, slide.mpp, max(slide.bounds.shape), slide.fingerprint)
        except SlideError as error:
            if entry.folder is None:
                raise
            return error

    scans, errors = list[Scan](), list[SlideError]()
    with ahead(read, entries) as results:
        for number, result in enumerate(results, 1):
            if isinstance(result, Scan):
                scans.append(result)
            else:
                errors.append(result)
            reporter.advance("Opening", number, len(entries))
    if errors and not scans:
        raise errors[0]
    if errors:
        reporter.warn(f"{len(errors)} files are not used. " + " ".join(map(str, errors[:5])))
    many = sum(scan.side <= SMALL for scan in scans) >= _MANY
    tiles = [many and scan.side <= SMALL for scan in scans]
    groups = groups_of([scan.entry for scan in scans], tiles)
    return [
        replace(s, is_tile=tile, group=group) for s, tile, group in zip(scans, tiles, groups, strict=True)
    ]


def natural_mpp(scans: Sequence[Scan]) -> float:
    """Tiles are taken as they are, and slides at the paper's 10x unless they are coarser."""
    if unknown := [scan for scan in scans if scan.mpp is None]:
        remedy = "--mpp" if unknown[0].side <= SMALL else "--slide-mpp"
        raise SlideError(f"{unknown[0].entry.path} has no pixel size. Pass {remedy} (1 for most 10x scans).")
    return median_low(max(scan.mpp or 0, 0.05 if scan.is_tile else _PAPER_MPP) for scan in scans)


def survey(scans: Sequence[Scan], mpp: float, reporter: Reporter) -> list[Section]:
    """A small image that records no pixel size is taken to be at `mpp`."""

    def look(scan: Scan) -> Section:
        given = mpp if scan.mpp is None and scan.side <= SMALL else scan.mpp
        with open_slide(scan.entry.path, given) as slide:
            view, region = view_to_stain(slide, mpp), scan.entry.held_out
            shape = view.bounds.cells(PLOT).shape
            tissue, held = np.ones(shape, bool), np.full(shape, region is True)
            if not scan.is_tile:
                tissue = block_reduce(find_tissue(slide, view).grid, PLOT // CELL, np.max) > 0
            if isinstance(region, Box):
                if not region.clip(slide.bounds).area:
                    raise SlideError(
                        f"The holdout {region} lies outside {slide.path}, which is {slide.width} x "
                        f"{slide.height} px. Give X,Y,WIDTH,HEIGHT in level-0 pixels."
                    )
                held[view.covering(region.clip(slide.bounds)).cells(PLOT).slices] = True
            trusted = np.zeros(shape, bool)
            glass = USUAL_GLASS if scan.is_tile else glass_level(slide.thumbnail)
            return Section(
                scan, slide.require_mpp(), mpp, view.bounds, view.downsample, tissue, held, trusted, glass
            )

    sections = []
    with ahead(look, scans) as results:
        for section in results:
            sections.append(section)
            reporter.advance("Finding tissue", len(sections), len(scans))
    if assumed := sum(scan.mpp is None for scan in scans):
        reporter.say(f"{assumed} images record no pixel size, and are taken to be at {mpp:g} µm/px.")
    return sections


def without_copies(sections: Sequence[Section]) -> list[Section]:
    """One of each content, so that no copy of held-out tissue is trained on. Every pair is kept."""
    first: dict[str, Section] = {}
    for section in sorted(sections, key=lambda s: (s.partner is None, not s.held.any(), not s.is_supervised)):
        first.setdefault(section.scan.fingerprint, section)
    return [s for s in sections if s.partner is not None or first[s.scan.fingerprint] is s]
