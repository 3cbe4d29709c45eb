"""Seamless squares of stroma, tumour and lymphocytes, at about 1 µm a pixel."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float32]

SIDE = 1024


class Textures(NamedTuple):
    """Each is (SIDE, SIDE, 2): how much nucleus, and how much cytoplasm or collagen."""

    stroma: Field
    tumour: Field
    lymphoid: Field


def noise(rng: np.random.Generator, sigma_x: float, sigma_y: float | None = None, side: int = SIDE) -> Field:
    """Smooth noise of unit deviation that wraps around."""
    fy, fx = np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)
    blur = np.exp(-2 * np.pi**2 * ((fx * sigma_x) ** 2 + (fy * (sigma_y or sigma_x)) ** 2))
    field = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((side, side))) * blur)
    return ((field - field.mean()) / field.std()).astype(np.float32)


def make_textures(rng: np.random.Generator) -> Textures:
    fibres = 0.42 + 0.22 * noise(rng, 5, 0.7) + 0.1 * noise(rng, 0.7) + 0.06 * noise(rng, 30)
    spindles = _nuclei(rng, spacing=17, length=5.0, width=1.3, tilt=18, keep=0.8)
    round_cells = _nuclei(rng, spacing=46, length=2.4, width=2.2, tilt=90, keep=0.7)
    stroma = np.dstack((np.maximum(0.62 * spindles, 0.8 * round_cells) + 0.03, fibres))

    chromatin = 0.4 + 0.1 * noise(rng, 0.8)
    nuclei = _nuclei(rng, spacing=15, length=5.4, width=4.0, tilt=90, keep=0.85)
    solid = np.clip((2.1 - noise(rng, 7)) * 5, 0, 1)  # the rest is lumina and vacuoles
    cytoplasm = (0.66 + 0.08 * noise(rng, 1) + 0.09 * noise(rng, 5)) * (1 - 0.5 * nuclei)
    tumour = np.dstack((0.17 + nuclei * chromatin, cytoplasm)) * solid[..., None]

    crowded = _nuclei(rng, spacing=8, length=2.6, width=2.3, tilt=90, keep=0.8)
    lymphoid = np.dstack((0.05 + 0.8 * crowded, 0.7 * fibres))
    return Textures(*(layer.clip(0, None).astype(np.float32) for layer in (stroma, tumour, lymphoid)))


def _nuclei(
    rng: np.random.Generator, spacing: int, length: float, width: float, tilt: float, keep: float
) -> Field:
    """Ellipses on a jittered grid, 0 to 1."""
    count, margin = SIDE // spacing, 16
    grid = np.indices((count, count)).reshape(2, -1).T
    centres = ((grid + rng.uniform(0.1, 0.9, grid.shape)) * SIDE / count + margin)[
        rng.random(len(grid)) < keep
    ]
    sizes = rng.uniform(0.7, 1.25, (len(centres), 2)) * (length, width)
    angles, shades = rng.uniform(-tilt, tilt, len(centres)), rng.uniform(160, 255, len(centres))
    canvas = np.zeros((SIDE + 2 * margin,) * 2, np.uint8)
    for centre, size, angle, shade in zip(
        centres.tolist(), (2 * sizes).tolist(), angles, shades, strict=True
    ):
        cv2.ellipse(canvas, (centre, size, angle), (shade,), -1)
    # Fold what was drawn over the edges back in.
    for _ in range(2):
        canvas[margin : 2 * margin] |= canvas[-margin:]
        canvas[-2 * margin : -margin] |= canvas[:margin]
        canvas = canvas[margin:-margin].T
    return np.asarray(cv2.GaussianBlur(canvas.astype(np.float32) / 255, (0, 0), 0.6))
