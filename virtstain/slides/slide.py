"""An open slide: its size, pixel size and identity, and views of it at any scale."""

from __future__ import annotations

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from virtstain.errors import SlideError, UsageError
from virtstain.files import StrPath, change_stamp, files_under, fingerprint
from virtstain.geometry import Box
from virtstain.slides.provenance import Provenance
from virtstain.slides.readers.base import Level, Pixels, Reader
from virtstain.slides.readers.choose import open_reader
from virtstain.slides.view import View

RECORDED_MPP = (0.05, 16.0)
"""What a microscope can have recorded. Beyond it lie printing defaults, such as 72 dpi (353 µm)."""
GIVEN_MPP = (0.01, 100.0)
MAX_SIDE, MAX_AREA = 2_000_000, 200 * 10**9
MAX_ENLARGEMENT = 8
THUMBNAIL_SIDE = 1024


def check_mpp(mpp: float | None, option: str) -> None:
    if mpp is not None and not GIVEN_MPP[0] <= mpp <= GIVEN_MPP[1]:
        raise UsageError(
            f"{option} {mpp:g} is outside {GIVEN_MPP[0]:g} to {GIVEN_MPP[1]:g}. "
            "Give microns per pixel (0.25 for most 40x scans)."
        )


def open_slide(path: StrPath, mpp: float | None = None) -> Slide:
    """Open a slide or image. `mpp`, in microns per level-0 pixel, overrides what the file records."""
    check_mpp(mpp, "--slide-mpp")
    slide = Slide(open_reader(Path(path)), mpp)
    if max(slide.bounds.shape) > MAX_SIDE or not 0 < slide.bounds.area <= MAX_AREA:
        slide.close()
        raise SlideError(
            f"{path} claims to be {slide.width} x {slide.height} px; the limits are {MAX_SIDE:,} px a side "
            f"and {MAX_AREA // 10**9} gigapixels. Its header is probably damaged."
        )
    return slide


def open_among(path: StrPath, own_mpp: float | None, common_mpp: float | None) -> Slide:
    """Open one of several inputs. A pixel size given for all does not override virtstain's own record."""
    slide = open_slide(path, common_mpp if own_mpp is None else own_mpp)
    if own_mpp is None and slide.provenance is not None:
        slide.mpp, slide.mpp_origin = slide.recorded_mpp()
    return slide


def record_of(path: Path) -> Provenance | None:
    """None unless `path` is a slide that virtstain wrote."""
    try:
        with open_slide(path) as slide:
            return slide.provenance
    except SlideError:
        return None


class Slide:
    """Use it as a context manager, or `close` it. Reading is safe from many threads."""

    def __init__(self, reader: Reader, mpp: float | None) -> None:
        self._reader = reader
        self.path: Path = reader.path
        self.parts: list[Path] = reader.parts
        self.format: str = reader.format
        self.levels: list[Level] = reader.levels
        self.is_colour: bool = reader.is_colour
        self.scanned: Box | None = reader.scanned
        self.provenance: Provenance | None = reader.provenance
        """virtstain's own record, if it wrote this slide."""
        self.width, self.height = self.levels[0].width, self.levels[0].height
        self.bounds = Box(0, 0, self.width, self.height)
        self.mpp, self.mpp_origin = (mpp, "given") if mpp is not None else self.recorded_mpp()
        """Microns per level-0 pixel and where that came from; or None, and why."""

    def recorded_mpp(self) -> tuple[float | None, str]:
        if self.provenance is not None:
            return self.provenance.mpp, "virtstain record"
        size = self._reader.pixel_size
        if size is None:
            return None, "records no pixel size"
        if not RECORDED_MPP[0] <= size.x <= RECORDED_MPP[1]:
            return (
                None,
                f"records a pixel size of {size.x:.4g} µm ({size.origin}), which is not a microscope's",
            )
        if not abs(size.y / size.x - 1) <= 0.02:
            return (
                None,
                f"records pixels that are not square ({size.x:.4g} x {size.y:.4g} µm; "
                "if that is true, resample it first)",
            )
        return (size.x + size.y) / 2, size.origin

    def require_mpp(self) -> float:
        if self.mpp is None:
            raise SlideError(
                f"{self.path} {self.mpp_origin}. Pass --slide-mpp (0.25 for most 40x scans, 0.5 for 20x)."
            )
        return self.mpp

    def at(self, mpp: float) -> View:
        """The slide at about `mpp` microns per pixel. The view's own `mpp` is the true figure."""
        downsample = mpp / self.require_mpp()
        if not downsample >= 1 / MAX_ENLARGEMENT:
            raise SlideError(
                f"{self.path} has {self.mpp:g} µm pixels, over {MAX_ENLARGEMENT} times the {mpp:g} µm "
                "needed. Use a finer scan, or correct --slide-mpp."
            )
        return self.scaled(downsample)

    def scaled(self, downsample: float) -> View:
        """Like `at`, by level-0 pixels to one of the view. It needs no pixel size."""
        return View.near(self._reader, downsample, self.mpp)

    def overview(self, downsample: float) -> View:
        """A cheap view between half of `downsample` and all of it. It needs no pixel size."""
        return View.rough(self._reader, downsample, self.mpp)

    def picture(self, region: Box, side: int = THUMBNAIL_SIDE) -> Pixels:
        """A level-0 `region`, shrunk until its longer side is at most `side`."""
        downsample = max(max(region.shape) / side, 1)
        view = self.overview(downsample)
        size = [max(round(length / downsample), 1) for length in (region.width, region.height)]
        return np.asarray(
            cv2.resize(view.read_large(view.covering(region)), size, interpolation=cv2.INTER_AREA)
        )

    @cached_property
    def thumbnail(self) -> Pixels:
        return self.picture(self.bounds)

    @cached_property
    def _files(self) -> list[Path]:
        return files_under(sorted(self.parts))

    @cached_property
    def fingerprint(self) -> str:
        """The same for every copy of this slide."""
        return fingerprint(self._files)

    @cached_property
    def change_stamp(self) -> str:
        return change_stamp(self._files)

    def describe(self) -> dict[str, Any]:
        """What `virtstain info` shows."""
        return {
            "path": str(self.path),
            "format": self.format,
            "width": self.width,
            "height": self.height,
            "mpp": self.mpp,
            "mpp_origin": self.mpp_origin,
            "levels": [
                {"width": v.width, "height": v.height, "downsample": v.downsample} for v in self.levels
            ],
            "scanned": self.scanned and asdict(self.scanned),
            "fingerprint": self.fingerprint,
            "synthetic": self.provenance is not None and self.provenance.synthetic,
            "provenance": self.provenance and self.provenance.model_dump(mode="json"),
        }

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> Slide:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
