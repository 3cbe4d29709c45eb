"""The JSON files that StyPath stores."""

import json
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import ValidationError

from virtstain import __version__
from virtstain.errors import VirtstainError
from virtstain.files import write_whole
from virtstain.modelstore.card import problems
from virtstain.slides.provenance import Record

FORMAT_VERSION = 1
RUN_FILE = "stypath.json"

Setting = str | bool | int | float | list[int] | None


class Stored(Record):
    format_version: Literal[1] = 1
    software: str = f"virtstain {__version__}"


class Weights(Record):
    name: str
    sha256: str


class RunRecord(Stored):
    kind: Literal["augment", "eval"]
    job: str
    """Equal for two runs only if their images, labels, weights and settings are."""
    backbone: Weights
    settings: dict[str, Setting]
    files: list[str] = []  # noqa: RUF012 (pydantic copies it)
    """All that the finished run wrote."""


R = TypeVar("R", bound=Stored)


def read_record(kind: type[R], path: Path, failure: type[VirtstainError]) -> R:
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise failure(f"{path} has format version {version}, from a newer virtstain. Upgrade virtstain.")
        return kind.model_validate(fields)
    except (OSError, ValueError, RecursionError) as error:
        cause = problems(error) if isinstance(error, ValidationError) else error
        raise failure(f"{path} is missing or damaged: {cause}. Copy it again, or choose another.") from error


def write_record(path: Path, record: Stored) -> None:
    write_whole(path, json.dumps(record.model_dump(), indent=1).encode())
