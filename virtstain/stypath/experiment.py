"""`stypath_eval`: the paper's experiment, on the user's images."""

import tempfile
import warnings
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np

from virtstain.files import StrPath
from virtstain.nets.devices import within_memory
from virtstain.slides.readers.base import Pixels
from virtstain.stypath.arrays import from_unit, to_unit
from virtstain.stypath.backbone import Notify
from virtstain.stypath.dataset import Progress, check_images, list_dataset, no_progress
from virtstain.stypath.fitting import fit
from virtstain.stypath.folds import JITTER, Fold, check_design, plan_folds, require_splitter
from virtstain.stypath.images import read_image
from virtstain.stypath.job import Job, open_job
from virtstain.stypath.making import make_images, write_manifest, write_skipped
from virtstain.stypath.options import ExperimentOptions
from virtstain.stypath.pretrained import Pretrained, load_pretrained
from virtstain.stypath.records import Setting
from virtstain.stypath.results import Experiment, arm_folder, has_outcome, load_cases, save_outcome
from virtstain.stypath.samples import by_class
from virtstain.stypath.stylist import resized
from virtstain.stypath.summary import summarise, write_results
from virtstain.threads import ahead

IMAGES = "images"
_SETTINGS = "folds", "size", "epochs", "equal_steps", "train_batch_size", "learning_rate", "dropout", "passes"


def stypath_eval(
    dataset: StrPath,
    out: StrPath,
    options: ExperimentOptions | None = None,
    *,
    progress: Progress = no_progress,
    notify: Notify = warnings.warn,
) -> Experiment:
    """Cross-validate a classifier with and without StyPath, into the folder `out`. Repeat it to resume.

    `save_stypath_report` adds the web page.
    """
    options = options or ExperimentOptions()
    found = list_dataset(dataset, options)
    check_design(found, options)
    require_splitter()  # before any weights are downloaded
    with open_job(out, found, options, notify) as job:
        found = check_images(found, progress)
        samples = check_design(found, options)
        folds, start = plan_folds(samples, options), load_pretrained(options, tuple(by_class(samples)))
        settings: dict[str, Setting] = {name: getattr(options, name) for name in _SETTINGS}
        settings["counts"] = sorted(set(options.counts)) if options.counts else None
        settings |= {"classifier": start.weights.name, "classifier_sha256": start.weights.sha256}
        job.begin("eval", found, settings, [[sample.name for sample in fold.test] for fold in folds])
        if not job.is_done:
            _make_images(job, folds, options, progress)
            _train(job, folds, start, options, progress)
        cases = load_cases(job.folder, folds)
        summary = summarise(job.record, found, folds, cases)
        if not job.is_done:
            write_skipped(job, found)
            write_results(job.folder, summary, cases)
            job.publish()
    return Experiment(job.out, folds, cases, summary)


def _make_images(job: Job, folds: Sequence[Fold], options: ExperimentOptions, progress: Progress) -> None:
    """A pair that several folds may train on is styled once."""
    used = [{pair for pairs in fold.pairs.values() for pair in pairs} for fold in folds]
    pairs = sorted(set().union(*used), key=lambda pair: (pair.number, pair.name))
    make_images(job, pairs, job.folder / IMAGES, progress, options.size)
    numbers = [
        " ".join(str(fold.number) for fold, own in zip(folds, used, strict=True) if pair in own)
        for pair in pairs
    ]
    write_manifest(job, pairs, f"{IMAGES}/", trained_in_folds=numbers)


def _train(
    job: Job, folds: Sequence[Fold], start: Pretrained, options: ExperimentOptions, progress: Progress
) -> None:
    left = [(f, arm) for f in folds for arm in f.pairs if not has_outcome(arm_folder(job.folder, f, arm))]
    total = sum(fold.steps(arm, options) for fold in folds for arm in fold.pairs)
    done, batch = count(total - sum(f.steps(arm, options) for f, arm in left) + 1), options.train_batch_size

    def stepped() -> None:
        progress("Training", next(done) * batch, total * batch)

    made = job.folder / IMAGES
    paths = {sample.path for fold, _ in left for sample in fold.training}
    paths |= {made / pair.name for fold, arm in left for pair in fold.pairs[arm]}
    pixels, target = _shrink_all(sorted(paths), options.size, job.scratch), job.stylist.target
    for fold, arm in left:
        listed = [(sample.path, sample.label) for sample in fold.training]
        listed += [(made / pair.name, pair.content.label) for pair in fold.pairs[arm]]
        examples = [(pixels[path], start.card.classes.index(label)) for path, label in listed]
        steps, seed = fold.steps(arm, options), options.seed * 1000 + 2 * fold.number
        with within_memory(target, "Lower --train-batch-size or --size."):
            classifier = fit(start, examples, steps, arm.name == JITTER, seed, options, target, stepped)
            tested = classifier.predict((sample.path for sample in fold.test), options.passes, options.seed)
            classifier.save(arm_folder(job.folder, fold, arm))
            save_outcome(arm_folder(job.folder, fold, arm), list(tested))


def _shrink_all(paths: Sequence[Path], size: int, folder: Path) -> dict[Path, Pixels]:
    """Each image at the classifier's size, decoded once into a file that the system pages in and out."""
    if not paths:
        return {}

    def shrink(path: Path) -> bytes:
        return from_unit(resized(to_unit(read_image(path)), (size, size))).tobytes()

    with tempfile.TemporaryFile(dir=folder) as file, ahead(shrink, paths) as images:
        file.writelines(images)
        file.flush()
        return dict(
            zip(paths, np.memmap(file, np.uint8, "r", shape=(len(paths), size, size, 3)), strict=True)
        )
