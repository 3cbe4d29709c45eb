"""What an evaluation keeps: numbers for every field, and a bounded number of pictures."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from virtstain.evaluation.options import EvalOptions
from virtstain.evaluation.scoring import Scores
from virtstain.geometry import Box
from virtstain.registration.transform import Transform
from virtstain.slides.provenance import Chromogen


@dataclass(frozen=True, slots=True)
class FieldScore:
    """One model on one field."""

    slide: str
    patient: str
    model: str
    box: Box
    """In level-0 pixels of the case's first virtual slide."""
    real_centre: tuple[float, float]
    tissue: float
    levels: int
    cwssim: float
    chance: float
    """The same real field against another field of the virtual slide."""
    seam: float
    scores: Scores


@dataclass(frozen=True)
class Example:
    slide: str
    box: Box
    cwssim: list[float]
    pictures: list[bytes]
    """JPEGs of the real field, and then of each model's."""


@dataclass
class SlideResult:
    name: str
    patient: str
    inputs: list[Path]
    mpp: float | None
    chromogens: tuple[Chromogen, ...]
    left_out: dict[str, int]
    transform: Transform | None
    warnings: list[str]
    trained_on: list[str]
    """The models whose training data held this case."""
    fields: list[FieldScore] = field(default_factory=list)
    overlay: bytes | None = None
    thumbnail: bytes | None = None
    bounds: Box | None = None
    """What the thumbnail covers."""


@dataclass
class Evaluation:
    options: EvalOptions
    models: list[str]
    """With the untranslated source last, if it was given."""
    least_tissue: float
    grouped_by: str
    """`patient`, or `slide` where no patients were given."""
    slides: list[SlideResult] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    """The first model's worst and best fields, from the worst."""
    summary: dict[str, Any] = field(default_factory=dict)
    """What `eval --json` prints."""

    @property
    def fields(self) -> list[FieldScore]:
        return [score for slide in self.slides for score in slide.fields]
