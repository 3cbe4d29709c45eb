"""The stiff field of shifts that a grid of patches supports."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from virtstain.registration.patches import RADIUS, Matches
from virtstain.registration.warp import Points

STIFFNESS = 3.0
"""Bending against the pull of an average patch. A dense flow would forge scores;
this cannot follow one patch."""
_SHARPNESS = 15.0
"""How much likelier a shift is, as a logarithm, for each unit of correlation."""
_DECAY = 0.003
"""Brings the field to rest far from any patch."""
_REACHES = (5, 4, 3, 2.5, 2, 1.5, 1.5, 1.2, 1.2, 1.2)


def smooth_shifts(matches: Matches) -> Points:
    """A shift for every node, in pixels of the matches' scale.

    Each patch picks its best shift near the field, and the field is fitted to the picks. The neighbourhood
    narrows each round, so a patch on a straight edge or with a false peak does not pull.
    """
    used, peaks = matches.used, matches.scores.max((1, 2))
    likelihood = np.exp(_SHARPNESS * (matches.scores - peaks[:, None, None]))
    weights = np.zeros(used.shape)
    weights[used] = peaks.clip(0.05)
    weights /= weights[used].mean()
    system = sparse.csc_array(STIFFNESS * _bending(used.shape) + sparse.diags_array(weights.ravel() + _DECAY))
    solve = splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve
    options = np.arange(-RADIUS, RADIUS + 1, dtype=np.float32)
    shifts, picks = np.zeros((*used.shape, 2)), np.zeros((*used.shape, 2))
    for reach in _REACHES:
        prior = np.exp(-0.5 * ((options - shifts[used][..., None].astype(np.float32)) / reach) ** 2)
        across = (prior[:, 1, None] @ likelihood)[:, 0] * prior[:, 0] + 1e-30
        down = (likelihood @ prior[:, 0, :, None])[..., 0] * prior[:, 1] + 1e-30
        picks[used] = np.column_stack(
            [(shares * options).sum(1) / shares.sum(1) for shares in (across, down)]
        )
        shifts = solve((picks * weights[..., None]).reshape(-1, 2)).reshape(shifts.shape)
    return shifts


def _bending(shape: tuple[int, ...]) -> sparse.sparray:
    """The thin-plate energy of a field on a grid, as a quadratic form."""

    def energy(length: int, order: int) -> sparse.sparray:
        differences = sparse.csr_array(np.diff(np.eye(length), order, axis=0))
        return differences.T @ differences

    rows, columns = shape
    return sum(
        weight * sparse.kron(energy(rows, n), energy(columns, 2 - n)) for n, weight in enumerate((1, 2, 1))
    )
