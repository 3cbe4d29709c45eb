"""Which slides are in a cohort, and what each one's output is called."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from virtstain.errors import SlideError, TableError, UsageError
from virtstain.slides.finding import (
    is_collection,
    is_dicom,
    is_our_picture,
    is_pixel_size,
    is_side_picture,
    pixel_size,
    slides_under,
)
from virtstain.slides.geojson import is_geojson
from virtstain.slides.slide import open_slide, record_of
from virtstain.slides.writers.formats import has_image_suffix, is_writable, stem_of
from virtstain.tables import PATIENT_COLUMNS, Row, is_table, name_key, read_table
from virtstain.threads import ahead

MAX_SLIDES = 200_000
_WITH_PARTS = (".mrxs", ".vms", ".vmu")
_COLUMNS = ("slide", "name", "mask", "annotations")


@dataclass(frozen=True)
class Member:
    path: Path
    name: str
    mpp: float | None = None
    patient: str = ""
    mask: Path | None = None
    annotations: Path | None = None
    is_named: bool = False
    """By a table, and not after its file."""

    @property
    def key(self) -> str:
        """Equal for names that some file system would not tell apart."""
        return name_key(self.name)


def find_members(given: Sequence[Path]) -> tuple[list[Member], list[str]]:
    """The slides in files, folders and tables. Also returns warnings."""
    warnings: list[str] = []
    listed = [member for path in given for member in _listed(path, warnings)]
    if len(listed) > MAX_SLIDES:
        raise UsageError(f"A cohort is limited to {MAX_SLIDES:,} slides, not {len(listed):,}. Split it.")
    with ahead(_is_ours, listed) as verdicts:
        inputs = [member for member, is_ours in zip(listed, verdicts, strict=True) if not is_ours]
    members = _one_of_each(inputs)
    if not members:
        raise SlideError(f"There is no slide to stain in {', '.join(map(str, given[:5]))}. Check the path.")
    _refuse_clashes(members)
    if skipped := len(listed) - len(inputs):
        warnings.append(f"{skipped} files are virtstain's own outputs, and are not stained.")
    return members, warnings


def with_companions(members: list[Member], field: str, given: Path | None) -> tuple[list[Member], list[str]]:
    """Set `mask` or `annotations` from one slide's file, or from a folder of files named like the slides."""
    if given is None:
        return members, []
    if not given.is_dir():
        if len(members) > 1 or not given.exists():
            raise UsageError(
                f"--{field} {given} is no folder. Several slides need one, with a file named like each."
            )
        return [replace(members[0], **{field: given})], []  # type: ignore[arg-type]
    found: dict[str, Path] = {}
    for file in sorted(given.iterdir()):
        fits = not file.name.startswith(".") and (
            is_geojson(file) or (field == "mask" and has_image_suffix(file))
        )
        if fits and (other := found.setdefault(name_key(stem_of(file)), file)) != file:
            raise UsageError(f"{other} and {file} are for the same slide. Remove one.")
    matched = [
        replace(m, **{field: getattr(m, field) or found.get(m.key) or found.get(name_key(m.path.name))})  # type: ignore[arg-type]
        for m in members
    ]
    alone = [member.name for member in matched if getattr(member, field) is None]
    if len(alone) == len(members):
        raise UsageError(f"No file in {given} is named like a slide, such as {alone[0]}.geojson.")
    return matched, [f"{len(alone)} slides have no {field} in {given}: {', '.join(alone[:10])}"] * bool(alone)


def _listed(path: Path, warnings: list[str]) -> list[Member]:
    if is_table(path):
        table = read_table(path, ("slide",))
        patient = table.first_used(PATIENT_COLUMNS) or ""
        if unused := [c for c in table.columns if c not in (*_COLUMNS, patient) and not is_pixel_size(c)]:
            warnings.append(
                f"These columns of {path} are not used: {', '.join(unused[:20])}. Pixel sizes go under mpp."
            )
        return [_from_row(row, path.parent, patient) for row in table.rows]
    files = slides_under(path) if is_collection(path) else [path]
    if aside := [str(file) for file in files if file != path and is_side_picture(file)]:
        warnings.append(
            f"{len(aside)} files are named like labels or masks, and are not stained: {', '.join(aside[:5])}"
        )
    return [
        Member(file.absolute(), stem_of(file)) for file in files if file == path or not is_side_picture(file)
    ]


def _from_row(row: Row, folder: Path, patient: str) -> Member:
    path, name = row.path("slide", folder).absolute(), row.text("name")
    if re.search(r"[/\\\x00-\x1f]|^\.", name) or len(name.encode()) > 200:
        raise TableError(f"{row.where}: the name {name!r} cannot be a file's. Change it.")
    mpp = pixel_size(row)
    mask, annotations = (
        row.path(c, folder).absolute() if row.text(c) else None for c in ("mask", "annotations")
    )
    return Member(path, name or stem_of(path), mpp, row.text(patient), mask, annotations, is_named=bool(name))


def _is_ours(member: Member) -> bool:
    """Generated samples stand in for scans, so they are inputs."""
    if is_our_picture(member.path):
        return True
    record = record_of(member.path) if is_writable(member.path) else None
    return record is not None and record.kind != "sample"


def _one_of_each(members: list[Member]) -> list[Member]:
    """A file listed twice, or the files of one DICOM series, are one slide."""
    whole: dict[Path, Path] = {}
    for member in members:
        if member.path.resolve() not in whole and (
            is_dicom(member.path) or member.path.suffix.lower() in _WITH_PARTS
        ):
            parts = _parts(member.path)
            whole |= dict.fromkeys(
                (part.resolve() for part in parts), min(parts) if is_dicom(member.path) else member.path
            )
    distinct = {}
    for member in members:
        if path := whole.get(member.path.resolve()):
            # DICOM files are often only numbered, in a folder for each slide.
            name = (
                f"{path.parent.resolve().name}-{path.name.removesuffix('.dcm')}"
                if is_dicom(path)
                else stem_of(path)
            )
            member = replace(member, path=path, name=member.name if member.is_named else name)
        distinct[replace(member, path=member.path.resolve())] = member
    return sorted(distinct.values(), key=lambda member: member.key)


def _parts(path: Path) -> list[Path]:
    try:
        with open_slide(path) as slide:
            return slide.parts
    except SlideError:
        return [path]  # its turn will come, and record the cause


def _refuse_clashes(members: list[Member]) -> None:
    first: dict[str, Member] = {}
    clashes = [f"{first[m.key].path} and {m.path}" for m in members if first.setdefault(m.key, m) is not m]
    if clashes:
        raise UsageError(
            f"{len(clashes)} pairs of slides would get the same output: {'; '.join(clashes[:5])}. "
            "Rename them, or list the slides in a CSV with the columns slide and name."
        )
