"""Pictures as bytes."""

import io

from PIL import Image

from virtstain.slides.readers.base import Pixels


def jpeg_bytes(pixels: Pixels) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()
