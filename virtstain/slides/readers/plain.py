"""PNG, JPEG and other plain images. They are decoded whole, on first use."""

import re
import threading
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, ImageOps

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.readers.base import MAX_DECODED_PIXELS, Level, Pixels, PixelSize, Reader, over_white

_FORMATS = ("PNG", "JPEG", "JPEG2000", "WEBP", "BMP", "GIF", "PPM")
_BEST_DEFLATE = 1032
_LOST_DATA = re.compile(
    r"premature end|bad Huffman|instead of RST|\d{3,} extraneous bytes before marker 0xd[0-7]", re.IGNORECASE
)
_pillow_limit = threading.Lock()


def open_image(path: Path) -> ImageFile.ImageFile:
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


def open_whole(path: Path) -> Image.Image:
    """Like `open_image`, after the checks that Pillow leaves out: it fills in damaged pixels silently."""
    with open_image(path) as image:
        if image.format == "PNG":
            if image.width * image.height > 8 * _BEST_DEFLATE * path.stat().st_size:
                raise ValueError(f"it is too short for {image.width} x {image.height} px")
            try:
                image.verify()
            except SyntaxError as error:
                raise ValueError("a checksum does not match") from error
        elif image.format in ("JPEG", "MPO"):
            try:
                simplejpeg.decode_jpeg(path.read_bytes(), "GRAY", min_width=1, min_height=1)
            except ValueError as error:
                if _LOST_DATA.search(str(error)):  # cameras' harmless quirks are errors to it too
                    raise
    return open_image(path)


class PlainReader(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._pixels: Pixels | None = None
        self._lock = threading.Lock()
        with open_image(path) as image:
            if image.mode.startswith(("I", "F")):
                raise self.not_brightfield("a 1-channel 16- or 32-bit image (greyscale)")
            if image.format == "PNG" and any(";16" in str(tile[3]) for tile in image.tile):
                raise self.not_brightfield("a 16-bit image")  # whose white may lie anywhere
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
            with open_whole(self.path) as image:
                if self._turn != 1:
                    ImageOps.exif_transpose(image, in_place=True)
                if image.has_transparency_data:
                    return over_white(np.asarray(image.convert("RGBA")))
                return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        except Exception as error:  # a damaged file can make a decoder raise anything
            raise SlideError(f"{self.path} cannot be decoded: {error}. Copy or export it again.") from error

    def close(self) -> None:
        self._pixels = None
