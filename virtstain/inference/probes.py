"""What the quality checks look at: a lattice of points, the same whatever the windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from virtstain.geometry import Box
from virtstain.inference.stainers import Window
from virtstain.inference.transfer import Arriving
from virtstain.metrics.familiarity import Features
from virtstain.metrics.markers import DARKER_THAN_GLASS
from virtstain.nets.fast import PROBE_SPACING
from virtstain.slides.readers.base import Pixels

SQUARE = 128
"""The side of the squares whose familiarity is measured, from the output's corner."""
SPACING = 8
"""Between the pixels that are looked at."""
_LEAST_TISSUE = 0.5
UNCERTAIN = 0.2, 0.8
"""Probabilities of the marker between these are uncertain."""


@dataclass(frozen=True)
class Probes:
    """The source of one block, at every `SPACING` pixels of the view."""

    block: Box
    source: Pixels
    stained: NDArray[np.bool_]
    tissue: NDArray[np.bool_]

    @classmethod
    def of(
        cls, block: Box, windows: Sequence[Window], wanted: NDArray[np.bool_] | None, glass: float
    ) -> "Probes":
        """`wanted` marks the points that the windows must cover on any device."""
        points = block.lattice(SPACING)
        source, stained = np.full((*points.shape, 3), 255, np.uint8), np.zeros(points.shape, bool)
        for window in windows:
            if (part := window.core.clip(block)).area:
                place = part.lattice(SPACING).within(points)
                source[place], stained[place] = pick(window.pixels.numpy(), window.seen, part), True
        stained &= True if wanted is None else wanted
        return cls(block, source, stained, stained & (source[..., 1] < glass - DARKER_THAN_GLASS))

    def features(self, results: Sequence[tuple[Box, Arriving]]) -> tuple[NDArray[np.bool_], Features]:
        """Which of the block's squares are tissue; and for those, means of the embedding and of the colours,
        and the colours' deviations, all on tissue."""
        squares = Box(0, 0, self.block.width, self.block.height).cells(SQUARE)
        colours = self.source.astype(np.float32) / 255
        sums, counts = self._sums(self.block, SPACING, np.dstack((colours, colours**2)), squares)
        embeddings = [
            self._sums(part, PROBE_SPACING, arriving.probes()[_inner(part, box)], squares)
            for box, arriving in results
            if (part := box.clip(self.block)).area
        ]
        total, probed = (sum(pair[n] for pair in embeddings) for n in (0, 1))
        kept = (counts >= _LEAST_TISSUE * (SQUARE // SPACING) ** 2) & (probed > 0)
        mean, second = np.split(sums[kept] / counts[kept, None], 2, axis=1)
        deviation = np.sqrt((second - mean**2).clip(0))
        features = np.hstack((np.asarray(total)[kept] / np.asarray(probed)[kept, None], mean, deviation))
        return kept.reshape(squares.shape), features.astype(np.float32)

    def uncertain_shares(self, results: Sequence[tuple[Box, Arriving]]) -> NDArray[np.float64]:
        """For each of the block's squares, the share of its tissue whose marker is near even odds."""
        squares = Box(0, 0, self.block.width, self.block.height).cells(SQUARE)
        levels = self.sample(results, Arriving.marker_map)
        is_uncertain = (levels > UNCERTAIN[0] * 255) & (levels < UNCERTAIN[1] * 255)
        sums, counts = self._sums(self.block, SPACING, is_uncertain[..., None].astype(np.float32), squares)
        return (sums[:, 0] / counts.clip(1)).reshape(squares.shape)

    def sample(self, results: Sequence[tuple[Box, Arriving]], take: Callable[[Arriving], Pixels]) -> Pixels:
        """One of the results' images at the points. It is 255 where nothing was stained."""
        points = self.block.lattice(SPACING)
        found = np.full((*points.shape, *take(results[0][1]).shape[2:]), 255, np.uint8)
        for box, arriving in results:
            if (part := box.clip(self.block)).area:
                found[part.lattice(SPACING).within(points)] = pick(take(arriving), box, part)
        return found

    def _sums(
        self, part: Box, spacing: int, values: np.ndarray, squares: Box
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each square, the sum of `values` at the lattice's points on tissue, and their count."""
        rows, columns = (
            np.arange(s.start, s.stop) * spacing + spacing // 2 for s in part.lattice(spacing).slices
        )
        own, block = self.block.lattice(SPACING), self.block
        # A probe of the embedding takes its tissue from the nearest pixel that is looked at.
        near = (
            (rows // SPACING - own.y).clip(0, own.height - 1),
            (columns // SPACING - own.x).clip(0, own.width - 1),
        )
        on_tissue = np.flatnonzero(self.tissue[np.ix_(*near)])
        owners = (
            (rows[:, None] - block.y) // SQUARE * squares.width + (columns - block.x) // SQUARE
        ).ravel()[on_tissue]
        shape = squares.area, len(rows) * len(columns)
        adding = sparse.csr_array((np.ones(len(owners), np.float32), (owners, on_tissue)), shape)
        return adding @ values.reshape(shape[1], values.shape[2]), np.bincount(owners, minlength=squares.area)


def pick(pixels: np.ndarray, covered: Box, part: Box) -> np.ndarray:
    """The lattice's points in `part`, from `pixels` that cover `covered`."""
    points = part.lattice(SPACING)
    corner = points.scale(SPACING).shift(SPACING // 2, SPACING // 2)
    return pixels[corner.within(covered)][::SPACING, ::SPACING]


def _inner(part: Box, core: Box) -> tuple[slice, slice]:
    return part.lattice(PROBE_SPACING).within(core.lattice(PROBE_SPACING))
