"""Scanners' own formats, through OpenSlide."""

import math
import os
import re
from functools import lru_cache
from pathlib import Path

import numpy as np
import openslide
import tifffile

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.readers.base import Level, Pixels, PixelSize, Reader, is_dark_field, over_white

_NDPI_FILTER_SET = 65434
_BOUNDS = ("x", "y", "width", "height")
_SERIES = re.compile(rb"\x20\0\x0e\0.{4}([0-9.]+)[\0 ]?\x20\0", re.DOTALL)
"""The tag (0020,000E) where another of its group follows, and so not in a reference to another series."""


def vendor_of(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


class VendorReader(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._slide = openslide.OpenSlide(path)
        properties = dict(self._slide.properties)
        vendor = properties[openslide.PROPERTY_NAME_VENDOR]
        self.format = f"{vendor} (OpenSlide)"
        # OpenSlide places a level by the ratio of its size, and interpolates unless that is whole.
        self.levels = [
            Level(width, height, downsample, exact=downsample.is_integer())
            for (width, height), downsample in zip(
                self._slide.level_dimensions, self._slide.level_downsamples, strict=True
            )
        ]
        if x := properties.get(openslide.PROPERTY_NAME_MPP_X):
            y = properties.get(openslide.PROPERTY_NAME_MPP_Y, x)
            self.pixel_size = PixelSize(float(x), float(y), "scanner metadata")
        if "openslide.bounds-x" in properties:
            self.scanned = Box(*(int(properties[f"openslide.bounds-{part}"]) for part in _BOUNDS))
        try:
            self.parts += self._companions(vendor, properties)
            self._check_tiles(vendor, properties)
            if self._says_fluorescence(vendor, properties):
                raise self.not_brightfield("a fluorescence scan")
        except BaseException:
            self.close()
            raise

    def read(self, level: int, box: Box, shrink: int) -> Pixels:
        factor = self.levels[level].downsample
        corner, size = (round(box.x * factor), round(box.y * factor)), (box.width, box.height)
        try:
            return over_white(np.asarray(self._slide.read_region(corner, level, size)))
        except openslide.OpenSlideError:
            pass
        # One bad tile breaks a handle for every thread. Only a private handle shows whose tile it was.
        try:
            self._slide = openslide.OpenSlide(self.path)
            with openslide.OpenSlide(self.path) as private:
                return over_white(np.asarray(private.read_region(corner, level, size)))
        except openslide.OpenSlideError as error:
            raise self.unreadable(level, box, error) from error

    def close(self) -> None:
        self._slide.close()

    def _companions(self, vendor: str, properties: dict[str, str]) -> list[Path]:
        if vendor == "mirax":
            return [self.path.with_suffix("")]
        if vendor == "dicom":
            files = _series_in(self.path.parent, *_state(self.path.parent))
            others = [f for f in files.get(properties["dicom.SeriesInstanceUID"], ()) if f != self.path]
            # OpenSlide passes over a damaged file, and the next level would stand in for it.
            if len(others) >= len(self.levels) + len(self._slide.associated_images):
                for file in others:
                    self._require_opens(file)
            return others
        named = (value for key, value in sorted(properties.items()) if key.startswith("hamamatsu.ImageFile"))
        return [self.path.parent / name for name in named]

    def _require_opens(self, part: Path) -> None:
        try:
            openslide.OpenSlide(part).close()
        except openslide.OpenSlideError as error:
            raise SlideError(
                f"{part}, a part of the slide {self.path}, is damaged. Copy it again."
            ) from error

    def _check_tiles(self, vendor: str, properties: dict[str, str]) -> None:
        """OpenSlide ends the whole process when it cannot allocate a tile."""
        sizes = [
            math.prod(int(properties.get(f"openslide.level[{n}].tile-{side}", 0)) for side in _BOUNDS[2:])
            for n in range(len(self.levels))
        ]
        if vendor in ("leica", "trestle", "ventana"):  # for these it does not always tell
            with tifffile.TiffFile(self.path) as file:
                sizes += (page.aspage().tilewidth * page.aspage().tilelength for page in file.pages)
        self.require_piece(max(sizes), Box(0, 0, *self._slide.dimensions))

    def _says_fluorescence(self, vendor: str, properties: dict[str, str]) -> bool:
        kinds = (text for key, text in properties.items() if "Illumination" in key or "SLIDE_TYPE" in key)
        if any("fluorescence" in kind.lower() for kind in kinds):
            return True
        if vendor != "hamamatsu" or self.path.suffix.lower() in (".vms", ".vmu"):
            return False
        with tifffile.TiffFile(self.path, is_ndpi=True) as file:
            has_filter = _NDPI_FILTER_SET in file.pages.first.tags
        last = self.levels[-1]
        return has_filter and is_dark_field(
            self.read(len(self.levels) - 1, Box(0, 0, last.width, last.height), 1)
        )


def dicom_series(file: Path) -> str | None:
    """None unless it is a DICOM file."""
    if not (file.is_file() and os.access(file, os.R_OK)):
        return None
    with file.open("rb") as stream:
        if stream.read(132)[128:] != b"DICM":
            return None
        found = _SERIES.search(stream.read(1 << 16))
    return found[1].decode() if found else None


def _state(folder: Path) -> tuple[int, int]:
    return folder.stat().st_mtime_ns, hash(frozenset(os.listdir(folder)))  # noqa: PTH208


@lru_cache(4)
def _series_in(folder: Path, *_: int) -> dict[str | None, list[Path]]:
    """Kept while the folder is unchanged: it may hold a whole study."""
    series: dict[str | None, list[Path]] = {}
    for file in sorted(folder.iterdir()):
        series.setdefault(dicom_series(file), []).append(file)
    return series
