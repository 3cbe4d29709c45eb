"""The viewer's page. Of the files it holds only their names, their geometry and virtstain's own record."""

from dataclasses import asdict, dataclass

from virtstain.pictures.unfamiliarity import RAMP, overlay_pixels
from virtstain.reports.pages import inline, render_page
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.provenance import Quality
from virtstain.viewer.layout import Group, Pane
from virtstain.viewer.pyramid import TILE, halvings
from virtstain.viewer.roles import Member

_VERDICTS = {
    "passed": "Checks passed",
    "flagged": "Flagged",
    "incomplete": "Checks passed, but familiarity was not checked",
    "no-tissue": "No tissue",
}
_FLAGS = {
    "unfamiliar": "unfamiliar tissue",
    "stain-on-glass": "stain on glass",
    "inverted": "inverted brightness",
    "lost-structure": "lost structure",
    "other-stain": "not H&E",
    "wrong-scale": "wrong pixel size",
}


@dataclass(frozen=True)
class Shown:
    """What the page says of one slide, and where it puts it."""

    name: str
    role: str
    group: int
    """Slides of one group are aligned with one another."""
    x: float
    y: float
    scale: float
    """Pixel `p` of the shown image is `(x, y) + p * scale` in the level 0 of the group's first slide."""
    width: int
    height: int
    levels: int
    mpp: float | None
    """Of the shown image."""
    synthetic: str | None
    """The caveat, if it is no picture of real tissue."""
    checks: str | None
    relation: str
    warnings: tuple[str, ...]


def describe(groups: list[Group]) -> list[Shown]:
    return [
        Shown(
            name=pane.member.name,
            role=pane.member.role,
            group=number,
            **asdict(pane.place),
            width=pane.bounds.width,
            height=pane.bounds.height,
            levels=len(halvings(pane.bounds)),
            mpp=group.mpp and group.mpp * pane.place.scale,
            synthetic=_caveat(pane.member),
            checks=_checks(pane.member),
            relation=pane.relation,
            warnings=tuple(group.doubts(pane)),
        )
        for number, group in enumerate(groups)
        for pane in group.panes
    ]


def draw_page(panes: list[Pane], shown: list[Shown]) -> bytes:
    slides = [
        {**asdict(facts), "verdict": quality and quality.verdict, "map": _overlay(pane)}
        for pane, facts in zip(panes, shown, strict=True)
        for quality in [_quality(pane.member)]
    ]
    return render_page("viewer.html", __package__, slides=slides, tile=TILE, ramp=RAMP)


def _caveat(member: Member) -> str | None:
    record, model = member.slide.provenance, member.model
    if model:
        return f"{model.target_stain} by {model.name}. {model.caveat.rstrip('.')}. Not for diagnosis."
    if record and record.synthetic:
        return record.name.removeprefix("SYNTHETIC").strip()
    return "Virtual stain by an unknown model. Not for diagnosis." if member.role == "virtual" else None


def _quality(member: Member) -> Quality | None:
    return member.slide.provenance.quality if member.slide.provenance else None


def _checks(member: Member) -> str | None:
    if (quality := _quality(member)) is None:
        return "No quality checks are recorded." if member.role == "virtual" else None
    flags = ", ".join(_FLAGS.get(flag, flag) for flag in quality.flags)
    text = f"{_VERDICTS[quality.verdict]}{': ' * bool(flags)}{flags}."
    if quality.unfamiliar_share is not None:
        text += f" {quality.unfamiliar_share:.1%} of the tissue is unfamiliar to the model."
    if quality.uncertain_share is not None:
        text += f" The marker is uncertain in {quality.uncertain_share:.1%}."
    return text


def _overlay(pane: Pane) -> dict[str, object] | None:
    """The map lies on the slide's own pixels, so a warped pane has none."""
    quality = _quality(pane.member)
    if quality is None or quality.map is None or pane.warping:
        return None
    picture = picture_bytes(overlay_pixels(quality.map), "PNG")
    return {"cell": quality.map.cell_px, "picture": inline(picture)}
