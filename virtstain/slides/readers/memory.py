"""Pixels that are already in memory, as a slide."""

from pathlib import Path

from virtstain.geometry import Box
from virtstain.slides.readers.base import Level, Pixels, Reader


class MemoryReader(Reader):
    format = "array"

    def __init__(self, pixels: Pixels) -> None:
        super().__init__(Path("array"))
        self._pixels, self.levels = pixels, [Level(pixels.shape[1], pixels.shape[0], 1)]

    def read(self, level: int, box: Box, shrink: int) -> Pixels:
        return self._pixels[box.slices].copy()

    def close(self) -> None:
        """There is nothing to release."""
