"""Aperio SVS, OME-TIFF and generic TIFF files: finding their levels and pixel size."""

import re
import threading
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import tifffile
from tifffile import PHOTOMETRIC, TiffFrame, TiffPage

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.readers.base import Level, Pixels, PixelSize, Reader, is_reduction, rgb_order
from virtstain.slides.readers.ome_xml import ome_pixel_size, ome_size, require_few_planes, scenes
from virtstain.slides.readers.tiff_tiles import BadTile, TiledImage

Pages = list[TiffPage | TiffFrame]

_MAX_PAGES = 64
_READABLE = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)


class TiffReader(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = tifffile.TiffFile(path, is_ndpi=False)  # whatever its suffix says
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
        require_few_planes(images)
        # Labels and overviews are series too; the scan is the largest.
        index, series = max(enumerate(self._file.series), key=lambda item: item[1].keyframe.size)
        image = images[min(index, len(images) - 1)]
        if len(scans := scenes(images, image)) > 1:
            raise SlideError(
                f"{self.path} holds {len(scans)} separate scans: series {', '.join(map(str, scans[:20]))}. "
                f"Export each as a file of its own, as with bfconvert -noflat -series {scans[0]}."
            )
        sizes, page = dict(zip(series.axes, series.shape, strict=True)), series.keyframe
        channels = sizes.get("C", 1) * _colour_samples(page)
        described = image.findall("{*}Pixels/{*}Channel")
        names, dyes = ([channel.get(key, "") for channel in described] for key in ("Name", "Fluor"))
        # libvips and others keep the XML of an image that they resize or crop.
        if ome_size(image) == (page.imagewidth, page.imagelength):
            self.read_provenance(image.findtext("{*}Description"))
            self.pixel_size = ome_pixel_size(image) or self._recorded_size(page)
        self.require_rgb(channels, series.dtype, len(series) // sizes.get("C", 1), names + dyes)
        levels = [
            [page for page in level if page is not None and page.parent is self._file]
            for level in series.levels
        ]
        if len(levels[0]) < len(series):
            raise SlideError(f"{self.path} is one part of a multi-file OME-TIFF. Export it as one file.")
        if len(images) == len(levels) == len(series) == 1:  # they may also add levels as pages
            others = (other.aspage() for other in islice(self._file.pages, 1, _MAX_PAGES))
            levels += ([other] for other in others if other.is_reduced and _is_level(other))
        order = (len(series) == 3 and rgb_order(names)) or range(len(series))
        return [[pages[channel] for channel in order] for pages in levels if len(pages) == len(series)]

    def _plain_levels(self) -> list[Pages]:
        pages = [page.aspage() for page in islice(self._file.pages, _MAX_PAGES)]
        first = pages[0]
        # OpenSlide has turned it down. Read as a plain TIFF, it could give its macro image for the slide.
        if first.is_ndpi or (first.is_tiled and (first.is_scn or first.is_bif or first.is_philips)):
            raise ValueError("OpenSlide cannot read its directories")
        self.format = "Aperio SVS" if first.is_svs else "TIFF"
        if first.is_reduced or not (first.is_tiled or first.is_svs or first.is_qpi):  # a label may come first
            first = max(pages, key=lambda page: page.imagewidth * page.imagelength)
        others = [
            page.aspage() for page in (*pages, *islice(first.pages or (), _MAX_PAGES)) if page is not first
        ]
        channels = _colour_samples(first)
        planes = first.imagedepth * sum(page.shape == first.shape for page in pages)
        if channels == 1 and planes > 1:
            bits = first.bitspersample
            raise self.not_brightfield(
                f"a stack of {planes} {bits}-bit greyscale pages, perhaps fluorescence"
            )
        if first.photometric not in _READABLE:
            raise self.not_brightfield("a palette, CMYK, Lab or raw image")
        self.read_provenance(first.description)
        self.require_rgb(channels, first.dtype, planes, [])
        self.pixel_size = self._recorded_size(first)
        return [[page] for page in (first, *(other for other in others if _is_level(other, channels)))]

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
        if base.page.bitspersample != 8:
            raise self.not_brightfield(f"a {base.page.bitspersample}-bit image")
        self.require_piece(base.tile.area, base.bounds)
        if not base.is_whole():
            raise SlideError(f"{self.path} is truncated: its pixels are not all there. Copy it again.")
        self._images = [base]
        for image in sorted(smaller, key=lambda image: -image.bounds.area):
            # Some scanners drop tiles from lower levels; such a level would hide tissue.
            complete = image.is_whole() and (base.has_gaps() or not image.has_gaps())
            is_alike = image.page.dtype == base.page.dtype and image.page.bitspersample == 8
            if complete and is_alike and is_reduction(image.bounds, self._images[-1].bounds):
                self.require_piece(image.tile.area, base.bounds)
                self._images.append(image)
        self.levels = [
            Level.below(base.bounds, image.bounds.width, image.bounds.height, image.max_shrink)
            for image in self._images
        ]


def _is_level(page: TiffPage, channels: int = 3) -> bool:
    """Labels, macro images and thumbnails are stored in strips."""
    return page.is_tiled and _colour_samples(page) == channels


def _colour_samples(page: TiffPage) -> int:
    return 3 if page.samplesperpixel == 4 and page.photometric == PHOTOMETRIC.RGB else page.samplesperpixel
