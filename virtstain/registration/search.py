"""Trying every rotation and mirroring of a fragment against the whole of the other section."""

import math
from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np
from scipy import fft

from virtstain.geometry import Box
from virtstain.registration.patches import cut
from virtstain.registration.sections import COARSE, Mask, Section, extent_of
from virtstain.registration.warp import Matrix, Points
from virtstain.threads import ahead

_DEGREES = 4
_FRAGMENT_SIDE, _SECTION_SIDE = 80, 320
"""The search runs where the fragment is about this many pixels long, and no section is longer than that."""


def poses(
    fixed: Section, moving: Section, fragment: Mask, scales: Sequence[float], count: int, zoom: int = 1
) -> list[Matrix]:
    """The `count` best distinct similarity maps that lay `fragment` of `fixed` on `moving`.

    `zoom` makes the search finer, so that texture counts for more and the outline for less.
    """
    extent = extent_of(fragment)
    lengths = max(extent.shape), max(moving.picture.shape)
    step = round(max(min(lengths) / _FRAGMENT_SIDE, max(lengths) / _SECTION_SIDE, zoom) / zoom)
    features, target = fixed.features(step).mean(2), moving.features(step).mean(2)
    own = cut(fragment.astype(np.float32), Box.of_shape(features.shape), step / COARSE)
    template = features * cv2.dilate(own, np.ones((7, 7), np.uint8))

    centre = np.array((extent.x + extent.width / 2, extent.y + extent.height / 2)) / step
    side = math.ceil(math.hypot(*extent.shape) * max(scales) / step) + 6
    shape = [fft.next_fast_len(n + side, real=True) for n in target.shape]
    spectrum = fft.rfft2(target, shape)

    def turn_fully(variant: tuple[float, int]) -> list[tuple[float, Matrix, Points]]:
        (scale, mirror), found = variant, []
        for angle in np.radians(np.arange(0, 360, _DEGREES)):
            turn = (
                scale
                * np.array(((np.cos(angle), -np.sin(angle)), (np.sin(angle), np.cos(angle))))
                * (mirror, 1)
            )
            shift = side / 2 - 0.5 - turn @ (centre - 0.5)
            turned = cv2.warpAffine(template, np.column_stack((turn, shift)), (side, side))
            _, score, _, peak = cv2.minMaxLoc(fft.irfft2(spectrum * fft.rfft2(turned, shape).conj(), shape))
            found.append((score / scale, turn, (np.array(peak) + side) % shape[::-1] - side / 2))
        return found

    with ahead(turn_fully, product(scales, (1, -1))) as results:
        ranked = sorted((pose for found in results for pose in found), key=lambda pose: -pose[0])
    chosen: list[tuple[Matrix, Points]] = []
    for _, turn, lands in ranked:
        if len(chosen) < count and all(
            np.abs(turn - other).max() > 0.17 or math.dist(lands, place) > side / 4 for other, place in chosen
        ):
            chosen.append((turn, lands))
    return [np.column_stack((turn, (lands - turn @ centre) * step)) for turn, lands in chosen]
