"""Random changes that leave H&E what it is: another laboratory's colours, another scanner, ink, pigment."""

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.nets.colours import DYES
from virtstain.slides.readers.base import Pixels

Density = NDArray[np.float32]
"""Optical density, as a natural logarithm: (rows, columns, 3)."""
Cover = NDArray[np.float32]

_DENSITY_OF_LEVEL = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
_INKS = (
    (15, 15, 15),  # black
    (60, 55, 50),  # carbon
    (55, 35, 35),
    (30, 30, 40),
    (20, 110, 70),  # green
    (30, 120, 130),  # teal
    (25, 70, 170),  # blue
    (30, 45, 120),  # navy
    (215, 190, 40),  # yellow
    (225, 120, 30),  # orange
    (100, 60, 25),  # melanin
    (150, 105, 40),  # haemosiderin
)


def to_density(pixels: Pixels) -> Density:
    return np.asarray(cv2.LUT(pixels, _DENSITY_OF_LEVEL))


def from_density(density: Density) -> Pixels:
    return np.asarray(cv2.convertScaleAbs(cv2.exp(-density.clip(0)), alpha=256, beta=-1))


def jitter_colours(pixels: Pixels, rng: np.random.Generator, strength: float = 1, gain: float = 1) -> Pixels:
    """The same section as another laboratory might have stained and scanned it (after Tellez et al. 2019).

    `gain` multiplies its optical density.
    """

    def noise(*shape: int) -> NDArray[np.float64]:
        return strength * rng.uniform(-1, 1, shape)

    dyes = np.array(DYES)
    changed = (dyes + 0.13 * noise(3, 3)) * np.exp(0.45 * noise(3, 1))
    saturation = 1 + 0.5 * noise() - 0.1 * strength
    greying = saturation * np.eye(3) + (1 - saturation) / 3
    matrix = np.linalg.inv(dyes) @ changed @ greying * gain * np.exp(0.5 * noise() - 0.08 * strength)
    lamp = 0.06 * noise() + 0.03 * noise(3)
    contrast = np.float32(np.exp(0.25 * noise()))
    density = cv2.LUT(pixels, _DENSITY_OF_LEVEL**contrast)
    return from_density(np.asarray(cv2.transform(density, np.column_stack((matrix.T, lamp)))))


def jitter_optics(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """A little softer or sharper, and sometimes noisy or compressed."""
    soft = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.5, 1.1))
    sharpness = rng.uniform(0, 2)
    pixels = np.asarray(cv2.addWeighted(pixels, sharpness, soft, 1 - sharpness, 0))
    if rng.random() < 0.2:
        grain = rng.standard_normal(pixels.shape, np.float32) * rng.uniform(1, 6)
        pixels = (pixels + grain).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.3:
        pixels = compressed(pixels, int(rng.integers(30, 90)))
    return pixels


def compressed(pixels: Pixels, quality: int) -> Pixels:
    """After saving as a JPEG."""
    _, encoded = cv2.imencode(".jpg", pixels[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, quality))
    return np.ascontiguousarray(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[..., ::-1])


def add_ink(pixels: Pixels, rng: np.random.Generator) -> tuple[Pixels, Cover]:
    """Ink or pigment, from granules to blots. Also how far it hides each pixel, from 0 to 1."""
    size = np.exp(rng.uniform(np.log(2), np.log(90)))
    blots = smooth_noise(pixels.shape[:2], size, rng) + 0.25 * smooth_noise(pixels.shape[:2], 3, rng)
    gathering = smooth_noise(pixels.shape[:2], 64, rng)
    shape = (3 * (blots + 0.6 * gathering - rng.uniform(0.3, 1.5))).clip(0, 1)
    cover = (shape * rng.uniform(0.75, 1)).astype(np.float32)
    colour = (np.array(_INKS[rng.integers(len(_INKS))]) + rng.uniform(-12, 12, 3)).astype(np.uint8)
    ink = _DENSITY_OF_LEVEL[colour] * np.float32(rng.uniform(0.7, 1.3))
    # Ink lies on the tissue and absorbs as well, or it is opaque and takes the tissue's place.
    left = 1 - cover[..., None] * np.float32(rng.uniform(0.3, 1))
    inked = from_density(to_density(pixels) * left + ink * cover[..., None])
    return compressed(inked, 95), cover  # which smears colours, as most scanners' files do


def line_a_lumen(
    pixels: Pixels, lining: Pixels, rng: np.random.Generator
) -> tuple[Pixels, NDArray[np.bool_], NDArray[np.bool_]]:
    """Cut a lumen into `pixels`, and line it thinly with `lining`. Also where the two lie.

    Coarse labels leave out thin layers of cells, so a model would not otherwise learn to find them.
    """
    shape = pixels.shape[:2]
    is_solid = smooth_noise(shape, rng.uniform(50, 160), rng) < rng.uniform(0, 0.8)
    depth = cv2.distanceTransform(is_solid.astype(np.uint8), cv2.DIST_L2, 3)
    depth = depth + 1.2 * smooth_noise(shape, 7, rng) * is_solid
    thickness = np.float32(np.exp(rng.uniform(np.log(6), np.log(28))))
    base, layer = to_density(pixels), to_density(lining)
    # As if both were stained together, or their colours alone would tell them apart.
    layer *= (1.2 * base.mean((0, 1)) / (layer.mean((0, 1)) + 0.01)).clip(0.4, 2.5) ** rng.uniform(0.3, 0.9)
    in_layer, in_tissue = (
        share.clip(0, 1)[..., None] for share in ((thickness - depth) / 2 + 0.5, depth / 1.5)
    )
    density = (base + (layer - base) * in_layer) * in_tissue + 0.05 * (1 - in_tissue)
    return from_density(density), depth < 1, depth < thickness


def smooth_noise(shape: tuple[int, ...], size: float, rng: np.random.Generator) -> Cover:
    """Of about unit deviation, with features of `size` pixels."""
    coarse = rng.standard_normal([int(side / size) + 2 for side in shape], np.float32)
    return np.asarray(cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC))
