"""The checks that every slide gets. Each block leaves a note in the journal, so they survive a resume."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import cv2
import numpy as np
import torch
from pydantic import BaseModel
from skimage.measure import block_reduce

from virtstain.geometry import Box, ceil_div
from virtstain.inference.probes import SPACING, SQUARE, Probes
from virtstain.inference.stainers import Stainer, Window
from virtstain.inference.transfer import Arriving
from virtstain.metrics.familiarity import Cloud
from virtstain.metrics.markers import STAINED
from virtstain.metrics.tally import Correlation, Ratio
from virtstain.nets.architecture import INPUT_FAULTS, InputFault
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.slides.mask import CELL, TissueMask
from virtstain.slides.provenance import MAP_SIDE, Flag, Quality, UnfamiliarityMap
from virtstain.slides.readers.base import Pixels

MOST_UNFAMILIAR, MOST_ON_GLASS, INVERTED, LEAST_STRUCTURE = 0.25, 0.05, -0.2, 0.2
MOST_UNCERTAIN = 0.35
"""A square is doubtful if the marker is uncertain on more of its tissue than this."""
SURE_FAULT = 0.8
"""The probability from which a square counts as another stain, another scale or blurred."""
_LEAST_POINTS, _LEAST_JUDGED = 200, 0.5
_AROUND = (5, 5)
"""Points: 40 px."""


class Square(NamedTuple):
    """A square of tissue, by its place in the block. Each ratio is over its threshold."""

    column: int
    row: int
    unfamiliarity: float
    uncertainty: float
    fault: InputFault | None


class Note(BaseModel):
    x: int
    y: int
    glass: Ratio
    brightness: Correlation
    structure: Correlation
    judged: Ratio
    """The share of the tissue that lies in squares whose familiarity is measured."""
    squares: list[Square]


def quality_bytes(area: Box) -> int:
    """The most that a `Quality` can add to the record of an output of this size."""
    return 700 + 4 * _map_grid(area)[0].area // 3


class Inspector:
    """`note` is safe from many threads."""

    def __init__(self, stainer: Stainer, area: Box, mask: TissueMask | None, glass: float) -> None:
        self._area, self._mask, self._glass, card = area, mask, glass, stainer.model.card
        # Other statistics give other features.
        applies = card.familiarity is not None and stainer.statistics == card.statistics
        self._cloud = card.familiarity.cloud() if applies and card.familiarity else None
        network = stainer.model.generator
        self._input_check = network.input_check if isinstance(network, MarkerNetwork) else None

    def note(self, block: Box, windows: Sequence[Window], results: Sequence[tuple[Box, Arriving]]) -> str:
        probes = Probes.of(block, windows, self._wanted(block), self._glass)
        squares: list[Square] = []
        glass, brightness, structure = Ratio(), Correlation(), Correlation()
        judged = Ratio()
        if probes.stained.any():
            glass, brightness, structure = self._compare(probes, probes.sample(results, Arriving.wait))
            if self._cloud is not None:
                is_tissue, squares = self._judge(probes, results, self._cloud)
                counts = block_reduce(probes.tissue, SQUARE // SPACING, np.sum)
                judged = Ratio(
                    int(counts[is_tissue[: len(counts), : counts.shape[1]]].sum()), int(counts.sum())
                )
        x, y = block.x - self._area.x, block.y - self._area.y
        return Note(
            x=x, y=y, glass=glass, brightness=brightness, structure=structure, judged=judged, squares=squares
        ).model_dump_json()

    def _judge(
        self, probes: Probes, results: Sequence[tuple[Box, Arriving]], cloud: Cloud
    ) -> tuple[np.ndarray, list[Square]]:
        """Which of the block's squares are tissue, and what is found in those."""
        is_tissue, features = probes.features(results)
        unfamiliarity = cloud.ratios(features).astype(float)
        uncertainty = np.zeros(len(features))
        faults: list[InputFault | None] = [None] * len(features)
        if self._input_check is not None:
            uncertainty = probes.uncertain_shares(results)[is_tissue] / MOST_UNCERTAIN
            odds = self._input_check(torch.from_numpy(features)).softmax(1).double().numpy()
            faulty = odds[:, 1:].sum(1) / SURE_FAULT
            # A sure fault is drawn as strongly as tissue that is twice too far from the training tissue.
            unfamiliarity = np.maximum(unfamiliarity, np.where(faulty > 1, 2, faulty))
            causes = odds[:, 1:].argmax(1)
            faults = [INPUT_FAULTS[n] if ratio > 1 else None for n, ratio in zip(causes, faulty, strict=True)]
        rows, columns = np.argwhere(is_tissue).T.tolist()
        return is_tissue, list(
            map(Square, columns, rows, unfamiliarity.round(3), uncertainty.round(3), faults)
        )

    def verdict(self, texts: Iterable[str]) -> Quality:
        notes = sorted(map(Note.model_validate_json, texts), key=lambda note: (note.y, note.x))
        if not notes:
            return Quality(verdict="no-tissue")
        glass, brightness, structure, judged = (
            reduce(add, (getattr(n, name) for n in notes))
            for name in ("glass", "brightness", "structure", "judged")
        )
        grid, step = _map_grid(self._area)
        ratios, tally = np.full(grid.scale(step).shape, np.nan), Counter[str | None]()
        for note in notes:
            for square in note.squares:
                doubt = max(square.unfamiliarity, square.uncertainty)
                ratios[note.y // SQUARE + square.row, note.x // SQUARE + square.column] = doubt
                tally.update(unfamiliar=square.unfamiliarity > 1, uncertain=square.uncertainty > 1)
                tally[square.fault] += 1
        measured = np.isfinite(ratios)
        unfamiliar, uncertain = (
            _known(Ratio(int(tally[name]), int(measured.sum())).value) for name in ("unfamiliar", "uncertain")
        )
        is_painted = self._input_check is not None
        on_glass = _known(glass.value, glass.whole)
        kept = _known(brightness.value, brightness.count)
        # An output of one colour has no correlation, and no structure either.
        detail = _known(abs(np.nan_to_num(structure.value)), structure.count)
        found: dict[Flag, bool] = {
            "unfamiliar": (unfamiliar or 0) > MOST_UNFAMILIAR,
            "stain-on-glass": (on_glass or 0) > MOST_ON_GLASS,
            # A painter can neither invert nor lose structure, but pale epithelium rightly comes out dark.
            "inverted": (kept or 0) < INVERTED and not is_painted,
            "lost-structure": detail is not None and detail < LEAST_STRUCTURE and not is_painted,
        }
        cause = max(INPUT_FAULTS, key=tally.__getitem__)
        found[cause] = sum(tally[fault] for fault in INPUT_FAULTS) > MOST_UNFAMILIAR * measured.sum()
        flags = tuple(flag for flag, applies in found.items() if applies)
        sums, counts = (block_reduce(values, step, np.sum) for values in (np.nan_to_num(ratios), measured))
        means = sums / np.where(counts > 0, counts, np.nan)
        return Quality(
            verdict="flagged" if flags else "passed" if judged.value >= _LEAST_JUDGED else "incomplete",
            flags=flags,
            unfamiliar_share=unfamiliar,
            uncertain_share=uncertain if is_painted else None,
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
