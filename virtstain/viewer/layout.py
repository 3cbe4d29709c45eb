"""Where each slide lies. Slides known to show one place form a group, in its first slide's level-0 pixels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from virtstain.errors import RegistrationError, SlideError
from virtstain.geometry import Box
from virtstain.registration.frames import ASSUMED_MPP, Frame, placed
from virtstain.registration.transform import Direction, Transform
from virtstain.registration.warp import Scaling
from virtstain.viewer.roles import Member


@dataclass(frozen=True)
class Warping:
    file: Path
    direction: Direction
    """From the partner's level 0 to this slide's."""
    to_start: Scaling
    """From the pane's pixels to the partner's level 0."""
    mpp: float
    """Of the pane's pixels, by the transform."""


@dataclass(frozen=True)
class Pane:
    """What is shown of a slide: its own level 0, or with `warping` its section in a partner's frame."""

    member: Member
    bounds: Box
    place: Scaling = field(default_factory=Scaling)
    """From the pane's pixels to the group's."""
    relation: str = ""
    doubts: tuple[str, ...] = ()
    warping: Warping | None = None


@dataclass(frozen=True)
class Group:
    panes: list[Pane]

    @property
    def mpp(self) -> float | None:
        """Microns to one of the group's pixels: as given, else as it was when stained, else as recorded."""
        ranks = {"given": 0, "virtstain record": 1}
        known = [(ranks.get(p.member.slide.mpp_origin, 2), mpp) for p, mpp in self._pixel_sizes()]
        known += [(3, p.warping.mpp / p.place.scale) for p in self.panes if p.warping]
        return min(known, key=lambda pair: pair[0])[1] if known else None

    def doubts(self, pane: Pane) -> list[str]:
        found, mpp = list(pane.doubts), self.mpp
        if mpp is None:
            option = "slide" if pane.warping else pane.member.role
            found.append(f"No scale bar: the file {pane.member.slide.mpp_origin}. Pass --{option}-mpp.")
        elif any(other is pane and abs(own / mpp - 1) > 0.02 for other, own in self._pixel_sizes()):
            found.append(
                f"Its own pixel size, {pane.member.slide.mpp:.4g} µm, disagrees with the slides aligned "
                f"with it. The scale bar takes {mpp * pane.place.scale:.4g} µm."
            )
        return found

    def _pixel_sizes(self) -> Iterator[tuple[Pane, float]]:
        for pane in self.panes:
            if pane.warping is None and pane.member.slide.mpp:
                yield pane, pane.member.slide.mpp / pane.place.scale


def lay_out(members: list[Member], transforms: Mapping[Path, Transform]) -> list[Group]:
    """The first slide leads the first group. Every transform must align one of the slides."""
    groups: list[Group] = []
    pending, scans = list(members), {member.slide.fingerprint for member in members}
    while pending:
        first = pending.pop(0)
        panes = [Pane(first, first.slide.bounds, doubts=_apart(first, members[0]))]
        while pane := next(_joining(pending, panes, transforms, scans), None):
            panes.append(pane)
            pending.remove(pane.member)
        groups.append(Group(sorted(panes, key=lambda pane: members.index(pane.member))))
    used = {pane.warping.file for group in groups for pane in group.panes if pane.warping}
    for file in (file for file in transforms if file not in used):
        raise RegistrationError(
            f"{file} aligns none of these slides: it was made for others, or they are aligned without it. "
            "Name both slides that were registered, or register these."
        )
    return groups


def _apart(member: Member, first: Member) -> tuple[str, ...]:
    if member is first:
        return ()
    if member.role == "virtual" and member.origin:
        return (f"Not aligned with {first.name}: by its record, it comes from another scan.",)
    return (f"Not aligned with {first.name}. Run virtstain register, and pass its file as --transform.",)


def _joining(
    pending: list[Member], panes: list[Pane], transforms: Mapping[Path, Transform], scans: set[str]
) -> Iterator[Pane]:
    """Ways to add a slide to a group, the surest first."""
    pairs = [(member, pane) for member in pending for pane in panes if pane.warping is None]
    for member, partner in pairs:
        if (step := _frame(member).into(_frame(partner.member))) is not None:
            yield Pane(
                member, member.slide.bounds, step.then(partner.place), f"Lies on {partner.member.name}."
            )
    for member, partner in pairs:
        for file, transform in transforms.items():
            yield from _warped(member, partner, file, transform)
    for member in pending:
        if member.role == "virtual" and not (member.origin and member.origin.fingerprint in scans):
            yield from _by_size(member, panes[0].member)


def _frame(member: Member) -> Frame:
    return Frame.of(member.slide, member.slide.mpp or ASSUMED_MPP)


def _warped(member: Member, partner: Pane, file: Path, transform: Transform) -> Iterator[Pane]:
    """The pane covers the frame that was registered, with about as many pixels as its own slide has there."""
    for own, other in ((transform.moving, transform.fixed), (transform.fixed, transform.moving)):
        registered = other.frame.into(_frame(partner.member))
        if registered is None or own.frame.into(_frame(member)) is None:
            continue
        if own is transform.moving:
            fitted = transform.for_slides(partner.member.slide, member.slide)
            direction, step = fitted.to_moving, 1 / fitted.zoom
        else:
            fitted = transform.for_slides(member.slide, partner.member.slide)
            direction, step = fitted.to_fixed, fitted.zoom
        sides = (other.frame.width, other.frame.height)
        to_start = Scaling(registered.x, registered.y, step)
        yield Pane(
            member,
            Box(0, 0, *(max(round(side * registered.scale / step), 1) for side in sides)),
            to_start.then(partner.place),
            f"Warped onto {partner.member.name}. It is another section, so cells do not match one to one.",
            tuple(fitted.warnings()),
            Warping(file, direction, to_start, other.frame.mpp * step / registered.scale),
        )


def _by_size(virtual: Member, first: Member) -> Iterator[Pane]:
    """For another program's stain, or one of ours beside a converted copy of its source, as in `eval`."""
    on_source, made_from = first.role == "source", virtual.origin
    if made_from and not (on_source and (made_from.height, made_from.width) == first.slide.bounds.shape):
        return
    try:
        place = placed(virtual.slide, first.slide, same_scan=on_source and made_from is None)
    except SlideError:
        return
    doubt = f"Placed by its size alone: no record says that it shows the same area as {first.name}."
    yield Pane(virtual, virtual.slide.bounds, place, doubts=(doubt,))
