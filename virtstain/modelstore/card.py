"""A model's card, `model.json`, and where models are found. This module imports no torch."""

import json
import os
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError, model_validator

from virtstain.errors import ModelError
from virtstain.files import StrPath
from virtstain.modelstore.familiarity import Familiarity
from virtstain.nets.architecture import COLOUR_FEATURES, STRIDE, Architecture
from virtstain.slides.provenance import Chromogen, Colour, Record, Text

CARD_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
REVERSE_FOLDER, RUN_FOLDER = "reverse", "training"
"""Inside a trained model: the model for the other direction, and what training keeps."""
FORMAT_VERSION = 3
DEFAULT_MODEL = "he-panck"

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the models inside the package, and a checkout beside it.
_BUILTIN = (
    _PACKAGE / "builtin_models" if (_PACKAGE / "builtin_models").is_dir() else _PACKAGE.parent / "models"
)
_MAX_CARD_BYTES = 1 << 24


class TrainingData(Record):
    description: Text
    slides: tuple[Text, ...] = ()
    """Fingerprints of the slides that the model saw."""


class Card(Record):
    format_version: Literal[1, 2, 3] = 3
    """Version 2 adds students and `familiarity`, and version 3 the marker family."""
    name: Text = Field(min_length=1)
    architecture: Architecture
    source_stain: Text
    target_stain: Text
    chromogens: tuple[Chromogen, ...]
    mpp: float = Field(ge=0.05, le=32)
    glass_rgb: Colour
    statistics: Literal["model", "local"]
    cell_px: int = Field(ge=32, le=2048, multiple_of=STRIDE)
    """The side of the tiles that it was trained on."""
    training_data: TrainingData
    licence: Text
    caveat: Text = Field(min_length=1)
    """A few words, shown with every result."""
    limits: tuple[Text, ...]
    weights_sha256: str = Field(pattern="^[0-9a-f]{64}$")
    familiarity: Familiarity | None = None

    @model_validator(mode="after")
    def _statistics_exist(self) -> "Card":
        if (self.statistics == "local") != (self.architecture.norm == "instance"):
            raise ValueError("statistics must be 'local' with instance norm, and 'model' without")
        if self.architecture.family == "marker" and len(self.chromogens) != 1:
            raise ValueError("a model of the marker family has one chromogen")
        features = self.architecture.embedding_channels + COLOUR_FEATURES
        if self.familiarity is not None and len(self.familiarity.cloud().mean) != features:
            raise ValueError("the familiarity statistics are those of another network")
        return self


def card_bytes(card: Card) -> bytes:
    return card.model_dump_json(indent=2).encode() + b"\n"


def problems(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'card'}: {e['msg']}" for e in error.errors()[:3])


def builtin_models() -> dict[str, Path]:
    return {card.parent.name: card.parent for card in sorted(_BUILTIN.glob(f"*/{CARD_FILE}"))}


def default_model() -> str:
    return os.environ.get("VIRTSTAIN_MODEL") or DEFAULT_MODEL


def find_model(model: StrPath | None = None) -> Path:
    """The folder of a model, given as a folder or a built-in name; by default, of the default model."""
    builtins = builtin_models()
    if model is None and default_model() in builtins:
        return builtins[default_model()]
    path = Path(default_model() if model is None else model)
    if path.name in (CARD_FILE, WEIGHTS_FILE):
        path = path.parent
    if (path / CARD_FILE).is_file():
        return path
    if str(path).lower() in builtins:
        return builtins[str(path).lower()]
    if (path / RUN_FOLDER).is_dir():
        raise ModelError(f"{path} is a training run that has not finished. Repeat its command to go on.")
    if path.exists():
        raise ModelError(
            f"{path} is not a virtstain model, which is a folder with {CARD_FILE}. "
            f"Convert a checkpoint first: virtstain models import {path} --out DIR --mpp X"
        )
    raise ModelError(
        f"There is no model {str(path)!r}. Give a model's folder, or one of: {', '.join(builtins)}."
    )


def read_card(folder: Path) -> Card:
    path = folder / CARD_FILE
    try:
        if path.stat().st_size > _MAX_CARD_BYTES:
            raise ValueError("it is over 16 MB")
        fields = json.loads(path.read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format_version")
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {version}, from a newer virtstain. Upgrade virtstain."
            )
        return Card.model_validate(fields)
    except (OSError, ValueError, RecursionError) as error:
        cause = problems(error) if isinstance(error, ValidationError) else error
        raise ModelError(
            f"{path} is not a valid model card: {cause}. Mend it or import the model again."
        ) from error
