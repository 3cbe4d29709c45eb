"""Scanners' own formats, through OpenSlide."""

import os
import re
from functools import lru_cache
from pathlib import Path

import numpy as np
import openslide
import tifffile

from virtstain.geometry import Box
from virtstain.slides.readers.base import Level, Pixels, PixelSize, Reader, is_dark_field, over_white

_NDPI_FILTER_SET = 65434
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
        self.parts += self._companions(vendor, properties)
        if self._says_fluorescence(vendor, properties):
            self.close()
            raise self.not_brightfield("a fluorescence scan")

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
            return [
                file for file in files.get(properties["dicom.SeriesInstanceUID"], ()) if file != self.path
            ]
        named = (value for key, value in sorted(properties.items()) if key.startswith("hamamatsu.ImageFile"))
        return [self.path.parent / name for name in named]

    def _says_fluorescence(self, vendor: str, properties: dict[str, str]) -> bool:
        if any("Illumination" in key and "fluorescence" in text.lower() for key, text in properties.items()):
            return True
        if vendor != "hamamatsu" or self.path.suffix.lower() != ".ndpi":
            return False
        with tifffile.TiffFile(self.path) as file:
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
