"""What can be chosen for a run, and what comes back. This module imports nothing heavy."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from virtstain.errors import UsageError
from virtstain.files import StrPath
from virtstain.geometry import Box
from virtstain.slides.writers.formats import Compression, Format

if TYPE_CHECKING:
    from virtstain.slides.provenance import Quality

MAX_TILE_SIZE = 16384


class Statistics(StrEnum):
    MODEL = "model"
    LOCAL = "local"
    TILE = "tile"


@dataclass(frozen=True, kw_only=True)
class InferOptions:
    """Each field is the `infer` option of the same name. None leaves the choice to virtstain."""

    slide_mpp: float | None = None
    region: Box | StrPath | None = None
    """A box in level-0 pixels, or a GeoJSON file, whose areas' bounding box is taken."""
    mask: StrPath | bool = True
    """True finds the tissue, False stains everything, and a file gives the mask."""
    tile_size: int | None = None
    overlap: int | None = None
    statistics: Statistics | str | None = None
    device: str | None = None
    precision: str | None = None
    compression: Compression | None = None
    format: Format | None = None
    marker_map: StrPath | None = None
    """A file or folder for the marker's probability, as a grey pyramid of the output's size."""
    overwrite: bool = False
    preview: bool = True

    def __post_init__(self) -> None:
        for name, kind in (("statistics", Statistics), ("compression", Compression), ("format", Format)):
            if (value := getattr(self, name)) not in (None, *kind):
                raise UsageError(f"--{name} {value} is unknown. Use {', '.join(kind)}.")
        if self.tile_size is not None and not 16 <= self.tile_size <= MAX_TILE_SIZE:
            raise UsageError(f"--tile-size {self.tile_size} is outside 16 to {MAX_TILE_SIZE} px.")
        if self.overlap is not None and self.overlap < 0:
            raise UsageError(f"--overlap {self.overlap} is negative.")
        if isinstance(self.region, Box) and min(self.region.shape) < 1:
            raise UsageError(f"--region {self.region} is empty. Give X,Y,WIDTH,HEIGHT in level-0 pixels.")


@dataclass(frozen=True)
class Progress:
    stage: Literal["mask", "stain", "finish"]
    done: int = 0
    total: int = 0
    """Output pixels that go through the network, those of earlier runs included."""


OnProgress = Callable[[Progress], None]


@dataclass(frozen=True, kw_only=True)
class InferResult:
    status: Literal["done", "no-tissue", "up-to-date"]
    output: Path
    marker_map: Path | None
    preview: Path | None
    width: int
    height: int
    mpp: float
    model: str
    caveat: str
    statistics: str
    device: str
    precision: str
    stained_pixels: int
    """Output pixels that went through the network in this run."""
    resumed_pixels: int
    seconds: float
    quality: "Quality | None"
    """None only for an output of release 0.1 that is up to date."""
    warnings: tuple[str, ...]
