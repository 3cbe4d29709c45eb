"""A slide with every power-of-two level, whatever its file stores, and hatched where it cannot be decoded."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import lru_cache, partial

import cv2
import numpy as np

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.registration.resample import resample
from virtstain.registration.warp import Scaling
from virtstain.slides.readers.base import Level, Pixels, Reader
from virtstain.slides.readers.plain import PlainReader
from virtstain.slides.slide import Slide
from virtstain.slides.view import View, in_pieces
from virtstain.threads import ahead

TILE = 512

_KEPT_SIDE = 4096
"""Levels up to this size are the dearest to make, and stay: 85 blocks at most."""
_RECENT_BLOCKS = 48
_LEAST_DAMAGE = 128
"""Stored pixels; an unreadable place is narrowed down to squares of this side."""


def halvings(bounds: Box) -> list[Box]:
    """`bounds`, halved and rounded up until one tile holds it."""
    levels = [bounds]
    while max(levels[-1].shape) > TILE:
        levels.append(levels[-1].cells(2))
    return levels


class FullPyramid(Reader):
    """Holds at most 133 blocks of 0.8 MB. `warn` is told of the first unreadable place."""

    def __init__(self, slide: Slide, warn: Callable[[str], None]) -> None:
        super().__init__(slide.path)
        self._slide, self._warn, self._closed = slide, warn, False
        self._bounds = halvings(slide.bounds)
        self.levels = [Level(box.width, box.height, 2**index) for index, box in enumerate(self._bounds)]
        self.is_damaged, self._damage_lock = False, threading.Lock()
        self._kept = lru_cache(None)(self._make)
        self._recent = lru_cache(_RECENT_BLOCKS)(self._make)
        self._lock_of = lru_cache(1024)(lambda *_: threading.Lock())
        if isinstance((whole := slide.overview(1)).reader, PlainReader):
            whole.read(Box(0, 0, 1, 1))  # it decodes in one piece or not at all, so fail now

    def read(self, level: int, box: Box, shrink: int = 1) -> Pixels:
        pixels = np.empty((*box.shape, 3), np.uint8)
        for square in box.align(TILE).split(TILE):
            block, part = square.clip(self._bounds[level]), square.clip(box)
            pixels[part.within(box)] = self.block(level, block)[part.within(block)]
        return pixels

    def block(self, level: int, box: Box) -> Pixels:
        """One square of the grid, clipped to the level. It is the cache's own array, so do not change it."""
        with self._lock_of(level, box):  # threads that want one block make it once
            return (self._kept if self._is_kept(level) else self._recent)(level, box)

    def close(self) -> None:
        """Stop the work in progress. The slide stays open."""
        self._closed = True
        self._kept.cache_clear()
        self._recent.cache_clear()

    def _is_kept(self, level: int) -> bool:
        return max(self._bounds[level].shape) <= _KEPT_SIDE

    def _is_stored(self, level: int) -> bool:
        """Otherwise it comes from the level below, so a slide without a pyramid is decoded only once."""
        stored = self._slide.overview(2**level)
        excess = stored.factor / self._slide.levels[stored.level].max_shrink
        return excess <= 1 or (excess == 2 and not self._is_kept(level - 1))

    def _make_finer(self, level: int, block: Box) -> None:
        """The finest kept blocks that `block` comes from, on all cores."""
        finest = level
        while not self._is_stored(finest) and self._is_kept(finest - 1):
            finest -= 1
        if finest < level:
            blocks = block.scale(2 ** (level - finest)).clip(self._bounds[finest]).split(TILE)
            with ahead(partial(self.block, finest), blocks) as made:
                list(made)

    def _make(self, level: int, block: Box) -> Pixels:
        if self._closed:
            raise CancelledError
        if self._is_stored(level):
            return self._salvage(self._slide.overview(2**level), 2**level, block)
        self._make_finer(level, block)
        finer = View.rough(self, 2 ** (level - 1), None).read(block.scale(2), "edge")
        return np.asarray(cv2.resize(finer, (block.width, block.height), interpolation=cv2.INTER_AREA))

    def _salvage(self, stored: View, downsample: int, box: Box) -> Pixels:
        try:
            if stored.downsample == downsample:
                return stored.read(box, "edge")
            return resample(stored, Scaling(scale=downsample), box)
        except SlideError as error:
            with self._damage_lock:
                if not self.is_damaged:
                    self.is_damaged = True
                    self._warn(str(error))
        side = max(box.shape)
        if side * stored.factor <= _LEAST_DAMAGE:
            return _hatched(box)
        half = 2 ** ((side - 1).bit_length() - 1)
        return in_pieces(box, half, lambda piece: self._salvage(stored, downsample, piece))


def _hatched(box: Box) -> Pixels:
    """Grey stripes, which pass for neither tissue nor glass."""
    stripes = (np.indices(box.shape).sum(0) + box.x + box.y) // 8 % 2
    return np.array(((70, 70, 70), (150, 150, 150)), np.uint8)[stripes]
