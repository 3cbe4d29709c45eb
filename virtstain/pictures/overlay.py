"""Two aligned sections in one picture."""

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.slides.readers.base import Pixels

_LEFT_OUT = (255, 170, 0)


def draw_overlay(fixed: Pixels, moved: Pixels, left_out: NDArray[np.bool_]) -> Pixels:
    """The fixed section is magenta and the moved one green, so that they are dark where they agree."""
    green, magenta = (_stretched(picture) for picture in (fixed, moved))
    overlay = np.dstack((magenta, green, magenta))
    overlay[left_out] = overlay[left_out] // 2 + np.array(_LEFT_OUT, np.uint8) // 2
    return overlay


def _stretched(picture: Pixels) -> Pixels:
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
    shown = grey[grey < 254]
    if not shown.size:
        return np.asarray(grey)
    dark, bright = np.percentile(shown, (1, 90))
    return (255 * ((grey - dark) / max(bright - dark, 1)).clip(0, 1) ** 1.3).astype(np.uint8)
