"""Writing the StyPath images of a job, and the tables that account for them."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from torch import Tensor

from virtstain.files import write_whole
from virtstain.stypath.arrays import from_unit, to_unit
from virtstain.stypath.dataset import Progress
from virtstain.stypath.images import encode, read_image
from virtstain.stypath.job import Job
from virtstain.stypath.pairs import Pair
from virtstain.stypath.samples import Dataset
from virtstain.stypath.stylist import resized
from virtstain.tables import write_table

MANIFEST, SKIPPED = "manifest.csv", "skipped.csv"
_SETTINGS = ("alpha", "iterations", "style_size", "precision", "seed")


def make_images(
    job: Job, pairs: Sequence[Pair], folder: Path, progress: Progress, side: int | None = None
) -> int:
    """Write those that `folder` lacks, at their content's size or `side` square. Returns how many."""
    missing = [pair for pair in pairs if not (folder / pair.name).is_file()]
    done = count(len(pairs) - len(missing))

    def load(number: int) -> tuple[Tensor, Tensor]:
        pair = missing[number]
        return to_unit(read_image(pair.content.path)), to_unit(read_image(pair.style.path))

    def save(number: int, image: Tensor) -> None:
        name = missing[number].name
        write_whole(folder / name, encode(from_unit(resized(image, (side, side)) if side else image), name))
        progress("Styling", next(done), len(pairs))

    if missing:
        progress("Styling", next(done), len(pairs))
        job.stylist.run([pair.content.shape for pair in missing], load, save)
    return len(missing)


def write_manifest(job: Job, pairs: Sequence[Pair], prefix: str, **more: Sequence[object]) -> None:
    """`prefix` leads from the output's folder to the new images. Each of `more` is a further column."""
    record = job.record
    header = "image", "content", "style", "label", "group", "style_label", "style_group", *more, "backbone"
    common = record.backbone.name, *(record.settings[key] for key in _SETTINGS), record.format_version
    rows = (
        (
            *map(path_cell, (prefix + pair.name, pair.content.name, pair.style.name)),
            *(pair.content.label, pair.content.group, pair.style.label, pair.style.group),
            *cells,
            *common,
        )
        for pair, *cells in zip(pairs, *more.values(), strict=True)
    )
    write_table(job.folder / MANIFEST, (*header, *_SETTINGS, "format_version"), rows)


def write_skipped(job: Job, dataset: Dataset) -> None:
    rows = ((path_cell(skipped.name), skipped.reason) for skipped in dataset.skipped)
    write_table(job.folder / SKIPPED, ("path", "reason"), rows)


def path_cell(name: str) -> str:
    """A path that stays one in a table, which guards or strips a cell that starts with a sign or a space."""
    return name if name[0].isalnum() else f"./{name}"
