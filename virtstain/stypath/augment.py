"""`stypath_augment`: a dataset with StyPath images added, beside the original."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from virtstain.errors import OutputError, SlideError
from virtstain.files import StrPath, write_whole
from virtstain.pictures.contact_sheet import draw_contact_sheet
from virtstain.slides.encoding import picture_bytes
from virtstain.splits import TRAIN
from virtstain.stypath.backbone import Notify
from virtstain.stypath.dataset import Progress, check_images, list_dataset, no_progress
from virtstain.stypath.images import bare_name, encode, read_image
from virtstain.stypath.job import Job, open_job
from virtstain.stypath.making import make_images, path_cell, write_manifest, write_skipped
from virtstain.stypath.options import PER_CLASS, AugmentOptions
from virtstain.stypath.pairs import Pair, draw_pairs
from virtstain.stypath.samples import Dataset, Sample, Skipped, apart_from, by_class
from virtstain.tables import name_key, write_table
from virtstain.threads import ahead

LABELS, SHEET = "labels.csv", "contact-sheet.jpg"
_SHEET_PAIRS = 16


@dataclass(frozen=True)
class AugmentResult:
    status: str
    """`done` or `up-to-date`."""
    output: Path
    backbone: str
    originals: dict[str, int]
    """Training images, by class."""
    added: dict[str, int]
    held_out: int
    made_now: int
    """Fewer than those added, if the run was resumed."""
    seconds: float
    skipped: list[Skipped]
    warnings: list[str]


def stypath_augment(
    dataset: StrPath,
    out: StrPath | None = None,
    options: AugmentOptions | None = None,
    *,
    progress: Progress = no_progress,
    notify: Notify = warnings.warn,
) -> AugmentResult:
    """Write the dataset's images and new ones to `out`, by default `<folder>-stypath`. Repeat it to resume.

    `notify` is told at once if the default backbone is replaced.
    """
    started, options = time.perf_counter(), options or AugmentOptions()
    found = list_dataset(dataset, options)
    with open_job(out or _beside(found.source), found, options, notify) as job:
        found = check_images(found, progress)
        training = [sample for sample in found.samples if sample.split == TRAIN]
        pool = apart_from(training, (sample for sample in found.samples if sample.split != TRAIN))
        if not training:
            raise SlideError(f"{dataset} has only validation or test images, which are never augmented.")
        pairs = draw_pairs(pool, pool, options.per_class or PER_CLASS, not options.per_class, options.seed)
        _refuse_clashes(found.samples, pairs)
        job.begin("augment", found, {"per_class": options.per_class}, [(p.name, p.style.name) for p in pairs])
        made = 0 if job.is_done else _write(job, found, pairs, progress)
    return AugmentResult(
        status="up-to-date" if job.is_done else "done",
        output=job.out,
        backbone=job.backbone.name,
        originals={label: len(own) for label, own in by_class(training).items()},
        added=dict(Counter(pair.content.label for pair in pairs)),
        held_out=len(found.samples) - len(training),
        made_now=made,
        seconds=time.perf_counter() - started,
        skipped=found.skipped,
        warnings=found.warnings + _concerns(found, len(training) - len(pool)),
    )


def _beside(source: Path) -> Path:
    folder = source.resolve() if source.is_dir() else source.absolute().parent.resolve()
    return folder.parent / f"{folder.name}-stypath"


def _concerns(dataset: Dataset, copies: int) -> list[str]:
    concerns = [f"{copies} training images are copies of held-out ones, and gave no content or style."]
    concerns *= bool(copies)
    if all(sample.split == TRAIN for sample in dataset.samples):
        concerns.append(
            "Every image counted as training. Do not split the new dataset, by folds or otherwise: "
            "its images share content and style. Split first, or use stypath-eval."
        )
    return concerns


def _copy_name(sample: Sample) -> str:
    return sample.name if sample.is_bare else bare_name(sample.name)


def _refuse_clashes(samples: Sequence[Sample], pairs: Sequence[Pair]) -> None:
    seen: dict[str, Sample] = {}
    for name, sample in (*((_copy_name(s), s) for s in samples), *((p.name, p.content) for p in pairs)):
        if (other := seen.setdefault(name_key(name), sample)) is not sample:
            raise OutputError(f"{other.path} and {sample.path} would get the same name. Rename one.")


def _write(job: Job, dataset: Dataset, pairs: Sequence[Pair], progress: Progress) -> int:
    # Loose images go into a folder, or a loader would take the contact sheet for one of them.
    prefix = "images/" if any("/" not in sample.name for sample in dataset.samples) else ""
    folder = job.folder / prefix

    def copy(sample: Sample) -> None:
        name = _copy_name(sample)
        if not (folder / name).is_file():
            data = sample.path.read_bytes() if sample.is_bare else encode(read_image(sample.path), name)
            write_whole(folder / name, data)

    with ahead(copy, dataset.samples) as copied:
        for done, _ in enumerate(copied, 1):
            progress("Copying", done, len(dataset.samples))
    made = make_images(job, pairs, folder, progress)
    listed = [(_copy_name(s), s, 0) for s in dataset.samples] + [(p.name, p.content, 1) for p in pairs]
    grouping = [dataset.grouped_by] if dataset.grouped_by else []
    rows = (
        (path_cell(prefix + name), s.label, *[s.group] * len(grouping), s.split, synthetic, *s.extras)
        for name, s, synthetic in listed
    )
    write_table(
        job.folder / LABELS, ("path", "label", *grouping, "split", "synthetic", *dataset.extra_columns), rows
    )
    write_manifest(job, pairs, prefix)
    write_skipped(job, dataset)
    write_whole(job.folder / SHEET, _contact_sheet(pairs, folder))
    job.publish()
    return made


def _contact_sheet(pairs: Sequence[Pair], folder: Path) -> bytes:
    shown = sorted(pairs, key=lambda pair: pair.number)[:_SHEET_PAIRS]
    cells = (
        (read_image(path), f"{role}: {label}" if label else role)
        for pair in shown
        for path, role, label in (
            (pair.content.path, "Content", pair.content.label),
            (pair.style.path, "Style", pair.style.label),
            (folder / pair.name, "Synthetic", pair.content.label),
        )
    )
    return picture_bytes(draw_contact_sheet(cells, 3), "JPEG")
