"""OME-Zarr 0.4, the newest version that QuPath and Bio-Formats read. Its metadata is written last."""

import json
import shutil
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import Blosc

from virtstain.files import files_under, sync
from virtstain.geometry import Box
from virtstain.slides.readers.base import Pixels
from virtstain.slides.writers.container import TILE, Canvas, Container, Index, Tile
from virtstain.slides.writers.ome_xml import CHANNELS, ome_xml
from virtstain.threads import ahead

_CODEC = Blosc("lz4", 5, Blosc.NOSHUFFLE)


def is_our_store(path: Path) -> bool:
    """False also if something was added to it, such as NGFF labels."""
    try:
        added = [e for e in path.iterdir() if not (e.name.isdecimal() or e.name == "OME" or e.name[0] == ".")]
        return not added and "virtstain" in json.loads((path / ".zattrs").read_bytes())
    except (OSError, ValueError, TypeError):
        return False


class ZarrContainer(Container):
    """An encoded tile is the lengths of its channels' chunks, and then the chunks."""

    def __init__(self, folder: Path, canvas: Canvas) -> None:
        super().__init__(folder, canvas)
        self._root = folder / "store"
        self._lengths = struct.Struct(f"<{canvas.channels}I")
        (self._root / ".zgroup").unlink(missing_ok=True)
        shutil.rmtree(self._root / "OME", ignore_errors=True)

    def encode(self, pixels: Pixels) -> bytes:
        planes = np.moveaxis(np.atleast_3d(pixels), 2, 0)
        return self._pack([_CODEC.encode(np.ascontiguousarray(plane)) for plane in planes])

    def put(self, tile: Tile, data: bytes) -> int:
        start = self._lengths.size
        for path, length in zip(self._chunks(tile), self._lengths.unpack_from(data), strict=True):
            self._write(path, data[start : start + length])
            start += length
        return 0

    def get(self, tile: Tile, offset: int, size: int) -> bytes:
        return self._pack([path.read_bytes() if path.exists() else b"" for path in self._chunks(tile)])

    def finish(self, index: Index) -> Path:
        if len(set(self.canvas.glass)) > 1:
            # A fill value is one number, so only neutral grey can be left out.
            glass = self.encode(self.canvas.blank(Box(0, 0, TILE, TILE)))
            for level, tiles in enumerate(index):
                for row, column in np.argwhere(tiles[..., 1] == 0).tolist():
                    self.put(Tile(level, column, row), glass)
        self._write(self._root / "OME" / "METADATA.ome.xml", ome_xml(self.canvas, in_tiff=False))
        documents = {
            f"{number}/.zarray": self._array(level) for number, level in enumerate(self.canvas.levels)
        }
        for name, document in (
            documents | {".zattrs": self._attributes(), ".zgroup": {"zarr_format": 2}}
        ).items():
            self._write(self._root / name, json.dumps(document, indent=1).encode())
        with ahead(sync, files_under([self._root])) as synced:
            list(synced)
        return self._root

    def _chunks(self, tile: Tile) -> list[Path]:
        return [
            self._root / f"{tile.level}/{channel}/{tile.row}/{tile.column}"
            for channel in range(self.canvas.channels)
        ]

    @staticmethod
    def _write(path: Path, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def _array(self, level: Box) -> dict[str, Any]:
        return {
            "zarr_format": 2,
            "shape": [self.canvas.channels, *level.shape],
            "chunks": [1, TILE, TILE],
            "dtype": "|u1",
            "compressor": _CODEC.get_config(),
            "fill_value": self.canvas.glass[0],
            "order": "C",
            "filters": None,
            "dimension_separator": "/",
        }

    def _attributes(self) -> dict[str, Any]:
        record = self.canvas.provenance
        datasets = []
        for number in range(len(self.canvas.levels)):
            size = record.mpp * 2**number
            centre = (size - record.mpp) / 2  # NGFF places the centres of pixels
            transforms = [
                {"type": "scale", "scale": [1.0, size, size]},
                {"type": "translation", "translation": [0.0, centre, centre]},
            ]
            datasets.append({"path": str(number), "coordinateTransformations": transforms})
        space = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
        axes = [{"name": "c", "type": "channel"}, *space]
        window = {"min": 0, "max": 255, "start": 0, "end": 255}
        channels = [
            {"label": name, "color": rgb, "active": True, "window": window}
            for name, rgb in CHANNELS[self.canvas.channels].items()
        ]
        return {
            "multiscales": [{"version": "0.4", "name": record.name, "axes": axes, "datasets": datasets}],
            "omero": {"name": record.name, "channels": channels, "rdefs": {"model": "color"}},
            "virtstain": record.model_dump(mode="json"),
        }

    def _pack(self, chunks: list[bytes]) -> bytes:
        return b"".join((self._lengths.pack(*map(len, chunks)), *chunks))
