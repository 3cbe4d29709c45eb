"""What an experiment found, read from its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from virtstain.errors import OutputError
from virtstain.stypath.classifier import Prediction
from virtstain.stypath.folds import Arm, Fold
from virtstain.stypath.records import Stored, read_record, write_record
from virtstain.stypath.samples import Sample

_OUTCOME = "predictions.json"


class Outcome(Stored):
    predictions: list[Prediction]
    """For the fold's test images, in the order of their names."""


@dataclass(frozen=True)
class Case:
    """One image, as each arm saw it in the fold that tested it."""

    sample: Sample
    fold: Fold
    predictions: dict[Arm, Prediction]

    def is_right(self, arm: Arm) -> bool:
        return self.predictions[arm].label == self.sample.label


@dataclass(frozen=True)
class Experiment:
    folder: Path
    folds: list[Fold]
    cases: list[Case]
    summary: dict[str, Any]
    """What `stypath-eval --json` prints."""

    @property
    def arms(self) -> list[Arm]:
        """The baseline, stain jitter, and StyPath from the fewest images to the most."""
        return list(self.folds[0].pairs)


def arm_folder(folder: Path, fold: Fold, arm: Arm) -> Path:
    return folder / f"fold-{fold.number}" / arm.name


def has_outcome(folder: Path) -> bool:
    return (folder / _OUTCOME).is_file()


def save_outcome(folder: Path, predictions: list[Prediction]) -> None:
    write_record(folder / _OUTCOME, Outcome(predictions=predictions))


def load_cases(folder: Path, folds: list[Fold]) -> list[Case]:
    cases = []
    for fold in folds:
        outcomes = [
            read_record(Outcome, arm_folder(folder, fold, a) / _OUTCOME, OutputError) for a in fold.pairs
        ]
        for sample, *own in zip(fold.test, *(outcome.predictions for outcome in outcomes), strict=True):
            cases.append(Case(sample, fold, dict(zip(fold.pairs, own, strict=True))))
    return cases
