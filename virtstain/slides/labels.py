"""Labels that say where a marker is: mask images and QuPath's GeoJSON. What is not labelled is unknown."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.errors import EmptyLabelsError, SlideError, UsageError
from virtstain.geometry import Box
from virtstain.slides.geojson import Polygon, bounding_box, is_geojson, outlines, read_regions, refuse_cropped
from virtstain.slides.mask_files import read_values
from virtstain.tables import name_key

Codes = NDArray[np.uint8]
NEGATIVE, POSITIVE, UNKNOWN = 0, 1, 255

POSITIVE_CLASSES = ("positive", "tumor", "tumour", "epithelium", "carcinoma", "marker")
NEGATIVE_CLASSES = ("negative", "stroma", "immune cells", "necrosis", "other", "background")
_SUBPIXEL_BITS = 4
_MOST_OUTSIDE = 0.25
"""Of the outlines' points. People draw a little over a slide's edge."""
_LEAST_ON_TISSUE = 0.2
_COMMON_DOWNSAMPLES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Frame:
    """The slide that labels were drawn on, in its level-0 pixels."""

    width: int
    height: int
    downsample: float
    """Of the view that is stained. A mask may have that size too."""
    scanned: Box | None = None


class Labels(ABC):
    @abstractmethod
    def read(self, box: Box, step: float, origin: tuple[float, float] = (0, 0)) -> Codes:
        """The codes on `box` of a grid, whose `step` and `origin` are in level-0 pixels."""


def read_labels(path: Path, frame: Frame, positive: Sequence[str] = ()) -> Labels:
    """`positive` names the classes or mask values that carry the marker. All others are then negative."""
    return _read_outlines(path, frame, positive) if is_geojson(path) else _read_mask(path, frame, positive)


def is_labels_name(path: Path) -> bool:
    return not path.name.startswith(".") and (
        is_geojson(path) or path.suffix.lower() in (".png", ".tif", ".tiff")
    )


def misplaced(labels: object, slide: object) -> SlideError:
    return SlideError(
        f"{labels} lies on glass or outside {slide}, and not on its tissue. Labels must be this slide's, in "
        "the level-0 pixels of the H&E."
    )


def positive_for(paths: Sequence[Path], given: Sequence[str]) -> tuple[list[str], list[str]]:
    """What `read_labels` is to take as positive in all of these files, and anything to tell the user.

    A name that no file holds is refused: a misspelt one would make the marker negative.
    """
    classes, values, has_black_and_white = set[str](), set[int](), False
    wanted = {int(name) for name in given if name.isdecimal()} or {POSITIVE}
    for path in paths:
        # A file that cannot be read is reported when its slide is reached.
        with suppress(SlideError):
            if is_geojson(path):
                classes |= {region.kind for region in read_regions(path)}
            elif not wanted <= values:
                mask = _mask_values(path)
                own = {value for value in (*wanted, NEGATIVE, UNKNOWN) if (mask == value).any()}
                has_black_and_white |= {NEGATIVE, UNKNOWN} <= own
                values |= own
    known = {part for kind in classes for part in _names_of(kind)} | {*map(str, values), str(POSITIVE)}
    if missing := [name for name in given if name_key(name.strip()) not in known]:
        found = f" Their classes are: {', '.join(sorted(filter(None, classes)))}." if any(classes) else ""
        raise UsageError(f"--positive {missing[0]} is no class or value of the labels.{found}")
    if has_black_and_white and POSITIVE not in values and not any(name.isdecimal() for name in given):
        note = "No mask holds a 1, so 255 is taken as the marker. If 255 is unknown, pass --positive 1."
        return [*given, str(UNKNOWN)], [note]
    return list(given), []


def require_on_tissue(on_tissue: int, positives: int, labels: object, slide: object) -> None:
    """Refuse labels if few of their positive places lie on tissue. Outlines do take in lumens."""
    if on_tissue < _LEAST_ON_TISSUE * positives:
        raise misplaced(labels, slide)


@dataclass(frozen=True)
class _Mask(Labels):
    codes: Codes
    frame: Frame

    def read(self, box: Box, step: float, origin: tuple[float, float] = (0, 0)) -> Codes:
        sides = self.frame.height, self.frame.width
        rows, columns = (
            ((np.arange(span.start, span.stop) + 0.5) * step + start) * (length / side)
            for span, start, length, side in zip(
                box.slices, origin[::-1], self.codes.shape, sides, strict=True
            )
        )
        return self.codes.take(rows.astype(int), 0, mode="clip").take(columns.astype(int), 1, mode="clip")


def _mask_values(path: Path) -> np.ndarray:
    values = read_values(path)
    shown = values[..., : 1 if values.shape[2] < 3 else 3]
    if (shown != shown[..., :1]).any():
        raise SlideError(f"{path} is a picture in colours, and no mask. Save the labels as one grey channel.")
    if values.shape[2] in (2, 4):  # what is transparent was not painted
        return np.where(values[..., -1] > 0, shown[..., 0], NEGATIVE)
    return shown[..., 0]


def _read_mask(path: Path, frame: Frame, positive: Sequence[str]) -> Labels:
    values = _mask_values(path)
    height, width = values.shape
    if not any(
        abs(frame.width / step - width) < 1 and abs(frame.height / step - height) < 1
        for step in (*_COMMON_DOWNSAMPLES, frame.downsample)
    ):
        raise SlideError(
            f"{path} is {width} x {height} px, but its slide is {frame.width} x {frame.height} px. A mask "
            "covers the whole slide, at that size, at a half, a quarter and so on, or at the size of the "
            "virtual stain."
        )
    chosen = [int(name) for name in positive if name.isdecimal()]
    codes = np.full(values.shape, NEGATIVE, np.uint8)
    codes[values == UNKNOWN] = UNKNOWN
    for value in chosen or [POSITIVE]:
        codes[values == value] = POSITIVE
    if not chosen and (strange := values[codes != values]).size:
        raise SlideError(
            f"{path} holds the value {strange[0]}, but a mask has 1 for the marker, 0 for none and 255 for "
            "unknown. Pass --positive for each value that carries the marker."
        )
    if (codes == UNKNOWN).all():
        raise EmptyLabelsError(
            f"{path} is empty: every pixel is 255, which is unknown. If 255 is the marker, pass --positive "
            "255."
        )
    return _Mask(codes, frame)


@dataclass(frozen=True)
class _Outlines(Labels):
    polygons: list[Polygon]
    """The largest first, so that an outline inside another one counts."""
    codes: list[int]
    edges: NDArray[np.int64]
    """A row for each: left, top, right and bottom."""

    def read(self, box: Box, step: float, origin: tuple[float, float] = (0, 0)) -> Codes:
        found = np.full(box.shape, UNKNOWN, np.uint8)
        start = np.add(origin, np.multiply((box.x, box.y), step))
        end = start + np.multiply((box.width, box.height), step)
        for number in np.flatnonzero(((self.edges[:, :2] <= end) & (self.edges[:, 2:] >= start)).all(1)):
            rings = [((ring - start) / step - 0.5) * 2**_SUBPIXEL_BITS for ring in self.polygons[number]]
            points = [ring.round().astype(np.int32) for ring in rings]
            cv2.fillPoly(found, points, (self.codes[number],), shift=_SUBPIXEL_BITS)
        return found


def _read_outlines(path: Path, frame: Frame, positive: Sequence[str]) -> Labels:
    regions = read_regions(path)
    # Beside classified outlines, one without a class is a region to work in, or a detected cell.
    is_classified = any(region.kind.strip() for region in regions)
    named = {name_key(name.strip()) for name in positive} - {str(POSITIVE), str(UNKNOWN)}
    drawn = [
        (polygon, code)
        for region in regions
        if (code := _code_of(region.kind, named, path) if is_classified else POSITIVE) is not None
        for polygon in region.polygons
    ]
    if all(code == UNKNOWN for _, code in drawn):
        raise EmptyLabelsError(
            f"{path} is empty: it holds no area with a class. In QuPath, outline some tissue, class it as "
            "Positive or Negative, and export it as GeoJSON."
        )
    drawn.sort(key=lambda pair: -cv2.contourArea(pair[0][0].astype(np.float32)))
    polygons = [polygon for polygon, _ in drawn]
    points, size = outlines(polygons), np.array((frame.width, frame.height))
    refuse_cropped(path, points, frame.scanned)
    outside = ((points < -0.1 * size) | (points > 1.1 * size)).any(1).mean()
    if outside > _MOST_OUTSIDE or not bounding_box(polygons).clip(Box(0, 0, frame.width, frame.height)).area:
        raise SlideError(
            f"{path} lies outside its slide, which is {frame.width} x {frame.height} px: its outlines reach "
            f"x {math.ceil(points[:, 0].max())} and y {math.ceil(points[:, 1].max())}. They must be this "
            "slide's, in its level-0 pixels."
        )
    boxes = [bounding_box([polygon]) for polygon in polygons]
    edges = np.array([(box.x, box.y, box.right, box.bottom) for box in boxes])
    return _Outlines(polygons, [code for _, code in drawn], edges)


def _names_of(kind: str) -> list[str]:
    """A class's whole name, and then each part of a derived class such as "Tumor: Negative"."""
    name = name_key(kind.strip())
    return [name, *(part.strip() for part in name.split(":"))]


def _code_of(kind: str, named: set[str], path: Path) -> int | None:
    """Of one of QuPath's classes. None if it is no label."""
    name, *parts = _names_of(kind)
    last = parts[-1]
    if name in ("", "region*"):
        return None
    if name.endswith("*") or name in ("ignore", "unknown"):
        return UNKNOWN
    if named:
        is_named = name in named or last in named or (last != "negative" and bool(named.intersection(parts)))
        return POSITIVE if is_named else NEGATIVE
    if last not in (*POSITIVE_CLASSES, *NEGATIVE_CLASSES):
        raise SlideError(
            f"{path} has the class {kind!r}, which may or may not carry the marker. Pass --positive for each "
            "class that does, or use the classes Positive and Negative."
        )
    return POSITIVE if last in POSITIVE_CLASSES else NEGATIVE
