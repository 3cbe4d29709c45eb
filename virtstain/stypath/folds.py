"""The plan of the experiment: who is tested in each fold, and what each arm may train on."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from virtstain.errors import SlideError, UsageError, VirtstainError
from virtstain.files import digest
from virtstain.splits import TRAIN
from virtstain.stypath.options import COUNTS, ExperimentOptions
from virtstain.stypath.pairs import Pair, draw_pairs
from virtstain.stypath.samples import Dataset, Sample, apart_from, by_class

BASELINE, JITTER = "none", "stain-jitter"


@dataclass(frozen=True)
class Arm:
    name: str
    count: int = 0
    """StyPath images a class."""


@dataclass(frozen=True)
class Fold:
    number: int
    training: list[Sample]
    test: list[Sample]
    pairs: dict[Arm, list[Pair]]

    def steps(self, arm: Arm, options: ExperimentOptions) -> int:
        images = len(self.training) + (0 if options.equal_steps else len(self.pairs[arm]))
        return -(-options.epochs * images // options.train_batch_size)


def unit_of(sample: Sample) -> str:
    """What a fold takes whole."""
    return sample.group or sample.name


def check_design(dataset: Dataset, options: ExperimentOptions) -> list[Sample]:
    """The images to cross-validate on. A dataset's own validation and test splits are left alone."""
    samples = [sample for sample in dataset.samples if sample.split == TRAIN]
    classes = by_class(samples)
    if len(classes) < 2:
        raise SlideError(
            f"{dataset.source} has fewer than two classes to train on. Give class folders, or a labels CSV."
        )
    if dataset.grouped_by is None and not options.split_by_image:
        raise UsageError(
            f"{dataset.source} names no patient, group or slide, so one patient's images could be on both "
            "sides of a fold. Give a labels CSV with such a column (see --group-column), or pass "
            "--split-by-image if every image is from another patient."
        )
    unit = dataset.grouped_by or "image"
    if (units := len(set(map(unit_of, samples)))) < options.folds:
        raise SlideError(
            f"{options.folds} folds need as many of {unit}, but there are {units}. Lower --folds."
        )
    for label, own in classes.items():
        if len(set(map(unit_of, own))) < 2:
            raise SlideError(
                f"The class {label} has only one {unit}, so it cannot be both trained on and tested. "
                "Add more, or remove the class."
            )
    return samples


def plan_folds(samples: Sequence[Sample], options: ExperimentOptions) -> list[Fold]:
    sides = []
    for number, tested in enumerate(_split(samples, options), 1):
        test = [sample for index, sample in enumerate(samples) if index in tested]
        training = apart_from((s for index, s in enumerate(samples) if index not in tested), test)
        if not test or by_class(training).keys() != by_class(samples).keys():
            raise SlideError(
                f"Fold {number} would have no test images, or lack a class to train on. "
                "Lower --folds, or remove copies of images."
            )
        sides.append((training, test))
    largest = max(len(own) for training, _ in sides for own in by_class(training).values())
    # A default count is dropped once the one below it is capped for every class.
    counts = options.counts or [n for below, n in zip((0, *COUNTS), COUNTS, strict=False) if below < largest]
    folds = []
    for number, (training, test) in enumerate(sides, 1):
        pairs: dict[Arm, list[Pair]] = {Arm(BASELINE): [], Arm(JITTER): []}
        for count in sorted(set(counts)):
            drawn = draw_pairs(samples, training, count, options.counts is None, options.seed)
            pairs[Arm(f"stypath-{count}", count)] = drawn
        folds.append(Fold(number, training, test, pairs))
    return folds


def require_splitter() -> None:
    if find_spec("sklearn") is None:
        raise VirtstainError(
            'stypath-eval needs scikit-learn. Install the classify extra: pip install ".[classify]"'
        )


def _split(samples: Sequence[Sample], options: ExperimentOptions) -> list[set[int]]:
    from sklearn.model_selection import StratifiedGroupKFold

    # Groups are shuffled by renaming them: before 1.8, scikit-learn's own shuffle spoils the stratification.
    groups = [digest(options.seed, unit_of(sample)) for sample in samples]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of rare classes; we say so later
        splits = StratifiedGroupKFold(options.folds).split(groups, [s.label for s in samples], groups)
        try:
            return [set(test.tolist()) for _, test in splits]
        except ValueError as error:
            raise SlideError(f"Every class has fewer than {options.folds} images. Lower --folds.") from error
