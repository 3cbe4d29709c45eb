"""Which real section goes with which virtual slides: from paths, from folders, or from a table."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from virtstain.errors import NoHeaderError, SlideError, TableError, UsageError
from virtstain.evaluation.options import EvalOptions
from virtstain.slides.finding import is_collection, is_slide_name
from virtstain.slides.labels import is_labels_name
from virtstain.slides.writers.formats import stem_of
from virtstain.tables import PATIENT_COLUMNS, Row, name_key, numbered, read_table

Truth = Literal["real", "labels"]

CONTROL = "source (untranslated)"
_MPP_COLUMNS = ("slide_mpp", "real_mpp", "virtual_mpp", "source_mpp")


@dataclass(frozen=True)
class Case:
    name: str
    patient: str | None
    real: Path
    """What is true: the real section, or the labels."""
    virtuals: dict[str, Path]
    """By model. The first is the one that the others are compared with."""
    source: Path | None
    options: EvalOptions


def cases_from_paths(
    real: Path, virtuals: Sequence[Path], source: Path | None, options: EvalOptions, truth: Truth = "real"
) -> tuple[list[Case], list[str]]:
    """One case from slides, or many from folders whose slides share names. Also returns warnings."""
    given = [real, *virtuals, *([source] if source else [])]
    if missing := [path for path in given if not path.exists()]:
        raise SlideError(f"{missing[0]} does not exist. Check the path.")
    models, folders = _distinct_names(virtuals), [is_collection(path) for path in given]

    def case(name: str, paths: list[Path]) -> Case:
        return Case(
            name, None, paths[0], dict(zip(models, paths[1:], strict=False)), source and paths[-1], options
        )

    if not any(folders):
        return [case(stem_of(real), given)], []
    if not all(folders) or options.transform is not None:
        raise UsageError(
            "Give only slides, or only folders of slides. --transform is for one pair of slides."
        )
    contents = [_slides_in(real, is_labels_name if truth == "labels" else is_slide_name)]
    contents += [_slides_in(folder, is_slide_name) for folder in given[1:]]
    shared = [key for key in contents[0] if all(key in slides for slides in contents)]
    if not shared:
        raise SlideError(
            f"No slide has the same name in {' and '.join(map(str, given))}. "
            "Rename them, or list them with --pairs."
        )
    paired = set(shared)
    alone = [str(path) for slides in contents for key, path in slides.items() if key not in paired]
    cases = [case(stem_of(contents[0][key]), [slides[key] for slides in contents]) for key in shared]
    warning = f"{len(alone)} files have no partner by name, and were not scored: {', '.join(alone[:10])}"
    return cases, [warning] if alone else []


def cases_from_table(path: Path, options: EvalOptions, truth: Truth = "real") -> tuple[list[Case], list[str]]:
    """Paths in the table are relative to its folder. Also returns warnings."""
    if options.transform is not None:
        raise UsageError("--transform is for one pair of slides. Give the table a transform column.")
    table = read_table(path, (truth,))
    models = {
        column: column.removeprefix("virtual_")
        for column in table.columns
        if column.startswith("virtual") and column not in _MPP_COLUMNS
    }
    if not models:
        raise TableError(f"{path} has no column named virtual, or virtual_NAME for each model. Add one.")
    group, has_source = table.first_used(PATIENT_COLUMNS), table.first_used(["source"])

    def located(row: Row, column: str) -> Path:
        return row.path(column, path.parent)

    reals = [located(row, truth) for row in table.rows]
    names = numbered(
        [row.text("slide") or name for row, name in zip(table.rows, _distinct_names(reals), strict=True)],
        [CONTROL],
    )
    cases, seen, spellings = [], dict[object, str](), dict[str, str]()
    for row, name, real in zip(table.rows, names, reals, strict=True):
        virtuals = {model: located(row, column) for column, model in models.items()}
        if (earlier := seen.setdefault((real, *virtuals.values()), row.where)) != row.where:
            raise TableError(f"{row.where} repeats {earlier}, and would count twice. Remove one.")
        own = replace(options, transform=located(row, "transform") if row.text("transform") else None)
        own = replace(own, **{column: row.number(column) for column in _MPP_COLUMNS if row.text(column)})  # type: ignore[arg-type]
        patient = spellings.setdefault(name_key(row.filled(group)), row.text(group)) if group else None
        cases.append(Case(name, patient, real, virtuals, located(row, "source") if has_source else None, own))
    warnings = []
    if group is None and len(cases) > 1:
        unused = [
            c
            for c in table.columns
            if c not in (*models, *_MPP_COLUMNS, truth, "source", "slide", "transform")
        ]
        hint = f" Unused columns: {', '.join(unused)}." * bool(unused)
        warnings.append(f"{path} has no patient or group column, so each slide counts as a patient.{hint}")
    return cases, warnings


def lists_labels(table: Path) -> bool:
    """Whether a table gives labels, and no real sections."""
    try:
        return read_table(table, ("labels",)).first_used(["real"]) is None
    except NoHeaderError:
        return False


def _slides_in(folder: Path, is_wanted: Callable[[Path], bool]) -> dict[str, Path]:
    slides: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if is_wanted(path):
            other = slides.setdefault(name_key(stem_of(path)), path)
            if other != path:
                raise SlideError(
                    f"{other} and {path} have the same name. Move one, or list them with --pairs."
                )
    return slides


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """Short names, with their folders' where needed to tell them apart."""
    names = [path.resolve().name if is_collection(path) else stem_of(path) for path in paths]
    counts = Counter(names)
    return numbered(
        [
            f"{path.absolute().parent.name}/{n}" if counts[n] > 1 else n
            for path, n in zip(paths, names, strict=True)
        ],
        [CONTROL],
    )
