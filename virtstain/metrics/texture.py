"""Faults that CW-SSIM cannot see: blur, seams, and nuclei lost or invented."""

import cv2
import numpy as np
import pywt
from numpy.typing import NDArray

from virtstain.metrics.tally import Ratio
from virtstain.slides.readers.base import Pixels

DETAIL_SCALES = (2, 4, 8, 16)
"""The period, in pixels, of the finest detail in each wavelet band."""
_SEGMENT, _STEP_CAP = 128, 6
_HUES = np.array(((0.2, 0.2, 0.2), (1, -1, 0), (-0.5, -0.5, 1)))
_BESIDE = (2, 4, 16, 32)
"""The lines that a line is compared with. They share its upsampling pattern and its place in JPEG blocks."""
_NUCLEUS_MICRONS = 2.2
_CLEAR_NUCLEUS, _FAINT_NUCLEUS = 0.035, 0.012


def detail_energies(grey: Pixels) -> list[float]:
    """The energy of Daubechies-2 detail at each of `DETAIL_SCALES`."""
    smooth, energies = grey.astype(np.float32), []
    for _ in DETAIL_SCALES:
        energy = 0.0
        for _ in range(2):
            # Always along rows, which is several times faster. The transform keeps energy, so a detail band
            # need not be split further.
            smooth, detail = pywt.dwt(smooth, "db2")
            smooth, energy = np.asarray(cv2.transpose(smooth)), energy + cv2.norm(detail, cv2.NORM_L2SQR)
        energies.append(energy)
    return energies


def seam_score(pixels: Pixels) -> float:
    """About the share of the field along which one row or column alone steps in colour.

    Along a seam the colour steps the same way for many pixels, while steps in tissue cancel. Steps are
    capped, so that a few strong edges count for little, and hue counts more than the noisier brightness.
    """
    side = min(pixels.shape[:2])
    if side < _SEGMENT:
        return float("nan")
    strongest = max(_strongest_column(np.asarray(image)) for image in (pixels, cv2.transpose(pixels)))
    return strongest * min(side / 1024, 1) ** 0.75  # a short line is more often straight by chance


def _strongest_column(pixels: np.ndarray) -> float:
    steps = cv2.transform(cv2.subtract(pixels[:, 1:], pixels[:, :-1], dtype=cv2.CV_32F), _HUES)
    size = steps.shape[1], len(steps) // _SEGMENT
    means = cv2.resize(steps.clip(-_STEP_CAP, _STEP_CAP, out=steps), size, interpolation=cv2.INTER_AREA)
    strength = np.linalg.norm(means, axis=2) / _STEP_CAP
    beside = np.max([np.roll(strength, side * offset, 1) for offset in _BESIDE for side in (1, -1)], axis=0)
    return float((strength - beside).clip(0).mean(0).max())


def nucleus_response(pixels: Pixels, mpp: float) -> NDArray[np.float32]:
    """High on dark blobs of a nucleus's size, in red: haematoxylin and DAB absorb it, and eosin does not."""
    density = cv2.LUT(
        cv2.extractChannel(pixels, 0), np.log10(256 / np.arange(1, 257).clip(16)).astype(np.float32)
    )
    sigma = max(_NUCLEUS_MICRONS / mpp, 0.8)
    return np.asarray(cv2.GaussianBlur(density, (0, 0), sigma) - cv2.GaussianBlur(density, (0, 0), 2 * sigma))


def nuclei_found_again(first: NDArray[np.float32], second: NDArray[np.float32], mpp: float) -> Ratio:
    """The share of clear nuclei in `first` with at least a faint one at the same place in `second`."""
    near = np.ones((2 * max(round(1.5 / mpp), 1) + 1,) * 2, np.uint8)
    centres = (first > _CLEAR_NUCLEUS) & (first == cv2.dilate(first, near, iterations=2))
    return Ratio(int((cv2.dilate(second, near)[centres] > _FAINT_NUCLEUS).sum()), int(centres.sum()))
