"""The checks that every slide gets. Each block leaves a note in the journal, so they survive a resume."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add

import cv2
import numpy as np
from pydantic import BaseModel
from skimage.measure import block_reduce

from virtstain.geometry import Box, ceil_div
from virtstain.inference.probes import SPACING, SQUARE, Probes, pick
from virtstain.inference.stainers import Stainer, Window
from virtstain.inference.transfer import Arriving
from virtstain.metrics.markers import STAINED
from virtstain.metrics.tally import Correlation, Ratio
from virtstain.slides.mask import CELL, TissueMask
from virtstain.slides.provenance import MAP_SIDE, Flag, Quality, UnfamiliarityMap
from virtstain.slides.readers.base import Pixels

MOST_UNFAMILIAR, MOST_ON_GLASS, INVERTED, LEAST_STRUCTURE = 0.25, 0.05, -0.2, 0.2
_LEAST_POINTS, _LEAST_JUDGED = 200, 0.5
_AROUND = (5, 5)
"""Points: 40 px."""


class Note(BaseModel):
    x: int
    y: int
    glass: Ratio
    brightness: Correlation
    structure: Correlation
    judged: Ratio
    """The share of the tissue that lies in squares whose familiarity is measured."""
    ratios: list[tuple[int, int, float]]
    """Each tissue square's column and row in the block, and its unfamiliarity."""


def quality_bytes(area: Box) -> int:
    """The most that a `Quality` can add to the record of an output of this size."""
    return 600 + 4 * _map_grid(area)[0].area // 3


class Inspector:
    """`note` is safe from many threads."""

    def __init__(self, stainer: Stainer, area: Box, mask: TissueMask | None, glass: float) -> None:
        self._area, self._mask, self._glass, card = area, mask, glass, stainer.model.card
        # Other statistics give other features.
        applies = card.familiarity is not None and stainer.statistics == card.statistics
        self._cloud = card.familiarity.cloud() if applies and card.familiarity else None

    def note(
        self, block: Box, windows: Sequence[Window], results: Sequence[tuple[Box, Arriving]], pixels: Pixels
    ) -> str:
        probes, ratios = Probes.of(block, windows, self._wanted(block), self._glass), []
        glass, brightness, structure = Ratio(), Correlation(), Correlation()
        judged = Ratio()
        if probes.stained.any():
            glass, brightness, structure = self._compare(
                probes, np.ascontiguousarray(pick(pixels, block, block))
            )
            if self._cloud is not None:
                squares, features = probes.features(results)
                found = self._cloud.ratios(features).astype(float).round(3)
                ratios = [(x, y, ratio) for (y, x), ratio in zip(np.argwhere(squares), found, strict=True)]
                counts = block_reduce(probes.tissue, SQUARE // SPACING, np.sum)
                judged = Ratio(
                    int(counts[squares[: len(counts), : counts.shape[1]]].sum()), int(counts.sum())
                )
        x, y = block.x - self._area.x, block.y - self._area.y
        return Note(
            x=x, y=y, glass=glass, brightness=brightness, structure=structure, judged=judged, ratios=ratios
        ).model_dump_json()

    def verdict(self, texts: Iterable[str]) -> Quality:
        notes = sorted(map(Note.model_validate_json, texts), key=lambda note: (note.y, note.x))
        if not notes:
            return Quality(verdict="no-tissue")
        glass, brightness, structure, judged = (
            reduce(add, (getattr(n, name) for n in notes))
            for name in ("glass", "brightness", "structure", "judged")
        )
        grid, step = _map_grid(self._area)
        ratios = np.full(grid.scale(step).shape, np.nan)
        for note in notes:
            for column, row, ratio in note.ratios:
                ratios[note.y // SQUARE + row, note.x // SQUARE + column] = ratio
        measured = np.isfinite(ratios)
        unfamiliar = _known(Ratio(int((ratios > 1).sum()), int(measured.sum())).value)
        on_glass = _known(glass.value, glass.whole)
        kept = _known(brightness.value, brightness.count)
        # An output of one colour has no correlation, and no structure either.
        detail = _known(abs(np.nan_to_num(structure.value)), structure.count)
        found: dict[Flag, bool] = {
            "unfamiliar": (unfamiliar or 0) > MOST_UNFAMILIAR,
            "stain-on-glass": (on_glass or 0) > MOST_ON_GLASS,
            "inverted": (kept or 0) < INVERTED,
            "lost-structure": detail is not None and detail < LEAST_STRUCTURE,
        }
        flags = tuple(flag for flag, applies in found.items() if applies)
        sums, counts = (block_reduce(values, step, np.sum) for values in (np.nan_to_num(ratios), measured))
        means = sums / np.where(counts > 0, counts, np.nan)
        return Quality(
            verdict="flagged" if flags else "passed" if judged.value >= _LEAST_JUDGED else "incomplete",
            flags=flags,
            unfamiliar_share=unfamiliar,
            stain_on_glass=on_glass,
            brightness_correlation=kept,
            structure_kept=detail,
            map=None if unfamiliar is None else UnfamiliarityMap.of(means, SQUARE * step),
        )

    def _wanted(self, block: Box) -> np.ndarray | None:
        if self._mask is None:
            return None
        cells, points = block.cells(CELL), block.lattice(SPACING)
        return (
            self._mask.reach(block)
            .repeat(CELL // SPACING, 0)
            .repeat(CELL // SPACING, 1)[points.within(cells.scale(CELL // SPACING))]
        )

    def _compare(self, probes: Probes, output: Pixels) -> tuple[Ratio, Correlation, Correlation]:
        before, after = (
            cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32) for image in (probes.source, output)
        )
        broad = [cv2.blur(image, _AROUND) for image in (before, after)]
        inside, glass = (
            cv2.erode(mask.astype(np.uint8), np.ones(_AROUND, np.uint8)) > 0
            for mask in (probes.stained, probes.stained & ~probes.tissue)
        )
        # Within tissue, so that its outline alone does not pass for structure.
        dense = inside & (cv2.blur(probes.tissue.astype(np.float32), _AROUND) > 0.75)
        return (
            Ratio(int((output[glass].min(1) < min(self._glass, 235) - STAINED).sum()), int(glass.sum())),
            Correlation.of(broad[0][inside], broad[1][inside]) if probes.tissue.any() else Correlation(),
            Correlation.of((before - broad[0])[dense], (after - broad[1])[dense]),
        )


def _map_grid(area: Box) -> tuple[Box, int]:
    """The stored map's cells, and the squares along the side of each."""
    squares = Box(0, 0, area.width, area.height).cells(SQUARE)
    step = ceil_div(max(squares.shape), MAP_SIDE)
    return squares.cells(step), step


def _known(value: float, points: float = _LEAST_POINTS) -> float | None:
    return round(float(value), 4) if np.isfinite(value) and points >= _LEAST_POINTS else None
