"""The record that every slide written by virtstain carries. It holds no file names or vendor metadata."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from virtstain import __version__
from virtstain.errors import SlideError, UsageError

Byte = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Byte, Byte, Byte]
Text = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00-\x1f\x7f\x{fffe}\x{ffff}]*$")]
"""One line that XML can hold."""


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
    width: int
    height: int
    mpp: float
    x: float
    y: float
    downsample: float


class ModelUsed(Record):
    name: Text
    weights_sha256: str
    target_stain: Text
    chromogens: tuple[Chromogen, ...]
    caveat: Text
    training_slides: tuple[str, ...]


class Provenance(Record):
    format_version: Literal[1] = 1
    software: str = f"virtstain {__version__}"
    kind: Literal["virtual-stain", "sample", "warped"]
    synthetic: bool = True
    name: str
    mpp: float
    job: str
    """Equal for two runs only if they write the same pixels."""
    source: Origin | None = None
    model: ModelUsed | None = None
    settings: dict[str, str | int | float | None] = {}


def parse_provenance(record: object, path: object) -> Provenance:
    try:
        return Provenance.model_validate(record)
    except ValidationError as error:
        raise SlideError(
            f"{path} has a virtstain record that is damaged or comes from a newer release. Upgrade virtstain."
        ) from error
