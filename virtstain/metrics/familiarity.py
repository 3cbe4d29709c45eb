"""How far a piece of tissue lies from a model's training tissue, in the model's own features.

The distance is Mahalanobis's, under probabilistic PCA (Tipping and Bishop 1999).
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Features = NDArray[np.float32]
"""A row for each square of tissue."""

AXES = 32
FOLDS = 5
COVERED = 0.99
"""The share of training squares that lie within the threshold when their own fold is left out."""
LEAST_SQUARES = 40


@dataclass(frozen=True)
class Cloud:
    mean: Features
    scale: Features
    axes: Features
    variances: Features
    """Along each axis, and last along any direction that they leave."""
    threshold: float = 1

    def ratios(self, features: Features) -> Features:
        """Distances over the threshold."""
        standard = (features - self.mean) / self.scale
        along = np.square(np.einsum("nd,kd->nk", standard, self.axes))
        rest = (np.square(standard).sum(1) - along.sum(1)).clip(0)
        squared = (along / self.variances[:-1]).sum(1) + rest / self.variances[-1]
        return np.sqrt(squared / len(self.mean)) / self.threshold


def fit_cloud(features: Features, folds: NDArray[np.int_]) -> Cloud:
    """Squares of one fold are neighbours, or from one patient, so none helps to place another."""
    unseen = [_fit(features[folds != fold]).ratios(features[folds == fold]) for fold in np.unique(folds)]
    return replace(_fit(features), threshold=max(float(np.quantile(np.concatenate(unseen), COVERED)), 1e-6))


def _fit(features: Features) -> Cloud:
    mean, spread = features.mean(0), features.std(0)
    # A feature that never varied must not turn rounding into distance.
    scale = np.maximum(spread, 0.05 * np.median(spread) + 1e-4)
    _, values, axes = np.linalg.svd((features - mean) / scale, full_matrices=False)
    variances, count = values**2 / len(features), max(min(AXES, len(features) // 8, len(mean) // 2), 1)
    rest = variances[count:].sum() / (len(mean) - count)
    return Cloud(mean, scale, axes[:count], np.append(variances[:count], rest).clip(1e-3).astype(np.float32))
