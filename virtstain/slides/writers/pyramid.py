"""Building a pyramid from blocks that arrive in any order, over any number of runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from virtstain.geometry import Box
from virtstain.slides.provenance import Provenance
from virtstain.slides.readers.base import Pixels
from virtstain.slides.writers.container import TILE, Container, Index, Spool, Tile
from virtstain.slides.writers.journal import Entry, Journal, Stored
from virtstain.threads import Behind

BLOCK_LEVELS = 3
BLOCK = TILE * 2 ** (BLOCK_LEVELS - 1)
"""A block fills whole tiles of the first `BLOCK_LEVELS` levels. It is the unit of work and of resuming."""


@dataclass(frozen=True)
class EncodedBlock:
    box: Box
    tiles: list[tuple[Tile, bytes]]
    coarse: bytes
    note: str


class Pyramid:
    """Holds 16 bytes a tile in memory, and no pixels. Blocks that are never committed are glass."""

    def __init__(self, container: Container) -> None:
        self._container, self._canvas = container, container.canvas
        self.bounds = self._canvas.levels[0]
        self._journal = Journal(container.folder / "journal")
        self._coarse = Spool(container.folder / "coarse")
        self._index: Index = [
            np.zeros((*level.cells(TILE).shape, 2), np.int64) for level in self._canvas.levels
        ]
        self._done: dict[tuple[int, int], Stored] = {}
        self.notes: dict[tuple[int, int], str] = {}
        """What was committed with each block."""
        for entry in filter(self._is_intact, self._journal):
            self._record(entry)
        container.spool.rewind(max(int(tiles.sum(2).max()) for tiles in self._index))
        self._coarse.rewind(max((kept.offset + kept.size for kept in self._done.values()), default=0))

    def has(self, block: Box) -> bool:
        return (block.x, block.y) in self._done

    @property
    def is_empty(self) -> bool:
        return not self._done

    def encode(self, block: Box, pixels: Pixels, note: str = "") -> EncodedBlock:
        """Compress one block of `bounds.split(BLOCK)`. Safe from many threads."""
        tiles: list[tuple[Tile, bytes]] = []
        for level in range(min(BLOCK_LEVELS, len(self._canvas.levels))):
            area = block.cells(2**level)
            for column, row in area.cells(TILE).points():
                tile = Tile(level, column, row)
                tiles += self._encode_tile((tile, pixels[tile.box.clip(area).within(area)]))
            pixels = _halve(pixels)
        return EncodedBlock(block, tiles, pixels.tobytes(), note)

    def commit(self, block: EncodedBlock) -> None:
        """Store a block so that it survives this process. One thread at a time."""
        tiles = [(tile, Stored.of(self._container.put(tile, data), data)) for tile, data in block.tiles]
        coarse = Stored.of(self._coarse.append(block.coarse), block.coarse)
        entry = Entry(x=block.box.x, y=block.box.y, tiles=tiles, coarse=coarse, note=block.note)
        self._journal.append(entry)
        self._record(entry)

    def relabel(self, provenance: Provenance) -> None:
        """Change the record that `finish` writes, within the canvas's spare bytes."""
        self._container.canvas = replace(self._canvas, provenance=provenance)

    def finish(self) -> Path:
        """Add the upper levels, and return the complete image in the work folder."""
        top = len(self._canvas.levels) - 1
        if top >= BLOCK_LEVELS:
            with Behind(self._encode_tile, self._store_upper) as encoder:
                self._build_upper(Tile(top, 0, 0), encoder)
        return self._container.finish(self._index)

    def _build_upper(
        self, tile: Tile, encoder: Behind[tuple[Tile, Pixels], list[tuple[Tile, bytes]]]
    ) -> Pixels:
        """Make a tile from the four below it, depth first, so that few are held at once."""
        area = tile.box.clip(self._canvas.levels[tile.level])
        if tile.level == BLOCK_LEVELS:
            pixels = self._canvas.blank(area)
            for part in area.split(BLOCK >> BLOCK_LEVELS):
                if kept := self._done.get((part.x << BLOCK_LEVELS, part.y << BLOCK_LEVELS)):
                    raw = np.frombuffer(self._coarse.read(kept.offset, kept.size), np.uint8)
                    pixels[part.within(area)] = raw.reshape(self._canvas.shape_of(part))
        else:
            below = area.scale(2).clip(self._canvas.levels[tile.level - 1])
            pixels = np.empty(self._canvas.shape_of(below), np.uint8)
            for part in below.split(TILE):
                child = Tile(tile.level - 1, part.x // TILE, part.y // TILE)
                pixels[part.within(below)] = self._build_upper(child, encoder)
            pixels = _halve(pixels)
        encoder.put((tile, pixels))
        return pixels

    def _encode_tile(self, item: tuple[Tile, Pixels]) -> list[tuple[Tile, bytes]]:
        """The tile encoded, or nothing if it is glass."""
        tile, pixels = item
        is_glass = tuple(np.atleast_1d(pixels[0, 0])) == self._canvas.glass
        if is_glass and np.array_equal(pixels, self._canvas.blank(Box.of_shape(pixels.shape))):
            return []
        return [(tile, self._container.encode(_padded(pixels, TILE, TILE)))]

    def _store_upper(self, encoded: list[tuple[Tile, bytes]]) -> None:
        for tile, data in encoded:
            self._index[tile.level][tile.row, tile.column] = self._container.put(tile, data), len(data)

    def _is_intact(self, entry: Entry) -> bool:
        return entry.coarse.matches(self._coarse.read(*entry.coarse[:2])) and all(
            stored.matches(self._container.get(tile, stored.offset, stored.size))
            for tile, stored in entry.tiles
        )

    def _record(self, entry: Entry) -> None:
        for tile, stored in entry.tiles:
            self._index[tile.level][tile.row, tile.column] = stored.offset, stored.size
        self._done[entry.x, entry.y], self.notes[entry.x, entry.y] = entry.coarse, entry.note


def _padded(pixels: Pixels, height: int, width: int) -> Pixels:
    below, right = height - pixels.shape[0], width - pixels.shape[1]
    return np.asarray(cv2.copyMakeBorder(pixels, 0, below, 0, right, cv2.BORDER_REPLICATE))


def _halve(pixels: Pixels) -> Pixels:
    """The mean of each 2 x 2 square, so that no level is shifted against another."""
    half = Box.of_shape(pixels.shape).cells(2)
    if half.scale(2).shape != pixels.shape[:2]:
        pixels = _padded(pixels, *half.scale(2).shape)
    return np.asarray(cv2.resize(pixels, (half.width, half.height), interpolation=cv2.INTER_AREA))
