"""Opening the slides, and telling the source from the virtual and the real ones."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from virtstain.errors import UsageError
from virtstain.files import StrPath, as_paths
from virtstain.slides.provenance import ModelUsed, Origin
from virtstain.slides.slide import Slide, open_among
from virtstain.viewer.options import ViewOptions

Role = Literal["source", "virtual", "real", "slide"]
"""In the order of the page. A plain `slide` has no part that is known."""

MAX_SLIDES = 8


@dataclass(frozen=True)
class Member:
    slide: Slide
    role: Role
    name: str
    """As much of its path as tells it from the others."""

    @property
    def model(self) -> ModelUsed | None:
        return self.slide.provenance.model if self.slide.provenance else None

    @property
    def origin(self) -> Origin | None:
        return self.slide.provenance.source if self.slide.provenance else None


def open_members(
    slides: StrPath | Sequence[StrPath], options: ViewOptions, opened: ExitStack
) -> list[Member]:
    """Every slide, in the order of the roles. `opened` closes them."""
    by_role: dict[Role, list[Path]] = {
        "source": as_paths(options.source),
        "virtual": as_paths(options.virtual),
        "real": as_paths(options.real),
        "slide": as_paths(slides),
    }
    named = [(role, path) for role, paths in by_role.items() for path in paths]
    if not named:
        raise UsageError("There is nothing to show. Name a slide.")
    if len(named) > MAX_SLIDES:
        raise UsageError(f"The viewer shows at most {MAX_SLIDES} slides, not {len(named)}. Name fewer.")
    names = _short_names([path for _, path in named])
    members = _with_roles(
        [
            Member(opened.enter_context(open_among(path, None, options.slide_mpp)), role, name)
            for (role, path), name in zip(named, names, strict=True)
        ]
    )
    own_mpps = {"source": options.source_mpp, "virtual": options.virtual_mpp, "real": options.real_mpp}
    for role, mpp in own_mpps.items():
        if mpp is not None and all(member.role != role for member in members):
            raise UsageError(f"--{role}-mpp is given, but no slide is the {role} one. Name it with --{role}.")
    for index, member in enumerate(members):
        if (mpp := own_mpps.get(member.role)) is not None:
            members[index] = replace(
                member, slide=opened.enter_context(open_among(member.slide.path, mpp, None))
            )
    return sorted(members, key=lambda member: get_args(Role).index(member.role))


def _short_names(paths: list[Path]) -> list[str]:
    resolved = [path.resolve() for path in paths]
    for path, target in zip(paths, resolved, strict=True):
        if resolved.count(target) > 1:
            raise UsageError(f"{path} is named twice. Name each slide once, with or without its role.")
    parts = [path.absolute().parts for path in paths]

    def short(own: tuple[str, ...]) -> str:
        unique = (n for n in range(1, len(own)) if sum(other[-n:] == own[-n:] for other in parts) == 1)
        return str(Path(*own[-next(unique, len(own)) :]))

    return [short(own) for own in parts]


def _with_roles(members: list[Member]) -> list[Member]:
    """A model's output is virtual, the slide that it was made from is the source, and the rest are real."""
    for member in members:
        if member.role == "real" and member.model:
            raise UsageError(
                f"{member.slide.path} was made by the model {member.model.name}, and is no real section. "
                "Give it as --virtual."
            )
    members = [replace(m, role="virtual") if m.role == "slide" and m.model else m for m in members]
    if all(member.role == "slide" for member in members):
        return members
    records = [member.slide.provenance for member in members if member.role == "virtual"]
    sources = {r.source.fingerprint for r in records if r and r.source and r.kind == "virtual-stain"}
    unknown = [member for member in members if member.role == "slide"]
    # Without a stain, or with another program's, no record names the source, so the order has to.
    if (
        (None in records or not records)
        and not sources
        and all(member.role != "source" for member in members)
    ):
        sources = {member.slide.fingerprint for member in unknown[:1]}
    return [
        replace(m, role="source" if m.slide.fingerprint in sources else "real") if m in unknown else m
        for m in members
    ]
