"""Scores of a classifier, and its uncertainty from Monte Carlo dropout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, stdtrit

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


def uncertainty(passes: Floats) -> tuple[Floats, Floats]:
    """Predictive entropy and mutual information of (..., passes, classes), as shares of their maximum."""
    most = np.log(passes.shape[-1])
    entropy = entr(passes.mean(-2)).sum(-1) / most
    return entropy, np.maximum(entropy - entr(passes).sum(-1).mean(-1) / most, 0)


def weighted_accuracy(labels: Integers, predicted: Integers) -> float:
    """The mean recall of the classes that occur, so that a rare class counts as much as a common one."""
    return _mean_recall(np.bincount(labels, labels == predicted), np.bincount(labels))


def retained_accuracy(labels: Integers, predicted: Integers, doubt: Floats, shares: Floats) -> Floats:
    """`weighted_accuracy` of each share of the images, the least doubtful first.

    It is NaN where a class is gone: dropping the hard class would otherwise look like a gain.
    """
    order, classes = np.argsort(doubt, kind="stable"), len(set(labels))
    kept = (order[: max(round(share * len(order)), 1)] for share in shares)
    return np.array(
        [
            weighted_accuracy(labels[k], predicted[k]) if len(set(labels[k])) == classes else np.nan
            for k in kept
        ]
    )


def gain_interval(
    labels: Integers, before: Integers, after: Integers, groups: Integers, comparisons: int = 1
) -> list[float]:
    """An interval for the change in `weighted_accuracy`, from leaving out one group at a time.

    Those of all `comparisons` hold together at 95%. Resampling would give too narrow ones for few groups.
    """
    totals = np.zeros((2, groups.max() + 1, labels.max() + 1))
    np.add.at(totals[0], (groups, labels), (after == labels).astype(float) - (before == labels))
    np.add.at(totals[1], (groups, labels), 1)
    whole, count = totals.sum(1), totals.shape[1]
    others = np.array([_mean_recall(*(whole - own)) for own in totals.swapaxes(0, 1)])
    reach = stdtrit(count - 1, 1 - 0.025 / comparisons) * np.sqrt((count - 1) * others.var())
    return np.clip(_mean_recall(*whole) + reach * np.array((-1, 1)), -1, 1).tolist()


def _mean_recall(right: NDArray[Any], total: NDArray[Any]) -> float:
    return float(np.mean(right[total > 0] / total[total > 0]))
