"""Reading one level of a TIFF straight from its tiles or strips."""

import threading
from functools import lru_cache

import cv2
import numpy as np
import simplejpeg
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFrame, TiffPage

from virtstain.geometry import Box, ceil_div
from virtstain.slides.readers.base import Pixels, over_white

# Tiles of Aperio RGB scans name no colour space, and a decoder would take them for YCbCr. This marker says
# "no transform". A JFIF marker, which Bio-Formats writes on YCbCr tiles that it calls RGB, still wins.
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_JPEG_CODECS = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
"""tifffile turns these into RGB itself."""
_KEPT_ROWS = 2560
"""Decoded strips are kept for one row of the engine's windows."""


class BadTile(Exception):
    def __init__(self, box: Box, cause: Exception) -> None:
        super().__init__(cause)
        self.box = box


class TiledImage:
    """One RGB page, or three pages of one channel each. Strips are tiles as wide as the image."""

    def __init__(self, pages: list[TiffPage | TiffFrame], lock: threading.Lock) -> None:
        self.pages, self._lock = pages, lock
        page = pages[0].keyframe
        assert page is not None
        self.page = page
        self.bounds = Box(0, 0, page.imagewidth, page.imagelength)
        self.tile = Box(0, 0, page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip)
        self._columns = ceil_div(self.bounds.width, self.tile.width)
        self._count = self._columns * ceil_div(self.bounds.height, self.tile.height)
        self._planes = page.samplesperpixel if page.planarconfig == 2 else 1
        self._is_jpeg = page.compression == COMPRESSION.JPEG and page.samplesperpixel <= 3
        # Aperio, and libvips (which names no software), store YCbCr under tags that Bio-Formats uses for RGB.
        first = page.parent.pages.first
        by_aperio = page.compression == COMPRESSION.APERIO_JP2000_YCBC and first.is_svs
        by_libvips = page.compression == COMPRESSION.JPEG_2000_LOSSY and not first.software
        self._is_ycbcr_jpeg2000 = by_aperio or by_libvips
        shrinks = self._is_jpeg and page.is_tiled and self.tile.width % 8 == self.tile.height % 8 == 0
        self.max_shrink = 8 if shrinks else 1
        self._strip = lru_cache(_KEPT_ROWS // self.tile.height + 2)(self._decode)
        self._strip_locks = [threading.Lock() for _ in range(16)]

    def is_whole(self) -> bool:
        """Whether the file lists every tile, and is long enough to hold them."""
        return all(
            len(page.dataoffsets) == len(page.databytecounts) >= self._count * self._planes
            and np.add(page.dataoffsets, page.databytecounts).max() <= page.parent.filehandle.size
            for page in self.pages
        )

    def has_gaps(self) -> bool:
        return 0 in self.page.databytecounts or 0 in self.page.dataoffsets

    def read(self, box: Box, shrink: int) -> Pixels:
        width, height = self.tile.width // shrink, self.tile.height // shrink
        pixels = np.empty((*box.shape, 3), np.uint8)
        for row in range(box.y // height, ceil_div(box.bottom, height)):
            for column in range(box.x // width, ceil_div(box.right, width)):
                place = Box(column * width, row * height, width, height)
                part = place.clip(box)
                try:
                    tile = self._decoded(row * self._columns + column, shrink)
                    pixels[part.within(box)] = 255 if tile is None else tile[part.within(place)]
                except Exception as error:  # every codec has error types of its own
                    raise BadTile(place.scale(shrink), error) from error
        return pixels

    def _decoded(self, index: int, shrink: int) -> Pixels | None:
        if self.page.is_tiled:
            return self._decode(index, shrink)
        with self._strip_locks[index % len(self._strip_locks)]:  # threads that want one strip decode it once
            return self._strip(index, shrink)

    def _decode(self, index: int, shrink: int) -> Pixels | None:
        planes = []
        for page in self.pages:
            for segment in range(index, self._count * self._planes, self._count):
                if not (page.databytecounts[segment] and page.dataoffsets[segment]):
                    return None
                with self._lock:
                    page.parent.filehandle.seek(page.dataoffsets[segment])
                    data = page.parent.filehandle.read(page.databytecounts[segment])
                if self._is_jpeg:
                    planes.append(self._decode_jpeg(data, page.jpegtables, shrink))
                else:
                    planes.append(self._decode_other(data, segment, page.jpegtables))
        tile = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        return self._opaque(tile) if tile.shape[2] == 4 else tile

    def _opaque(self, tile: Pixels) -> Pixels:
        if self.page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):  # the colours are already multiplied by it
            return np.minimum(tile[..., :3], tile[..., 3:]) + ~tile[..., 3:]
        return over_white(tile)

    def _decode_jpeg(self, data: bytes, tables: bytes | None, shrink: int) -> Pixels:
        interleaved = self.page.samplesperpixel == 3 and self._planes == 1
        marker = _ADOBE_RGB if interleaved and self.page.photometric == PHOTOMETRIC.RGB else b""
        stream = b"".join((data[:2], marker, (tables or b"")[2:-2], data[2:]))
        # The buffer's size also refuses a tile whose header claims more pixels than the TIFF does.
        buffer = np.empty(self.tile.area * 3 // shrink**2, np.uint8)
        size = {"min_width": self.tile.width // shrink, "min_height": 1} if shrink > 1 else {}
        return simplejpeg.decode_jpeg(stream, "RGB" if interleaved else "GRAY", buffer=buffer, **size)

    def _decode_other(self, data: bytes, segment: int, tables: bytes | None) -> Pixels:
        decoded = self.page.decode(data, segment, jpegtables=tables)[0]
        assert decoded is not None
        tile = decoded[0]
        is_ycbcr = self.page.photometric == PHOTOMETRIC.YCBCR and self.page.compression not in _JPEG_CODECS
        if self._is_ycbcr_jpeg2000:
            is_ycbcr = _is_full_chroma(data)
        if is_ycbcr and tile.shape[2] == 3:
            return np.asarray(cv2.cvtColor(tile[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB))
        return tile


def _is_full_chroma(data: bytes) -> bool:
    """Whether a tile is a bare JPEG 2000 stream without subsampling (ITU-T T.800, A.5.1).

    The decoder turns any other into RGB itself.
    """
    return data.startswith(b"\xff\x4f\xff\x51") and data[46] == 1
