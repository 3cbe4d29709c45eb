"""A dataset that a table describes."""

import os
from collections.abc import Sequence
from pathlib import Path

from virtstain.errors import TableError
from virtstain.stypath.samples import Dataset, Sample, Skipped
from virtstain.stypath.splits import TEST, TRAIN, VALIDATION, split_named, splits_of
from virtstain.tables import PATIENT_COLUMNS, Row, Table, column_key, name_key, read_table

PATH_COLUMNS = ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image")
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target", "diagnosis")
_GROUP_COLUMNS = (
    *PATIENT_COLUMNS,
    *(noun + suffix for noun in ("group", "case", "subject", "slide") for suffix in ("", "_id", "id")),
)
_SPLIT_COLUMNS = ("split", "data_split", "set", "subset", "partition", "phase")
_FLAG_COLUMNS = {"is_test": TEST, "is_valid": VALIDATION, "is_val": VALIDATION}
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_listing(path: Path) -> Table | None:
    """None for a table that has no column of images."""
    for column in PATH_COLUMNS:
        try:
            return read_table(path, (column,))
        except TableError as error:
            if "has no header row" not in str(error):
                raise
    return None


def read_labels(path: Path, label_column: str | None, group_column: str | None) -> Dataset:
    """Paths in the table are relative to its folder."""
    table = read_listing(path)
    image = table.first_used(PATH_COLUMNS) if table else None
    if table is None or image is None:
        raise TableError(f"{path} has no column of images. Give it a header row with path and label.")
    label = _column(path, table, label_column, _LABEL_COLUMNS)
    if label is None:
        raise TableError(
            f"{path} has no label column among {', '.join(table.columns)}. Name it with --label-column."
        )
    group, split = _column(path, table, group_column, _GROUP_COLUMNS), table.first_used(_SPLIT_COLUMNS)
    extras = [column for column in table.columns if column not in (image, label, group, split, "synthetic")]

    folder = Path(os.path.abspath(path.parent))  # noqa: PTH100 (links are not followed: they may rename)
    files = [Path(os.path.normpath(row.path(image, folder))) for row in table.rows]
    names = _names(files, folder)
    by_folder = splits_of([name.split("/")[:-1] for name in names])
    labels, groups = dict[str, str](), dict[str, str]()
    samples, skipped = dict[Path, tuple[Sample, Row]](), []
    for row, file, name, implied in zip(table.rows, files, names, by_folder, strict=True):
        own_split = _split(row, split, implied)
        text = row.filled(label) if own_split == TRAIN else row.text(label)
        own_group = groups.setdefault(name_key(row.filled(group)), row.text(group)) if group else ""
        cells = tuple(map(row.text, extras))
        sample = Sample(file, name, labels.setdefault(name_key(text), text), own_group, own_split, cells)
        first, first_row = samples.setdefault(file, (sample, row))
        if (first.label, first.group, first.split) != (sample.label, sample.group, sample.split):
            raise TableError(f"{row.where} contradicts {first_row.where} about {name}. Remove one.")
        if first is not sample:
            skipped.append(Skipped(name, "is listed twice, and is used once"))
    return Dataset(path, [sample for sample, _ in samples.values()], skipped, group, tuple(extras))


def _column(path: Path, table: Table, chosen: str | None, usual: Sequence[str]) -> str | None:
    if chosen is not None and column_key(chosen) not in table.columns:
        raise TableError(f"{path} has no column {chosen}. It has {', '.join(table.columns)}.")
    return table.first_used(usual) if chosen is None else column_key(chosen)


def _names(files: Sequence[Path], folder: Path) -> list[str]:
    """From the table's folder, or else from the nearest one that holds every image."""
    if not all(file.is_relative_to(folder) for file in files):
        folder = Path(os.path.commonpath([file.parent for file in files]))
    return [file.relative_to(folder).as_posix() for file in files]


def _split(row: Row, column: str | None, implied: str) -> str:
    if column is not None:
        if split := split_named(row.filled(column)):
            return split
        raise TableError(f"{row.where}: {column} is {row.text(column)!r}. Use train, validation or test.")
    for flag, split in _FLAG_COLUMNS.items():
        if row.text(flag) and row.text(flag).lower() not in _FLAGS:
            raise TableError(f"{row.where}: {flag} is {row.text(flag)!r}. Use true or false.")
        if _FLAGS.get(row.text(flag).lower()):
            return split
    return implied
