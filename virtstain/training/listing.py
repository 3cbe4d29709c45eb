"""Which files to learn from: named ones, folders, the trainA/trainB layout, and tables."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from virtstain.errors import NoHeaderError, SlideError, TableError, UsageError
from virtstain.files import Paths, as_paths
from virtstain.geometry import Box, whole_numbers
from virtstain.slides.finding import is_collection, pixel_size, slides_under
from virtstain.slides.writers.formats import stem_of
from virtstain.splits import TRAIN, split_named
from virtstain.tables import PATIENT_COLUMNS, Row, is_table, name_key, read_table


@dataclass(frozen=True)
class Entry:
    path: Path
    mpp: float | None = None
    patient: str | None = None
    held_out: bool | Box = False
    """All of it, or a region in level-0 pixels."""
    folder: Path | None = None
    """The named folder that it was found in."""
    labels: Path | None = None
    collection: str = ""
    """The laboratory or dataset that it comes from."""


@dataclass(frozen=True)
class Pair:
    source: Entry
    target: Entry
    transform: Path | None = None


@dataclass
class Listing:
    sources: list[Entry] = field(default_factory=list)
    targets: list[Entry] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    """Their entries are among the sources and targets."""

    @property
    def labels(self) -> list[Path]:
        return [entry.labels for entry in self.sources if entry.labels]

    @property
    def inputs(self) -> set[Path]:
        return {*(entry.folder or entry.path for entry in (*self.sources, *self.targets)), *self.labels}


def list_slides(given: Paths | None) -> list[Entry]:
    """Slides, folders of slides or tiles, and tables with a column `slide`. Of trainA and trainB, side A."""
    entries = []
    for path in as_paths(given):
        if is_table(path):
            table = read_table(path, ("slide",))
            patient = table.first_used(PATIENT_COLUMNS)
            entries += [_entry(path, row, "slide", patient) for row in table.rows]
        elif layout := _cyclegan_layout(path):
            entries += layout[0]
        elif is_collection(path):
            if not (found := slides_under(path)):
                raise SlideError(f"{path} holds no slides or images. Check the path.")
            entries += [Entry(file, folder=path) for file in found]
        else:
            entries.append(Entry(path))
    return entries


def list_both(source: Paths | None, target: Paths | None, pairs: Path | None, aligned: bool) -> Listing:
    """With `aligned`, sources and targets of one name are pairs too."""
    targets = list_slides(target)
    if len(as_paths(source)) == 1 and (layout := _cyclegan_layout(as_paths(source)[0])):
        if targets:
            raise UsageError(f"{as_paths(source)[0]} holds trainA and trainB. Leave --target out.")
        sources, targets = layout
    else:
        sources = list_slides(source)
    listing = _read_pairs(pairs) if pairs else Listing()
    if aligned and not pairs:
        listing.pairs = _paired_by_name(sources, targets)
    listing.sources += sources
    listing.targets += targets
    if not (listing.sources and (listing.targets or listing.labels)):
        raise UsageError(
            "Give --source and --target, or --pairs, or a --source that holds trainA and trainB."
        )
    if both := {e.path.resolve() for e in listing.sources} & {e.path.resolve() for e in listing.targets}:
        raise UsageError(f"{min(both)} is both a source and a target. Check the two lists.")
    return listing


def has_labels(table: Path | None) -> bool:
    """Whether a table can be read, and gives any labels."""
    with suppress(TableError):
        return (
            table is not None and read_table(table, ("source", "labels")).first_used(["labels"]) is not None
        )
    return False


def with_holdout(entries: list[Entry], region: Box | None) -> list[Entry]:
    if region is not None and len(entries) != 1:
        raise UsageError("--holdout is for one slide. For several, give a table with a holdout column.")
    return entries if region is None else [replace(entries[0], held_out=region)]


def _cyclegan_layout(folder: Path) -> tuple[list[Entry], list[Entry]] | None:
    """Validation is valA and valB if they exist, else testA and testB."""
    inside = {p.name.lower(): p for p in folder.iterdir() if p.is_dir()} if folder.is_dir() else {}
    if not {"traina", "trainb"} <= inside.keys():
        return None
    kept = "val" if "vala" in inside else "test"
    sources, targets = (
        list_slides(inside[f"train{side}"])
        + [Entry(f, held_out=True, folder=p) for p in [inside.get(kept + side)] if p for f in slides_under(p)]
        for side in "ab"
    )
    return sources, targets


def _paired_by_name(sources: Sequence[Entry], targets: Sequence[Entry]) -> list[Pair]:
    if len(sources) == len(targets) == 1:
        return [Pair(sources[0], targets[0])]

    def key(entry: Entry) -> tuple[bool, str]:
        inner = entry.path.parent.relative_to(entry.folder or entry.path.parent)
        return entry.held_out is True, name_key(str(inner / stem_of(entry.path)))

    partners = {key(target): target for target in targets}
    pairs = [Pair(source, partners.pop(key(source))) for source in sources if key(source) in partners]
    if not pairs:
        raise UsageError("--aligned pairs files by name, but no source has a target's name. Use --pairs.")
    return pairs


def _read_pairs(path: Path) -> Listing:
    """A row with only a source, or only a target, is unpaired data."""
    try:
        table = read_table(path, ("source", "labels"))
    except NoHeaderError:
        try:
            table = read_table(path, ("source", "target"))
        except NoHeaderError as error:
            raise NoHeaderError(f"{error} For masks or outlines, the columns are source, labels.") from None
    listing, patient, seen = Listing(), table.first_used(PATIENT_COLUMNS), dict[Path, str]()
    for row in table.rows:
        sides = {side: _entry(path, row, side, patient) for side in ("source", "target") if row.text(side)}
        if not sides:
            raise TableError(f"{row.where} has neither a source nor a target. Fill it in, or remove the row.")
        if "source" in sides:
            labels = row.path("labels", path.parent) if row.text("labels") else None
            sides["source"] = replace(
                sides["source"], labels=labels, collection=name_key(row.text("collection"))
            )
        elif row.text("labels"):
            raise TableError(f"{row.where} has labels but no source. Labels are drawn on the H&E slide.")
        for entry in sides.values():
            if entry.path.resolve() in seen:
                raise TableError(f"{row.where} repeats {entry.path} from {seen[entry.path.resolve()]}.")
            seen[entry.path.resolve()] = row.where
        if len(sides) == 2:
            # A region is in the source's pixels. The registration carries it over.
            sides["target"] = replace(sides["target"], held_out=sides["source"].held_out is True)
            transform = row.path("transform", path.parent) if row.text("transform") else None
            listing.pairs.append(Pair(sides["source"], sides["target"], transform))
        for side, entry in sides.items():
            (listing.sources if side == "source" else listing.targets).append(entry)
    if not listing.pairs and not listing.labels:
        raise TableError(
            f"{path} has no row with both a source and a target, and none with labels. Use --source and "
            "--target."
        )
    return listing


def _entry(table: Path, row: Row, column: str, patient: str | None) -> Entry:
    if (split := split_named(row.text("split") or TRAIN)) is None:
        raise TableError(f"{row.where}: split is {row.text('split')!r}. Use train or validation.")
    held_out: bool | Box = split != TRAIN
    if row.text("holdout") and not held_out:
        if (numbers := whole_numbers(row.text("holdout"), 4)) is None:
            raise TableError(f"{row.where}: holdout is {row.text('holdout')!r}. Give X Y WIDTH HEIGHT.")
        held_out = Box(*numbers)
    mpp = pixel_size(row, f"{column}_mpp")
    return Entry(row.path(column, table.parent), mpp, row.filled(patient) if patient else None, held_out)
