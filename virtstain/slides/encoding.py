"""Pictures that are no slides, as bytes."""

import io
from typing import Literal

from PIL import Image

from virtstain.slides.readers.base import Pixels


def picture_bytes(pixels: Pixels, kind: Literal["PNG", "JPEG"]) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, kind, compress_level=1, quality=85)
    return encoded.getvalue()
