"""Pictures that are no slides, as bytes."""

from typing import Literal

import cv2

from virtstain.slides.readers.base import Pixels

_TO_BGR = {3: cv2.COLOR_RGB2BGR, 4: cv2.COLOR_RGBA2BGRA}


def picture_bytes(pixels: Pixels, kind: Literal["PNG", "JPEG"]) -> bytes:
    """Of grey, RGB or RGBA pixels."""
    swapped = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, _TO_BGR[pixels.shape[2]])
    # OpenCV's own PNG settings are several times faster than Pillow's fastest.
    settings = [cv2.IMWRITE_JPEG_QUALITY, 85] if kind == "JPEG" else []
    return cv2.imencode(f".{kind.lower()}", swapped, settings)[1].tobytes()
