"""PNG, JPEG and other plain images. They are decoded whole, on first use."""

import threading
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.readers.base import MAX_DECODED_PIXELS, Level, Pixels, PixelSize, Reader, over_white

_FORMATS = ("PNG", "JPEG", "JPEG2000", "WEBP", "BMP", "GIF", "PPM")
_pillow_limit = threading.Lock()


def open_image(path: Path) -> Image.Image:
    """Open without decoding. Pillow's own size limit is below that of real sections, so ours replaces it."""
    with _pillow_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = Image.open(path, formats=_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    if image.width * image.height > MAX_DECODED_PIXELS:
        image.close()
        raise SlideError(
            f"{path} is {image.width} x {image.height} px, and a plain image is limited to a gigapixel. "
            "Convert it to a tiled TIFF."
        )
    return image


class PlainReader(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._pixels: Pixels | None = None
        self._lock = threading.Lock()
        with open_image(path) as image:
            if image.mode.startswith(("I", "F")):
                raise self.not_brightfield("a 1-channel 16- or 32-bit image (greyscale)")
            self.format = str(image.format)
            self.is_colour = image.mode not in ("1", "L", "LA")
            # Only EXIF that precedes the pixels counts: a PNG would be decoded to look for more.
            self._turn = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
            self.levels = [Level(*(image.size[::-1] if self._turn in (5, 6, 7, 8) else image.size), 1)]
            self.read_provenance(image.info.get("Description"))
            x, y = map(float, image.info.get("dpi", (0, 0)))
            if min(x, y) > 0:
                self.pixel_size = PixelSize.in_unit(1 / x, 1 / y, "inch", f"{x:.0f} dpi in the header")

    def read(self, level: int, box: Box, shrink: int) -> Pixels:
        with self._lock:
            if self._pixels is None:
                self._pixels = self._decode()
            return self._pixels[box.slices].copy()

    def _decode(self) -> Pixels:
        try:
            with open_image(self.path) as image:
                if self._turn != 1:
                    ImageOps.exif_transpose(image, in_place=True)
                if image.has_transparency_data:
                    return over_white(np.asarray(image.convert("RGBA")))
                return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        except (OSError, SyntaxError, ValueError) as error:
            raise SlideError(f"{self.path} cannot be decoded: {error}. Copy or export it again.") from error

    def close(self) -> None:
        self._pixels = None
