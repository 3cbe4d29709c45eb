"""Scores of a classifier, and its uncertainty from Monte Carlo dropout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_RESAMPLES = 2000


def uncertainty(passes: Floats) -> tuple[Floats, Floats]:
    """Predictive entropy and mutual information of (..., passes, classes), as shares of their maximum."""
    most = np.log(passes.shape[-1])
    entropy = entr(passes.mean(-2)).sum(-1) / most
    return entropy, np.maximum(entropy - entr(passes).sum(-1).mean(-1) / most, 0)


def weighted_accuracy(labels: Integers, predicted: Integers) -> float:
    """The mean recall of the classes that occur, so that a rare class counts as much as a common one."""
    return _mean_recall(np.bincount(labels, labels == predicted), np.bincount(labels))


def retained_accuracy(labels: Integers, predicted: Integers, doubt: Floats, shares: Floats) -> Floats:
    """`weighted_accuracy` of each share of the images, the least doubtful first."""
    order = np.argsort(doubt, kind="stable")
    kept = (order[: max(round(share * len(order)), 1)] for share in shares)
    return np.array([weighted_accuracy(labels[own], predicted[own]) for own in kept])


def gain_interval(labels: Integers, before: Integers, after: Integers, groups: Integers) -> list[float]:
    """A 95% interval for the change in `weighted_accuracy`, from resampling whole groups."""
    totals = np.zeros((2, groups.max() + 1, labels.max() + 1))
    np.add.at(totals[0], (groups, labels), (after == labels).astype(float) - (before == labels))
    np.add.at(totals[1], (groups, labels), 1)
    chance, count = np.random.default_rng(0), totals.shape[1]
    draws = (np.bincount(chance.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    return np.percentile([_mean_recall(*(times @ totals)) for times in draws], (2.5, 97.5)).tolist()


def _mean_recall(right: NDArray[Any], total: NDArray[Any]) -> float:
    return float(np.mean(right[total > 0] / total[total > 0]))
