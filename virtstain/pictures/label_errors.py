"""Where a virtual stain disagrees with its labels."""

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.slides.labels import NEGATIVE, POSITIVE, UNKNOWN, Codes
from virtstain.slides.readers.base import Pixels

_FOUND, _MISSED, _FALSE, _CLEAR, _NOT_SCORED = (
    (70, 70, 70),
    (0, 114, 178),
    (230, 120, 0),
    (215, 215, 215),
    (255, 255, 255),
)


def draw_label_errors(virtual: Pixels, codes: Codes, is_marked: NDArray[np.bool_]) -> Pixels:
    """The virtual stain, and beside it a map of the same area."""
    colours = np.empty((*codes.shape, 3), np.uint8)
    colours[codes == UNKNOWN] = _NOT_SCORED
    colours[codes == POSITIVE] = _MISSED
    colours[codes == NEGATIVE] = _CLEAR
    colours[(codes == POSITIVE) & is_marked] = _FOUND
    colours[(codes == NEGATIVE) & is_marked] = _FALSE
    return np.hstack((virtual, cv2.resize(colours, virtual.shape[1::-1], interpolation=cv2.INTER_NEAREST)))
