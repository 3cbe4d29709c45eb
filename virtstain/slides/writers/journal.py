"""The list of finished blocks.

An entry holds the checksums of itself and of what it describes, and counts only while they match. So no order
of writes or syncs is relied on, and a kill, a power cut or a full disk costs at most the blocks that they
damaged.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from virtstain.slides.writers.container import Tile


class Stored(NamedTuple):
    offset: int
    size: int
    checksum: int

    @classmethod
    def of(cls, offset: int, data: bytes) -> "Stored":
        return cls(offset, len(data), zlib.crc32(data))

    def matches(self, data: bytes) -> bool:
        return self == Stored.of(self.offset, data)


class Entry(BaseModel):
    x: int
    y: int
    tiles: list[tuple[Tile, Stored]]
    coarse: Stored
    """The block's raw pixels at the first level where it is smaller than a tile."""
    note: str


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()

    def append(self, entry: Entry) -> None:
        with self._path.open("ab") as stream:
            text = entry.model_dump_json().encode()
            stream.write(b"\n" + _checksum(text) + b" " + text)  # the break also ends a torn line

    def __iter__(self) -> Iterator[Entry]:
        with self._path.open("rb") as stream:
            for line in stream:
                checksum, _, text = line.rstrip(b"\n").partition(b" ")
                if text and checksum == _checksum(text):
                    yield Entry.model_validate_json(text)


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
