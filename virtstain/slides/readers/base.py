"""What a reader offers, and the rules that all readers share."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.provenance import Provenance, parse_provenance

Pixels = NDArray[np.uint8]
"""Rows, columns and RGB."""

MAX_DECODED_PIXELS = 1 << 30
"""The largest plain image, strip or tile: each is decoded in one piece."""
_MAX_PADDED_PIXELS = 8192**2

_MICRONS_PER_UNIT = {
    **dict.fromkeys(("µm", "\u03bcm", "\\u00b5m", "um", "micron", "microns", "micrometer"), 1.0),
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
    "inch": 25400.0,
}


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float
    exact: bool = True
    """Whether its pixels lie on a whole-number grid of level 0 and are read without interpolation."""
    max_shrink: int = 1
    """The decoder itself can shrink this level by powers of two up to this."""

    @classmethod
    def below(cls, base: Box, width: int, height: int, max_shrink: int = 1) -> "Level":
        """A level of `base`. Sizes are rounded when a pyramid is made: a ratio of 16.003 is really 16."""
        ratio = max(base.width, base.height) / max(width, height)
        for whole in (2 ** max(round(math.log2(ratio)), 0), max(round(ratio), 1)):
            if abs(base.width / whole - width) < 1.01 and abs(base.height / whole - height) < 1.01:
                return cls(width, height, whole, max_shrink=max_shrink)
        return cls(width, height, ratio, exact=False, max_shrink=max_shrink)


@dataclass(frozen=True)
class PixelSize:
    """Microns per pixel as a file records them, believable or not."""

    x: float
    y: float
    origin: str

    @classmethod
    def in_unit(cls, x: float, y: float, unit: str, origin: str) -> "PixelSize | None":
        microns = _MICRONS_PER_UNIT.get(unit.lower())
        return None if microns is None else cls(x * microns, y * microns, origin)


class Reader(ABC):
    """Reads stored pixels. `read` may be called from many threads."""

    format: str
    levels: list[Level]
    pixel_size: PixelSize | None = None
    provenance: Provenance | None = None
    is_colour: bool = True
    scanned: Box | None = None
    """The part of level 0 that holds pixels, where the scanner records one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.parts = [path]
        """The files and folders that make up the slide."""

    @abstractmethod
    def read(self, level: int, box: Box, shrink: int) -> Pixels:
        """`box` lies inside the level, in its pixels after shrinking. Transparency comes out white."""

    @abstractmethod
    def close(self) -> None: ...

    def unreadable(self, level: int, box: Box, cause: object) -> SlideError:
        factor = self.levels[level].downsample
        return SlideError(
            f"{self.path} cannot be decoded at x={round(box.x * factor)}, y={round(box.y * factor)} "
            f"({box.width} x {box.height} px of level {level}): {cause}. Copy or scan the slide again."
        )

    def not_brightfield(self, what: str) -> SlideError:
        return SlideError(f"{self.path} is {what}. virtstain needs an 8-bit RGB brightfield scan.")

    def require_rgb(self, channels: int, dtype: np.dtype[Any] | None, planes: int, names: list[str]) -> None:
        """Refuse anything but one plane of 8-bit red, green and blue. `names` are the channels' names.

        Our own marker maps pass too, and are read as grey.
        """
        if (
            self.provenance
            and self.provenance.kind == "marker-map"
            and channels == planes == 1
            and dtype == np.uint8
        ):
            self.is_colour = False
            return
        bits = "8-bit" if dtype == np.uint8 else f"{np.dtype(dtype).itemsize * 8}-bit ({dtype})"
        dyes = ("dapi", "hoechst", "fitc", "tritc", "cy3", "cy5", "gfp", "alexa", "opal", "texas")
        if any(dye in name.lower() for name in names for dye in dyes):
            raise self.not_brightfield(f"a {channels}-channel {bits} fluorescence image")
        if channels != 3 or dtype != np.uint8:
            guess = "" if channels == 3 else " (greyscale)" if channels == 1 else ", perhaps fluorescence"
            raise self.not_brightfield(f"a {channels}-channel {bits} image{guess}")
        if planes > 1:
            raise SlideError(f"{self.path} is a stack of {planes} focal planes or times. Export one plane.")

    def require_piece(self, pixels: int, image: Box) -> None:
        """Refuse tiles, strips or chunks of so many `pixels` that decoding one would fill the memory."""
        if pixels > MAX_DECODED_PIXELS:
            raise SlideError(f"{self.path} is stored in pieces of over a gigapixel. Save it as a tiled TIFF.")
        if pixels > max(4 * image.area, _MAX_PADDED_PIXELS):
            raise SlideError(
                f"{self.path} claims tiles of {pixels:,} pixels, for an image of {image.width} x "
                f"{image.height}. Its header is probably damaged."
            )

    def read_provenance(self, description: str | None) -> None:
        if description and description.startswith('{"virtstain":'):
            self.provenance = parse_provenance(json.loads(description)["virtstain"], self.path)


def is_reduction(small: Box, large: Box) -> bool:
    skew = abs(small.width * large.height - small.height * large.width)
    return 0 < small.area < large.area and skew <= 2 * max(large.shape)


def rgb_order(names: list[str]) -> list[int] | None:
    """Where red, green and blue are, if the channels' `names` put them in another order."""
    given, usual = [name.lower() for name in names], ["red", "green", "blue"]
    return list(map(given.index, usual)) if given != usual and sorted(given) == sorted(usual) else None


def over_white(rgba: Pixels) -> Pixels:
    rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    if rgba[..., 3].min() == 255:
        return np.asarray(rgb)
    alpha = cv2.cvtColor(rgba[..., 3], cv2.COLOR_GRAY2RGB)
    return np.asarray(cv2.bitwise_not(cv2.multiply(cv2.bitwise_not(rgb), alpha, scale=1 / 255)))


def is_dark_field(overview: Pixels) -> bool:
    """Whether a whole slide is mostly black, with no bright glass, but not simply blank."""
    if (overview[..., 1] < 40).mean() <= 0.5:
        return False
    return bool(
        (overview.max(2) < 40).mean() > 0.5 and (overview.min(2) > 150).mean() < 0.002 and overview.max() > 10
    )
