"""One fragment: from a rough pose to an affine, and on to a smooth warp, coarse to fine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from virtstain.registration.patches import Matches, match_patches
from virtstain.registration.sections import COARSE, Mask, Section, extent_of
from virtstain.registration.smoothing import smooth_shifts
from virtstain.registration.warp import Matrix, Points, Warp, apply
from virtstain.threads import ahead

CHANCE = 0.09
"""The share of patches that agree with a warp between unrelated tissues is below this."""
CONVINCING = 4.5
"""The evidence that a match needs."""
LEAST_AREA = 0.3
"""No place is squeezed below this share of its area, so a warp never folds."""
_NOISE = 0.07
"""The share that agrees on unrelated tissue, typically."""
_AGREEMENT = 1.6
"""How near the warp a patch's own choice must be, in pixels of its scale."""


@dataclass(frozen=True)
class Votes:
    """Whether each patch, left free, chose the place that the warp gives it."""

    points: Points
    agree: Mask

    def cells(self, like: Mask) -> tuple[np.ndarray, np.ndarray]:
        """The patches' rows and columns in a coarse mask."""
        x, y = (self.points // COARSE).astype(int).clip(0, np.array(like.shape[::-1]) - 1).T
        return y, x


@dataclass(frozen=True)
class Fit:
    warp: Warp
    votes: dict[int, Votes] = field(default_factory=dict)
    """By scale, from the coarsest."""

    def evidence(self, region: Mask, least_patches: int = 1) -> float:
        """Agreement in `region` above chance, in standard errors, at the best two adjacent scales."""
        counted = [votes.agree[region[votes.cells(region)]] for votes in self.votes.values()]
        # Patches overlap, so very many are not that much surer than a few hundred.
        scores = [
            (v.mean() - CHANCE) * math.sqrt(min(len(v), 400)) / 0.27 if len(v) >= least_patches else 0
            for v in counted
        ]
        return max((float(a + b) / 2 for a, b in pairwise([*scores, 0])), default=0)


@dataclass(frozen=True)
class Fitter:
    fixed: Section
    moving: Section
    fragment: Mask
    coarsest_side: int = 128
    """About how long the fragment is, in pixels, at the first scale."""

    @cached_property
    def steps(self) -> list[int]:
        """Working pixels to one pixel, for each scale from the coarsest."""
        side = min(max(extent_of(self.fragment).shape), max(self.moving.picture.shape))
        return [2**n for n in range(max(round(math.log2(side / self.coarsest_side)), 1), -1, -1)]

    def best(self, poses: Sequence[Matrix]) -> Fit:
        """Follow every pose through two scales, and the best one through the rest."""
        with ahead(lambda pose: self.refine(Fit(Warp(self._affine(pose))), self.steps[:2]), poses) as fits:
            best = max(fits, key=lambda fit: fit.evidence(self.fragment))
        return self.refine(best, self.steps[2:])

    def refine(self, fit: Fit, steps: list[int]) -> Fit:
        """Stops at the first scale where the sections share nothing: going on would only fit noise."""
        warp, votes = fit.warp, dict(fit.votes)
        for step in steps:
            matches = self._match(warp, step)
            if not matches.used.any():
                continue
            shifts = smooth_shifts(matches)
            agree = np.linalg.norm(matches.best_shifts - shifts[matches.used], axis=1) <= _AGREEMENT
            votes[step] = Votes(matches.nodes[matches.used], agree)
            if agree.mean() < _NOISE and step != self.steps[0]:
                break
            warp = _without_folds(warp, matches, shifts)
            if (matches := self._match(warp, step)).used.any():
                warp = _without_folds(warp, matches, smooth_shifts(matches))
        return Fit(warp, votes)

    def _affine(self, pose: Matrix) -> Matrix:
        """Fit the point pairs that patches give, by RANSAC. A fit far from the pose's shape is not taken."""
        affine = pose
        for step in self.steps[:2]:
            matches = self._match(Warp(affine), step)
            points = matches.nodes[matches.used]
            if len(points) >= 12:
                partners = apply(affine, points + matches.best_shifts * step)
                found, inliers = cv2.estimateAffine2D(points, partners, ransacReprojThreshold=2.5 * step)
                if found is not None and inliers.sum() >= max(8, 0.25 * len(points)):
                    change = np.linalg.solve(pose[:, :2], found[:, :2]) - np.eye(2)
                    affine = np.asarray(found, np.float64) if np.linalg.norm(change, 2) < 0.3 else affine
        return affine

    def _match(self, warp: Warp, step: int) -> Matches:
        return match_patches(self.fixed, self.moving, self.fragment, warp, step)


def _without_folds(warp: Warp, matches: Matches, shifts: Points) -> Warp:
    """`warp` after the shifts, or after as much of them as leaves it far from folding."""
    for share in (1, 0.7, 0.4, 0.2):
        moved = Warp.through(warp.affine, matches.grid, warp(matches.nodes + shifts * matches.step * share))
        if moved.least_area() > LEAST_AREA:
            return moved
    return warp
