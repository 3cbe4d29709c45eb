"""Aperio SVS, OME-TIFF and generic TIFF files: finding their levels and pixel size."""

import re
import threading
from pathlib import Path
from xml.etree import ElementTree

import tifffile
from tifffile import PHOTOMETRIC, TiffFrame, TiffPage

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.readers.base import MAX_DECODED_PIXELS, Level, Pixels, PixelSize, Reader
from virtstain.slides.readers.ome_xml import count_other_scenes, ome_pixel_size
from virtstain.slides.readers.tiff_tiles import BadTile, TiledImage

Pages = list[TiffPage | TiffFrame]

_MAX_PAGES = 64


class TiffReader(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = tifffile.TiffFile(path)
        try:
            self._set_levels(self._ome_levels() if self._file.is_ome else self._plain_levels())
        except BaseException:
            self.close()
            raise

    def read(self, level: int, box: Box, shrink: int) -> Pixels:
        try:
            return self._images[level].read(box, shrink)
        except BadTile as error:
            raise self.unreadable(level, error.box, error) from error

    def close(self) -> None:
        self._file.close()

    def _ome_levels(self) -> list[Pages]:
        images = ElementTree.fromstring(self._file.ome_metadata or "").findall("{*}Image")
        if not images:  # the metadata is in a companion file
            return self._plain_levels()
        self.format = "OME-TIFF"
        # Labels and overviews are series too; the scan is the largest.
        index, series = max(enumerate(self._file.series), key=lambda item: item[1].keyframe.size)
        image = images[min(index, len(images) - 1)]
        self.require_one_scene(count_other_scenes(images, image))
        sizes, page = dict(zip(series.axes, series.shape, strict=True)), series.keyframe
        channels = sizes.get("C", 1) * _colour_samples(page)
        names = [f"{c.get('Name')} {c.get('Fluor')}" for c in image.iterfind("{*}Pixels/{*}Channel")]
        self.require_rgb(channels, series.dtype, len(series) // sizes.get("C", 1), names)
        self.read_provenance(image.findtext("{*}Description"))
        self.pixel_size = ome_pixel_size(image) or self._recorded_size(page)
        levels = [
            [page for page in level if page is not None and page.parent is self._file]
            for level in series.levels
        ]
        if len(levels[0]) < len(series):
            raise SlideError(f"{self.path} is one part of a multi-file OME-TIFF. Export it as one file.")
        return levels

    def _plain_levels(self) -> list[Pages]:
        self.format = "Aperio SVS" if self._file.pages.first.is_svs else "TIFF"
        pages = [page.aspage() for page in self._file.pages[:_MAX_PAGES]]
        first = (
            max(pages, key=lambda page: page.imagewidth * page.imagelength)
            if pages[0].is_reduced
            else pages[0]
        )
        others = [page.aspage() for page in (*pages, *(first.pages or ())) if page is not first]
        channels, planes = _colour_samples(first), sum(page.shape == first.shape for page in pages)
        if channels == 1 and planes > 1:
            bits = first.bitspersample
            raise self.not_brightfield(
                f"a stack of {planes} {bits}-bit greyscale pages, perhaps fluorescence"
            )
        if first.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB):
            raise self.not_brightfield("a palette, CMYK or Lab image")
        self.require_rgb(channels, first.dtype, planes, [])
        self.read_provenance(first.description)
        self.pixel_size = self._recorded_size(first)
        # Labels, macro images and thumbnails are stored in strips.
        return [[first], *([page] for page in others if page.is_tiled and _colour_samples(page) == 3)]

    def _recorded_size(self, page: TiffPage) -> PixelSize | None:
        if page.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description)):
            mpp = float(match[1].replace(",", "."))
            return PixelSize(mpp, mpp, "Aperio description")
        x, y = page.resolution
        unit = {2: "inch", 3: "cm", 4: "mm", 5: "um"}.get(page.resolutionunit, "")
        unit = str((self._file.imagej_metadata or {}).get("unit", unit))
        if "XResolution" not in page.tags or min(x, y) <= 0:
            return None
        return PixelSize.in_unit(1 / x, 1 / y, unit, "TIFF resolution tags")

    def _set_levels(self, candidates: list[Pages]) -> None:
        lock = threading.Lock()
        base, *smaller = (TiledImage(pages, lock) for pages in candidates if pages)
        if not base.is_whole():
            raise SlideError(f"{self.path} is truncated: its pixels are not all there. Copy it again.")
        if base.tile.area > MAX_DECODED_PIXELS:
            raise SlideError(f"{self.path} is stored in pieces of over a gigapixel. Save it as a tiled TIFF.")
        self._images = [base]
        for image in sorted(smaller, key=lambda image: -image.bounds.area):
            # Some scanners drop tiles from lower levels; such a level would hide tissue.
            complete = image.is_whole() and (base.has_gaps() or not image.has_gaps())
            if complete and _is_reduction(image.bounds, self._images[-1].bounds):
                self._images.append(image)
        self.levels = [
            Level.below(base.bounds, image.bounds.width, image.bounds.height, image.max_shrink)
            for image in self._images
        ]


def _colour_samples(page: TiffPage) -> int:
    return 3 if page.samplesperpixel == 4 and page.photometric == PHOTOMETRIC.RGB else page.samplesperpixel


def _is_reduction(small: Box, large: Box) -> bool:
    skew = abs(small.width * large.height - small.height * large.width)
    return small.area < large.area and skew <= 2 * max(large.shape)
