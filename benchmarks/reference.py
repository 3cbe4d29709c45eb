"""CW-SSIM the usual way: from a whole complex steerable pyramid."""

import warnings

import numpy as np
import pyrtools
from scipy.signal import convolve2d


def pyrtools_cw_ssim(a: np.ndarray, b: np.ndarray, levels: int, orientations: int) -> float:
    """Of grey images with even sizes."""
    with warnings.catch_warnings(action="ignore"):
        pyramids = [
            pyrtools.pyramids.SteerablePyramidFreq(
                image.astype(float), levels, orientations - 1, is_complex=True
            )
            for image in (a, b)
        ]
    scores = []
    for orientation in range(orientations):
        p, q = (pyramid.pyr_coeffs[levels - 1, orientation] for pyramid in pyramids)
        cross, energy = (
            convolve2d(x, np.ones((7, 7)), "valid") for x in (p * q.conj(), abs(p) ** 2 + abs(q) ** 2)
        )
        y, x = (np.exp(-((np.arange(n) - (n - 1) / 2) ** 2) / (2 * (len(p) / 4) ** 2)) for n in energy.shape)
        scores.append(np.average(2 * abs(cross) / energy, weights=np.outer(y, x)))
    return float(np.mean(scores))
