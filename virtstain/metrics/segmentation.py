"""How well a chromogen agrees with labels. The counts add up over pieces and slides."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from virtstain.metrics.markers import DARKER_THAN_GLASS, THRESHOLD, Amounts
from virtstain.metrics.tally import Ratio

_BINS_TO_THRESHOLD, _BINS = 100, 1500


def stained_tissue(pixels: np.ndarray, glass: float) -> NDArray[np.bool_]:
    """Where labels are scored: not on glass, lumens or fat, which outlines take in and no stain marks."""
    return np.asarray(pixels.min(2) < glass - DARKER_THAN_GLASS)


@dataclass(frozen=True)
class LabelCounts:
    """Histograms of a chromogen's optical density: first on negative tissue, then on positive."""

    histograms: NDArray[np.int64] = field(default_factory=lambda: np.zeros((2, _BINS), np.int64))

    @classmethod
    def of(cls, amounts: Amounts, is_positive: NDArray[np.bool_]) -> "LabelCounts":
        bins = np.ceil(amounts * (_BINS_TO_THRESHOLD / THRESHOLD)).clip(0, _BINS - 1).astype(int)
        return cls(
            np.array([np.bincount(bins[is_positive == side], minlength=_BINS) for side in (False, True)])
        )

    def __add__(self, other: "LabelCounts") -> "LabelCounts":
        return LabelCounts(self.histograms + other.histograms)

    @property
    def total(self) -> int:
        return int(self.histograms.sum())

    @property
    def positives(self) -> int:
        return int(self.histograms[1].sum())

    @property
    def error_share(self) -> float:
        """Of all the labelled tissue: what is missed, and what is falsely marked."""
        clear, marked = np.split(self.histograms, [_BINS_TO_THRESHOLD + 1], axis=1)
        return Ratio(int(marked[0].sum() + clear[1].sum()), self.total).value

    def scores(self) -> dict[str, float]:
        """NaN where a score needs a kind of label that is missing."""
        negatives, positives = self.histograms.sum(1).tolist()
        false, true = self.histograms[:, _BINS_TO_THRESHOLD + 1 :].sum(1).tolist()
        on_negative, on_positive = self.histograms.astype(float)
        # The pairs of a positive and a negative place in which the positive is darker. Ties count a half.
        ordered = float(on_positive @ (on_negative.cumsum() - on_negative / 2))
        return {
            "auc": Ratio(ordered, positives * negatives).value,
            "dice": Ratio(2 * true, (positives + true + false) if positives and negatives else 0).value,
            "sensitivity": Ratio(true, positives).value,
            "specificity": Ratio(negatives - false, negatives).value,
        }

    def marking_everything(self) -> "LabelCounts":
        """What a stain that is positive everywhere would give on the same labels."""
        histograms = np.zeros_like(self.histograms)
        histograms[:, -1] = self.histograms.sum(1)
        return LabelCounts(histograms)
