"""What is being written, and what each file format must do to hold it."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from virtstain.files import sync
from virtstain.geometry import Box
from virtstain.slides.provenance import Colour, Provenance
from virtstain.slides.readers.base import Pixels

TILE = 512
_SYNC_BYTES = 1 << 26

Index = list[NDArray[np.int64]]
"""For each level, the offset and size of each tile, by row and column. Size 0 means glass."""


class Tile(NamedTuple):
    level: int
    column: int
    row: int

    @property
    def box(self) -> Box:
        return Box(self.column, self.row, 1, 1).scale(TILE)


@dataclass(frozen=True)
class Canvas:
    width: int
    height: int
    glass: Colour | tuple[int]
    """The colour of everything that is not written. One value makes a grey image, in 2-D arrays."""
    provenance: Provenance
    spare_bytes: int = 0
    """By how much the record may grow before the image is finished."""

    @cached_property
    def levels(self) -> list[Box]:
        """Halved, rounding up, until one tile holds the image."""
        levels = [Box(0, 0, self.width, self.height)]
        while max(levels[-1].shape) > TILE:
            levels.append(levels[-1].cells(2))
        return levels

    @property
    def description(self) -> str:
        return json.dumps({"virtstain": self.provenance.model_dump(mode="json")})

    @property
    def channels(self) -> int:
        return len(self.glass)

    def shape_of(self, box: Box) -> tuple[int, ...]:
        """Of the array that holds `box`."""
        return box.shape if self.channels == 1 else (*box.shape, self.channels)

    def blank(self, box: Box) -> Pixels:
        row = np.array(self.glass * box.width, np.uint8)
        return np.tile(row, box.height).reshape(self.shape_of(box))


class Spool:
    """A file that is appended to by one thread. Its first `start` bytes are kept free."""

    def __init__(self, path: Path, start: int = 0) -> None:
        self.path, self.start = path, start
        self._end = self._synced = start
        path.touch()

    def rewind(self, end: int) -> None:
        """Drop what lies past `end`, and anything that was written into the free start."""
        self._end = max(end, self.start)
        with self.path.open("r+b") as stream:
            stream.write(bytes(self.start))
            stream.truncate(self._end)

    def append(self, data: bytes) -> int:
        offset = self._end
        self.write(offset, data)
        self._end += len(data)
        if self._end - self._synced > _SYNC_BYTES:
            sync(self.path)  # little by little, so that closing the file does not wait for all of it
            self._synced = self._end
        return offset

    def write(self, offset: int, data: bytes) -> None:
        with self.path.open("r+b") as stream:
            stream.seek(offset)
            stream.write(data)

    def read(self, offset: int, size: int) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)


class Container(ABC):
    """Keeps encoded tiles in a work folder, where nothing opens as an image until `finish`."""

    def __init__(self, folder: Path, canvas: Canvas, header_bytes: int = 0) -> None:
        self.folder, self.canvas = folder, canvas
        self.spool = Spool(folder / "tiles", header_bytes)

    @abstractmethod
    def encode(self, pixels: Pixels) -> bytes:
        """Compress one whole tile. Called from many threads."""

    def put(self, tile: Tile, data: bytes) -> int:
        """Store an encoded tile, and return its offset."""
        return self.spool.append(data)

    def get(self, tile: Tile, offset: int, size: int) -> bytes:
        """What `put` stored, or other bytes if that was lost."""
        return self.spool.read(offset, size)

    @abstractmethod
    def finish(self, index: Index) -> Path:
        """Complete the image, on the disk, and return where in the work folder it is."""
