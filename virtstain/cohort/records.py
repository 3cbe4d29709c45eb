"""What is kept of each slide and each run. Every one has a file of its own, so jobs never share one."""

import json
import secrets
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from virtstain import __version__
from virtstain.errors import OutputError
from virtstain.files import digest, write_whole
from virtstain.slides.provenance import Quality, Record
from virtstain.slides.slide import record_of
from virtstain.tables import name_key

Status = Literal["done", "no-tissue", "up-to-date", "failed", "pending"]
FORMAT_VERSION = 2


class Areas(Record):
    region: str = ""
    kind: str = ""
    tissue_mm2: float
    positive_mm2: dict[str, float]
    """By chromogen."""

    def share(self, chromogen: str) -> float | None:
        return self.positive_mm2[chromogen] / self.tissue_mm2 if self.tissue_mm2 else None


class SlideRecord(Record):
    format_version: Literal[1, 2] = 2
    """Version 2 adds the checks of the marker family to `quality`."""
    name: str
    source: str
    patient: str = ""
    status: Status
    error: str = ""
    warnings: tuple[str, ...] = ()
    fingerprint: str = ""
    output: str = ""
    """Its name in the cohort's folder."""
    model: str = ""
    caveat: str = ""
    device: str = ""
    seconds: float = 0
    stained_pixels: int = 0
    resumed_pixels: int = 0
    quality: Quality | None = None
    areas: Areas | None = None
    regions: tuple[Areas, ...] = ()
    job: str = ""
    """That of the output's own record. If they differ, the output has been replaced since."""
    measured: str = ""
    """Equal only for the same annotations and colours, whose areas need not be measured again."""
    picture: str = ""
    """Base64 of a small JPEG."""

    @property
    def concern(self) -> tuple[float, ...]:
        """Sorts the worst first."""
        quality = self.quality or Quality(verdict="incomplete")
        rank = {"failed": 0, "pending": 1}.get(self.status)
        ranks = {"flagged": 2, "no-tissue": 3, "incomplete": 4, "passed": 5}
        return (
            ranks[quality.verdict] if rank is None else rank,
            not self.error,
            -len(quality.flags),
            -(quality.unfamiliar_share or 0),
        )


class RunRecord(Record):
    format_version: Literal[1] = 1
    software: str = f"virtstain {__version__}"
    started: datetime
    seconds: float
    is_complete: bool
    model: str
    weights_sha256: str
    options: dict[str, str]
    slides: dict[str, Status]
    warnings: tuple[str, ...]


class Records:
    def __init__(self, out: Path) -> None:
        self.folder = out / "records"

    def read(self, name: str) -> SlideRecord | None:
        return _read(self._path(name))

    def __iter__(self) -> Iterator[SlideRecord]:
        return filter(None, map(_read, sorted(self.folder.glob("slides/*.json"))))

    def is_current(self, record: SlideRecord) -> bool:
        """Whether its output is still the one that it describes."""
        found = record_of(self.folder.parent / record.output) if record.output else None
        return found is not None and found.job == record.job

    def write(self, record: SlideRecord) -> None:
        _write(self._path(record.name), record)

    def write_run(self, record: RunRecord) -> Path:
        path = self.folder / "runs" / f"{record.started:%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.json"
        _write(path, record)
        return path

    def _path(self, name: str) -> Path:
        return self.folder / "slides" / f"{digest(name_key(name))}.json"


def _read(path: Path) -> SlideRecord | None:
    """None if it is missing or damaged: the next run makes it again from the output."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise OutputError(f"{path} comes from a newer virtstain. Upgrade virtstain.")
        return SlideRecord.model_validate(fields)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _write(path: Path, record: BaseModel) -> None:
    # The json module escapes file names that are no valid text; pydantic's own writer refuses them.
    write_whole(path, json.dumps(record.model_dump(), default=str, indent=1).encode())
