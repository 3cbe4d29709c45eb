"""Pyramidal BigTIFF, plain or OME.

Tiles go straight to their final place, after a space kept for the header. The header is written last, so an
unfinished file is no TIFF, and a finished one is never copied.
"""

import io
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import tifffile

from virtstain.files import sync
from virtstain.geometry import Box
from virtstain.slides.readers.base import Pixels
from virtstain.slides.writers.container import TILE, Canvas, Container, Index
from virtstain.slides.writers.formats import Compression
from virtstain.slides.writers.ome_xml import ome_xml

JPEG_QUALITY = 90
_TAGS: dict[Compression, dict[str, Any]] = {
    Compression.JPEG: {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)},
    Compression.JPEG_RGB: {
        "compression": "jpeg",
        "photometric": "rgb",
        "compressionargs": {"outcolorspace": "rgb"},
    },
    Compression.DEFLATE: {"compression": "zlib", "photometric": "rgb", "predictor": True},
}
_GREY_TAGS = _TAGS[Compression.DEFLATE] | {"photometric": "minisblack"}
"""A grey image holds numbers, and is always lossless."""


class TiffContainer(Container):
    def __init__(self, folder: Path, canvas: Canvas, compression: Compression, ome: bool) -> None:
        self.canvas, self._compression, self._ome = canvas, compression, ome
        empty = [np.zeros((*level.cells(TILE).shape, 2), np.int64) for level in canvas.levels]
        super().__init__(folder, canvas, header_bytes=len(self._header(empty)) + canvas.spare_bytes)

    def encode(self, pixels: Pixels) -> bytes:
        if self._compression == Compression.JPEG:
            return simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, colorsubsampling="420", fastdct=False)
        import imagecodecs

        if self._compression == Compression.JPEG_RGB:
            return bytes(
                imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY, colorspace="rgb", outcolorspace="rgb")
            )
        return bytes(imagecodecs.deflate_encode(imagecodecs.delta_encode(pixels, axis=1).tobytes(), level=1))

    def finish(self, index: Index) -> Path:
        # Every glass tile points at the same bytes: readers show an empty tile as black.
        glass = self.encode(self.canvas.blank(Box(0, 0, TILE, TILE)))
        entry = (self.spool.append(glass), len(glass))
        sync(self.spool.path)
        header = self._header([np.where(level[..., 1:] > 0, level, entry) for level in index])
        assert len(header) <= self.spool.start, "the header would overwrite tiles"
        self.spool.write(0, header)
        sync(self.spool.path)
        return self.spool.path

    def _header(self, index: Index) -> bytes:
        """Every directory of the file. Its length does not depend on the values in `index`."""
        buffer = io.BytesIO()
        with tifffile.TiffWriter(buffer, bigtiff=True, ome=False, shaped=False) as writer:
            for number, level in enumerate(self.canvas.levels):
                pixels_per_cm = 1e4 / (self.canvas.provenance.mpp * 2**number)
                writer.write(
                    repeat(b"\0", level.cells(TILE).area),
                    shape=self.canvas.shape_of(level),
                    dtype=np.uint8,
                    tile=(TILE, TILE),
                    resolution=(pixels_per_cm, pixels_per_cm),
                    resolutionunit="centimeter",
                    software=self.canvas.provenance.software,
                    metadata=None,
                    **(_GREY_TAGS if self.canvas.channels == 1 else _TAGS[self._compression]),
                    **(self._first_tags() if number == 0 else {"subfiletype": 1}),
                )
        buffer.seek(0)
        with tifffile.TiffFile(buffer, is_ome=False) as file:
            pages = [page.aspage() for page in (*file.pages, *(file.pages.first.pages or ()))]
            for page, tiles in zip(pages, index, strict=True):
                page.tags["TileOffsets"].overwrite(tiles[..., 0].ravel().tolist(), dtype="Q")
                page.tags["TileByteCounts"].overwrite(tiles[..., 1].ravel().tolist(), dtype="I")
        return buffer.getvalue()

    def _first_tags(self) -> dict[str, Any]:
        if not self._ome:
            return {"description": self.canvas.description}
        return {"description": ome_xml(self.canvas, in_tiff=True), "subifds": len(self.canvas.levels) - 1}
