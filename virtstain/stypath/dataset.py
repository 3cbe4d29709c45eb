"""Opening a dataset in any of its layouts, and checking every image."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from virtstain.errors import SlideError, TableError, UsageError
from virtstain.files import StrPath
from virtstain.slides.finding import visible_files
from virtstain.slides.writers.formats import has_image_suffix
from virtstain.splits import TRAIN, split_hinted
from virtstain.stypath.folders import read_folders
from virtstain.stypath.images import Synthetic, Unreadable, inspect_image, is_synthetic
from virtstain.stypath.labels import assigns_splits, describes_images, read_labels
from virtstain.stypath.options import DatasetOptions
from virtstain.stypath.samples import Dataset, Sample, Skipped
from virtstain.threads import ahead

Progress = Callable[[str, int, int], None]
"""Takes what is being done, the images done and their total."""

_CHUNK = 16


def no_progress(doing: str, done: int, total: int) -> None:
    pass


def list_dataset(source: StrPath, options: DatasetOptions) -> Dataset:
    """The dataset's images by name, without reading them."""
    path = Path(source)
    if not path.exists():
        raise SlideError(f"{path} does not exist. Give a folder of images, or a labels CSV.")
    if path.is_file() and has_image_suffix(path):
        raise UsageError(f"{path} is one image. Give a folder of images, or a labels CSV.")
    table = _table_in(path, options) if path.is_dir() else path
    if table is None:
        if options.label_column or options.group_column:
            raise UsageError(f"{path} holds no labels CSV, so it has no columns. Name the CSV itself.")
        dataset = read_folders(path)
    else:
        dataset = read_labels(table, options.label_column, options.group_column)
        if path.is_dir():
            dataset = replace(dataset, source=path, skipped=dataset.skipped + _unlisted(dataset, table))
    made = [Skipped(s.name, "is a StyPath image") for s in dataset.samples if is_synthetic(s.name)]
    samples = sorted((s for s in dataset.samples if not is_synthetic(s.name)), key=lambda s: s.name)
    if not samples:
        raise SlideError(f"{path} holds no original images. Give a folder of PNG, JPEG or TIFF files.")
    return replace(dataset, samples=samples, skipped=dataset.skipped + made)


def check_images(dataset: Dataset, progress: Progress) -> Dataset:
    """Decode every image, one for each core at a time. Those that fail move to `skipped`."""
    listed, results = dataset.samples, list[Sample | Skipped]()
    chunks = (listed[start : start + _CHUNK] for start in range(0, len(listed), _CHUNK))
    with ahead(lambda chunk: list(map(_checked, chunk)), chunks) as checked:
        for chunk in checked:
            results += chunk
            progress("Reading", len(results), len(listed))
    samples = [result for result in results if isinstance(result, Sample)]
    failed = [result for result in results if isinstance(result, Skipped)]
    if not samples:
        raise SlideError(
            f"No image of {dataset.source} can be read. The first, {listed[0].path}, {failed[0].reason}."
        )
    folders = {folder for s in samples if s.split == TRAIN for folder in s.name.split("/")[:-1]}
    warnings = [
        f"The folder {folder} counts as training, though its name may say otherwise. "
        "If it is held out, call it test."
        for folder in sorted(folders)
        if split_hinted(folder) not in (None, TRAIN)
    ]
    groups = [{s.group for s in samples if s.group and (s.split == TRAIN) == side} for side in (True, False)]
    if both := sorted(groups[0] & groups[1]):
        warnings.append(
            f"{len(both)} of the {dataset.grouped_by} values, such as {both[0]}, are both in the training "
            "split and outside it, so scores on the held-out images will be too good."
        )
    return replace(dataset, samples=samples, skipped=failed + dataset.skipped, warnings=warnings)


def _checked(sample: Sample) -> Sample | Skipped:
    if sample.name.encode(errors="replace").decode() != sample.name:
        return Skipped(sample.name, "has a name that is not UTF-8; rename it", is_failure=True)
    try:
        pixels, is_bare = inspect_image(sample.path)
    except Unreadable as error:
        return Skipped(sample.name, error.reason, is_failure=not isinstance(error, Synthetic))
    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:32]
    return replace(sample, shape=(pixels.shape[0], pixels.shape[1]), digest=digest, is_bare=is_bare)


def _table_in(folder: Path, options: DatasetOptions) -> Path | None:
    """labels.csv, or else the one table that describes images. To ignore it might augment a test split."""
    tables = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in (".csv", ".tsv") and not path.name.startswith((".", "~$"))
    ]
    found = [path for path in tables if path.stem.lower() == "labels"]
    try:
        found = found or [path for path in tables if describes_images(path, options.label_column)]
    except TableError as error:
        raise TableError(f"{error} If it is no part of the dataset, move it away.") from error
    if len(found) > 1:
        raise TableError(
            f"{folder} holds several tables of images: {', '.join(path.name for path in found)}. "
            "Name one in place of the folder."
        )
    for other in (path for path in tables if path not in found and assigns_splits(path)):
        raise TableError(
            f"{other} assigns splits, but would not be used. Give one table with path, label and split; or "
            "if it is no part of the dataset, move it away."
        )
    return found[0] if found else None


def _unlisted(dataset: Dataset, table: Path) -> list[Skipped]:
    listed = {os.fspath(sample.path) for sample in dataset.samples}
    return [
        Skipped(path.relative_to(table.parent).as_posix(), f"is not listed in {table.name}")
        for path in visible_files(table.parent)
        if path != table and os.path.abspath(path) not in listed  # noqa: PTH100 (as the table's paths are)
    ]
