"""Laying serial sections over each other, and finding where they can be compared."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from virtstain.errors import RegistrationError
from virtstain.files import digest, fingerprint, write_whole
from virtstain.registration.align import align
from virtstain.registration.overlay import overlay_picture
from virtstain.registration.storage import load_transform, save_transform
from virtstain.registration.transform import GLASS, Transform
from virtstain.registration.warp import Points, lattice
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.slide import open_slide
from virtstain.slides.writers.formats import stem_of
from virtstain.training.listing import Pair
from virtstain.training.options import Reporter
from virtstain.training.sections import PLOT, Grid, Section


def pair_up(
    pairs: Sequence[Pair], sections: Sequence[Section], aligned: bool, store: Path, reporter: Reporter
) -> None:
    """Give each section its partner. Transforms are kept in `store`, so a repeated run need not register."""
    found, failures = {section.scan.entry.path: section for section in sections}, []
    for number, pair in enumerate(pairs):
        reporter.advance("Registering", number, len(pairs))
        source, target = found.get(pair.source.path), found.get(pair.target.path)
        if source is None or target is None:
            continue
        source.partner, target.partner = target, source
        source.given_transform = (
            fingerprint([pair.transform]) if pair.transform and pair.transform.is_file() else ""
        )
        try:
            if aligned and pair.transform is None:
                _take_as_aligned(source, target)
            else:
                transform = _transform(source, target, pair.transform, store)
                _lay_over(source, target, transform)
                for warning in transform.warnings():
                    reporter.warn(f"{pair.source.path} and {pair.target.path}: {warning}")
        except RegistrationError as error:
            failures.append(str(error))
    if failures:
        raise RegistrationError(
            "\n".join((f"{len(failures)} of {len(pairs)} pairs cannot be used.", *failures[:10]))
            + "\nTo use such slides unpaired, give each a row of its own."
        )


def carry_over(grid: Grid, section: Section, grow: bool = False) -> Grid:
    """`grid`, which is its partner's, on the squares of `section`. `grow` adds a square all round."""
    assert section.partner is not None
    if grid.all() or not grid.any():
        return np.full(section.held.shape, grid.all())
    points = _centres(section)
    if section.to_partner is not None:
        points = section.to_partner(points) / (section.partner.downsample * PLOT)
        grid = ndimage.binary_dilation(grid, np.ones((3, 3))) if grow else grid
    else:
        points = points / (section.downsample * PLOT)
    x, y = np.moveaxis(points.clip(0, np.array(grid.shape[::-1]) - 1).astype(int), -1, 0)
    return grid[y, x]


def _centres(section: Section) -> Points:
    """Of its squares, in level-0 pixels."""
    return lattice((PLOT / 2, PLOT / 2), PLOT, section.held.shape) * section.downsample


def _take_as_aligned(source: Section, target: Section) -> None:
    if np.abs(np.subtract(source.bounds.shape, target.bounds.shape)).max() > 2:
        raise RegistrationError(
            f"{source.scan.entry.path} and {target.scan.entry.path} differ in size at {source.mpp:g} µm/px, "
            "so they are not aligned. Check their pixel sizes, or leave --aligned out."
        )
    source.trusted[:] = target.trusted[:] = True


def _transform(source: Section, target: Section, given: Path | None, store: Path) -> Transform:
    key = digest([(section.scan.fingerprint, section.slide_mpp) for section in (source, target)])
    path = given or store / f"{stem_of(source.scan.entry.path)[:50]}.{key[:12]}.json"
    with (
        open_slide(target.scan.entry.path, target.slide_mpp) as fixed,
        open_slide(source.scan.entry.path, source.slide_mpp) as moving,
    ):
        if given is None and not path.exists():
            transform = align(fixed, moving)
            overlay = picture_bytes(overlay_picture(transform, fixed, moving), "PNG")
            write_whole(path.with_name(f"{path.name}.overlay.png"), overlay)
            save_transform(path, transform)
        # Always from the file, so that a resumed run has the very same numbers.
        return load_transform(path).for_slides(fixed, moving)


def _lay_over(source: Section, target: Section, transform: Transform) -> None:
    source.to_partner, target.to_partner = transform.to_fixed, transform.to_moving
    points = _centres(source)
    tissue = transform.moving.label_at(points) != GLASS
    lost, stretched = transform.faults(points[tissue])
    source.trusted[tissue] = ~(lost | stretched)
    target.trusted[:] = carry_over(source.trusted, target)
    # Glass teaches that there is no stain, but only where the other section has glass too.
    for section in (source, target):
        assert section.to_partner is not None
        direction, points = section.to_partner, _centres(section)
        glass = direction.start.label_at(points) == GLASS
        section.trusted[glass] = direction.end.label_at(direction(points[glass])) == GLASS
    target.trusted &= np.isin(transform.fixed.label_at(_centres(target)), range(len(transform.warps) + 1))
