"""The record that every slide written by virtstain carries. It holds no file names or vendor metadata."""

import re
from base64 import b64decode, b64encode
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from virtstain import __version__
from virtstain.errors import SlideError, UsageError

Byte = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Byte, Byte, Byte]
Text = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00-\x1f\x7f\x{fffe}\x{ffff}]*$")]
"""One line that XML can hold."""

Position = Annotated[float, Field(ge=-1e9, le=1e9)]
Scale = Annotated[float, Field(ge=1e-4, le=1e7)]
"""A pixel size, or a ratio of two."""
Length = Annotated[int, Field(gt=0, le=10**9)]

Flag = Literal[
    "unfamiliar", "stain-on-glass", "inverted", "lost-structure", "other-stain", "wrong-scale", "blurred"
]
FLAG_MEANINGS: dict[Flag, str] = {
    "unfamiliar": "Much of the tissue is unlike the model's training tissue.",
    "stain-on-glass": "Bare glass was stained.",
    "inverted": "What is bright in the source came out dark.",
    "lost-structure": "The output does not follow the source's fine structure.",
    "other-stain": "The slide looks like IHC or a special stain, and the model needs H&E.",
    "wrong-scale": "The cells look too large or too small. Check the slide's pixel size.",
    "blurred": "The slide looks out of focus, or its pixels are smaller than it says.",
}

MAP_SIDE, MAP_UNIT = 192, 32


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Chromogen(Record):
    name: Text
    marker: Text = ""
    rgb: Colour
    """How the chromogen alone looks at a moderate strength, on white."""


CHROMOGENS = {
    "dab": Chromogen(name="DAB", rgb=(170, 109, 79)),  # the vector of Ruifrok and Johnston (2001)
    "red": Chromogen(name="red", rgb=(205, 75, 100)),
}


def parse_chromogen(text: str) -> Chromogen:
    if re.fullmatch(r"#?[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text.lstrip("#"))
        return Chromogen(name=f"#{text.lstrip('#').lower()}", rgb=(red, green, blue))
    if text.lower() not in CHROMOGENS:
        raise UsageError(
            f"--chromogen {text} is unknown. Use {', '.join(CHROMOGENS)} or a colour, as '#3a9a60'."
        )
    return CHROMOGENS[text.lower()]


class Origin(Record):
    """Where the pixels come from: position `p` in this image is `(x, y) + p * downsample` in the source."""

    fingerprint: str
    width: Length
    height: Length
    mpp: Scale
    x: Position
    y: Position
    downsample: Scale


class ModelUsed(Record):
    name: Text
    weights_sha256: str
    target_stain: Text
    chromogens: tuple[Chromogen, ...]
    caveat: Text
    training_slides: tuple[str, ...]


class UnfamiliarityMap(Record):
    """Squares of `cell_px` level-0 pixels, from the output's corner."""

    cell_px: Length
    rows: int = Field(gt=0, le=MAP_SIDE)
    columns: int = Field(gt=0, le=MAP_SIDE)
    data: str
    """Base64 of a byte a square, row by row: 0 without tissue, else `MAP_UNIT` times its ratio."""

    @classmethod
    def of(cls, ratios: NDArray[np.floating[Any]], cell_px: int) -> "UnfamiliarityMap":
        levels = np.nan_to_num(np.ceil(ratios * MAP_UNIT).clip(1, 255)).astype(np.uint8)
        return cls(
            cell_px=cell_px,
            rows=len(levels),
            columns=levels.shape[1],
            data=b64encode(levels.tobytes()).decode(),
        )

    @model_validator(mode="after")
    def _is_whole(self) -> "UnfamiliarityMap":
        self.ratios()
        return self

    def ratios(self) -> NDArray[np.float64]:
        """The strongest reason for doubt, over its threshold: above 1 is doubtful. NaN is glass."""
        levels = np.frombuffer(b64decode(self.data), np.uint8).reshape(self.rows, self.columns)
        return np.where(levels > 0, levels / MAP_UNIT, np.nan)


class Quality(Record):
    """What the checks found. A score is None where it could not be measured."""

    verdict: Literal["passed", "flagged", "incomplete", "no-tissue"]
    """`incomplete` is a pass in which the familiarity of most of the tissue was not checked."""
    flags: tuple[Flag, ...] = ()
    unfamiliar_share: float | None = None
    uncertain_share: float | None = None
    stain_on_glass: float | None = None
    brightness_correlation: float | None = None
    structure_kept: float | None = None
    map: UnfamiliarityMap | None = None


class Provenance(Record):
    format_version: Literal[1, 2, 3] = 3
    """Version 2 adds `quality`. Version 3 adds marker maps, and the checks of the marker family."""
    software: str = f"virtstain {__version__}"
    kind: Literal["virtual-stain", "marker-map", "sample", "warped"]
    synthetic: bool = True
    name: str
    mpp: Scale
    job: str
    """Equal for two runs only if they write the same pixels."""
    source: Origin | None = None
    model: ModelUsed | None = None
    settings: dict[str, str | int | float | None] = {}
    quality: Quality | None = None


def parse_provenance(record: object, path: object) -> Provenance:
    try:
        return Provenance.model_validate(record)
    except ValidationError as error:
        raise SlideError(
            f"{path} has a virtstain record that is damaged or comes from a newer release. "
            "Copy it again, or upgrade virtstain."
        ) from error
