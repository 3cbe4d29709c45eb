"""What can be chosen for training, distilling and probing, and what comes back. It imports nothing heavy."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal

from virtstain.errors import UsageError, check_range
from virtstain.files import StrPath
from virtstain.geometry import Box

Scores = dict[str, float | None]
"""None where a score has no value, such as the correlation with a section that has no marker."""

_LIMITS = {
    "mpp": (0.05, 32),
    "steps": (1, 10**7),
    "painter_steps": (0, 10**7),
    "batch_size": (1, 4096),
    "crop_size": (32, 2048),
    "tile_size": (32, 2048),
    "tiles": (1, 100_000),
    "width": (1, 512),
    "blocks": (0, 64),
    "learning_rate": (1e-9, 1),
    "embedding_weight": (0, 1000),
    "guide_weight": (0, 1000),
    "guide_pool": (1, 2048),
    "check_every": (1, 10**7),
    "least_dice": (0, 1),
    "seed": (0, 2**32 - 1),
}


class Preset(StrEnum):
    DEFAULT = "default"
    PAPER = "paper"
    CYCLEGAN = "cyclegan"
    TINY = "tiny"
    MARKER = "marker"


NEW_PAINTER = "new"


def flag(field: str) -> str:
    return "--" + {"chromogens": "chromogen"}.get(field, field).replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class _Options:
    slide_mpp: float | None = None
    device: str | None = None
    precision: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name, limits in _LIMITS.items():
            check_range(flag(name), getattr(self, name, None), *limits)
        for name in ("crop_size", "tile_size"):
            if (getattr(self, name, None) or 0) % 4:
                raise UsageError(f"{flag(name)} {getattr(self, name)} must be a multiple of 4.")


@dataclass(frozen=True, kw_only=True)
class RunOptions(_Options):
    """What `train` and `distill` share."""

    holdout: Box | None = None
    """The region to validate on, in level-0 pixels of the only source slide."""
    steps: int | None = None
    batch_size: int | None = None
    crop_size: int | None = None
    width: int | None = None
    blocks: int | None = None
    learning_rate: float | None = None
    check_every: int | None = None
    name: str | None = None
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class TrainOptions(RunOptions):
    """Each field is the `train` option of the same name. None leaves the choice to the preset."""

    preset: Preset | str | None = None
    """By default `marker` if there are labels or `init` is of that family, and otherwise `default`."""
    mpp: float | None = None
    source_mpp: float | None = None
    target_mpp: float | None = None
    aligned: bool = False
    init: StrPath | None = None
    embedding_weight: float | None = None
    guide_weight: float | None = None
    guide_pool: int | None = None
    source_stain: str | None = None
    target_stain: str | None = None
    chromogens: tuple[str, ...] = ()
    licence: str | None = None
    compile: bool | None = None
    keep_going: bool = False
    positive: tuple[str, ...] = ()
    nuclear: bool = False
    painter: StrPath | None = None
    painter_steps: int | None = None
    encoder_weights: StrPath | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset not in (None, *Preset):
            raise UsageError(f"--preset {self.preset} is unknown. Use {', '.join(Preset)}.")


@dataclass(frozen=True, kw_only=True)
class DistillOptions(RunOptions):
    """Each field is the `distill` option of the same name."""

    least_dice: float = 0.75


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(_Options):
    """Each field is the `models calibrate` option of the same name."""


@dataclass(frozen=True, kw_only=True)
class SensitivityOptions(_Options):
    """Each field is the `sensitivity` option of the same name."""

    tiles: int = 100
    seed: int = 0
    tile_size: int | None = None
    factors: tuple[float, ...] = (0.5, 0.75, 0.9, 1.1, 1.25, 1.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.factors) <= 100 or not all(0 <= factor <= 10 for factor in self.factors):
            raise UsageError("Give --factor 1 to 100 times, with values from 0 to 10.")


@dataclass(frozen=True)
class Event:
    """Progress, or with `message` something to tell the user."""

    doing: str = ""
    done: int = 0
    total: int = 0
    message: str = ""
    is_warning: bool = False


OnEvent = Callable[[Event], None]


class Reporter:
    """Passes events on, and remembers the warnings. Each is given once."""

    def __init__(self, listener: OnEvent | None) -> None:
        self._listener = listener or (lambda _: None)
        self.warnings: list[str] = []

    def advance(self, doing: str, done: int, total: int) -> None:
        self._listener(Event(doing, done, total))

    def say(self, message: str) -> None:
        self._listener(Event(message=message))

    def warn(self, message: str, passing: bool = False) -> None:
        """A `passing` warning is about the moment, and is not remembered."""
        if message not in self.warnings:
            self.warnings += [] if passing else [message]
            self._listener(Event(message=message, is_warning=True))


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    status: Literal["done", "up-to-date"]
    model: Path
    reverse: Path | None
    steps: int
    resumed_steps: int
    held_out: str
    scores: Scores
    """Of the saved model, on the held-out tissue."""
    device: str
    precision: str
    seconds: float
    warnings: tuple[str, ...]
