"""A dataset that a table describes."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from virtstain.errors import NoHeaderError, TableError
from virtstain.splits import OTHER, TEST, TRAIN, VALIDATION, split_named, splits_of
from virtstain.stypath.samples import Dataset, Sample, Skipped
from virtstain.tables import PATIENT_COLUMNS, Row, Table, column_key, name_key, read_table

_PATH_COLUMNS = (
    *("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image"),
    *("image_name", "image_file", "img", "img_path", "img_name", "fname", "tile_path", "patch"),
)
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target", "diagnosis")
_GROUP_COLUMNS = (
    *(column for column in PATIENT_COLUMNS if column != "group"),
    *(noun + suffix for noun in ("subject", "case", "group", "slide") for suffix in ("", "_id", "id")),
)
_FLAG_COLUMNS = {
    **dict.fromkeys(("is_test", "test"), TEST),
    **dict.fromkeys(("is_valid", "is_val", "is_validation", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("is_train", "is_training", "train"), TRAIN),
}
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def describes_images(path: Path, label_column: str | None) -> bool:
    """Whether a table gives images a label, a group or a split."""
    table = _read_listing(path)
    known = (column_key(label_column or ""), *_LABEL_COLUMNS, *_GROUP_COLUMNS, *_FLAG_COLUMNS)
    return table is not None and bool(table.first_used(known) or _split_column(table))


def assigns_splits(path: Path) -> bool:
    try:
        table = read_table(path, ())
    except TableError:
        return False
    return bool(_split_column(table) or table.first_used(list(_FLAG_COLUMNS)))


def _read_listing(path: Path) -> Table | None:
    """None for a table that has no column of images."""
    for column in _PATH_COLUMNS:
        with suppress(NoHeaderError):
            return read_table(path, (column,))
    return None


def read_labels(path: Path, label_column: str | None, group_column: str | None) -> Dataset:
    """Paths in the table are relative to its folder."""
    table = _read_listing(path)
    image = table.first_used(_PATH_COLUMNS) if table else None
    if table is None or image is None:
        raise TableError(f"{path} has no column of images. Give it a header row with path and label.")
    label = _column(path, table, label_column, _LABEL_COLUMNS)
    if label is None and "label" not in table.columns:  # an empty one means that there are no classes
        raise TableError(
            f"{path} has no label column among {', '.join(table.columns)}. Name it with --label-column."
        )
    split = _split_column(table)
    group = _column(path, table, group_column, [column for column in _GROUP_COLUMNS if column != split])
    taken = (image, label, group, split, "split", "synthetic")
    extras = [c for c in table.columns if c not in taken and (c != "label" or table.first_used([c]))]

    titles = tuple(f"original_{column}" if column in ("path", "label") else column for column in extras)
    folder = Path(os.path.abspath(path.parent))  # noqa: PTH100 (links are not followed: they may rename)
    files = [Path(os.path.normpath(row.path(image, folder))) for row in table.rows]
    if not files[0].exists() and table.rows[0].path(image, folder / "images").exists():
        files = [Path(os.path.normpath(row.path(image, folder / "images"))) for row in table.rows]
    names = _names(files, folder)
    by_folder = splits_of([name.split("/")[:-1] for name in names])
    labels, groups = dict[str, str](), dict[str, str]()
    samples, skipped = dict[Path, tuple[Sample, Row]](), []
    for row, file, name, implied in zip(table.rows, files, names, by_folder, strict=True):
        own_split = _split(row, split, split_named(path.stem) or implied)
        if _FLAGS.get(row.text("synthetic").lower()):
            skipped.append(Skipped(name, "is marked as synthetic"))
            continue
        text = row.filled(label) if label and own_split == TRAIN else row.text(label or "label")
        own_group = groups.setdefault(_key(row.filled(group)), row.text(group)) if group else ""
        cells = tuple(map(row.text, extras))
        sample = Sample(file, name, labels.setdefault(_key(text), text), own_group, own_split, cells)
        first, first_row = samples.setdefault(file, (sample, row))
        if (first.label, first.group, first.split) != (sample.label, sample.group, sample.split):
            raise TableError(f"{row.where} contradicts {first_row.where} about {name}. Remove one.")
        if first is not sample:
            skipped.append(Skipped(name, "is listed twice, and is used once"))
    return Dataset(path, [sample for sample, _ in samples.values()], skipped, group, titles)


def _column(path: Path, table: Table, chosen: str | None, usual: Sequence[str]) -> str | None:
    if chosen is not None and column_key(chosen) not in table.columns:
        raise TableError(f"{path} has no column {chosen}. It has {', '.join(table.columns)}.")
    return table.first_used(usual) if chosen is None else column_key(chosen)


def _names(files: Sequence[Path], folder: Path) -> list[str]:
    """From the table's folder, or else from the nearest one that holds every image."""
    if not all(file.is_relative_to(folder) for file in files):
        folder = Path(os.path.commonpath([file.parent for file in files]))
    return [file.relative_to(folder).as_posix() for file in files]


def _key(text: str) -> str:
    """One patient, however a spreadsheet wrote the number: 007, 7 or 7.0."""
    number = re.fullmatch(r"(\d{1,50})(?:[.,]0)?", text)
    return str(int(number[1])) if number else name_key(text)


def _split_column(table: Table) -> str | None:
    """`split`, or else a column of any name in which most rows name a split."""
    if table.first_used(["split"]):
        return "split"
    for column in table.columns:
        values = Counter(row.text(column) for row in table.rows)
        if 2 * sum(rows for value, rows in values.items() if split_named(value)) > len(table.rows):
            return column
    return None


def _split(row: Row, column: str | None, implied: str) -> str:
    if column is not None:
        if split := OTHER if row.filled(column) == OTHER else split_named(row.text(column)):
            return split
        raise TableError(f"{row.where}: {column} is {row.text(column)!r}. Use train, validation or test.")
    for flag, split in _FLAG_COLUMNS.items():
        if row.text(flag) and row.text(flag).lower() not in _FLAGS:
            raise TableError(f"{row.where}: {flag} is {row.text(flag)!r}. Use true or false.")
        if _FLAGS.get(row.text(flag).lower()):
            return split
    return (
        OTHER if any(row.text(flag) for flag, split in _FLAG_COLUMNS.items() if split == TRAIN) else implied
    )
