"""What a dataset is made of."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from virtstain.splits import TRAIN


@dataclass(frozen=True, slots=True)
class Sample:
    path: Path
    name: str
    """Its path within the dataset."""
    label: str
    """Empty in a dataset without classes."""
    group: str = ""
    split: str = TRAIN
    extras: tuple[str, ...] = ()
    """Its cells under `Dataset.extra_columns`."""
    shape: tuple[int, int] = (0, 0)
    digest: str = ""
    """Of its pixels."""
    is_bare: bool = False
    """Whether the file holds no metadata."""


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str
    is_failure: bool = False
    """An image that should have been used, and not a stray file."""


@dataclass(frozen=True)
class Dataset:
    source: Path
    """The folder or table that was named."""
    samples: list[Sample]
    skipped: list[Skipped]
    grouped_by: str | None = None
    extra_columns: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> set[Path]:
        """What no output may touch."""
        return {self.source, *(sample.path.parent for sample in self.samples)}


def by_class(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    classes = defaultdict(list)
    for sample in samples:
        classes[sample.label].append(sample)
    return dict(sorted(classes.items()))


def apart_from(samples: Iterable[Sample], held_out: Iterable[Sample]) -> list[Sample]:
    """Those that are no copy of a held-out image."""
    digests = {sample.digest for sample in held_out}
    return [sample for sample in samples if sample.digest not in digests]
