"""Reading a dataset's images, and writing them without what a camera or scanner added."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo

from virtstain import __version__
from virtstain.errors import SlideError
from virtstain.slides.readers.base import Pixels, over_white

LEAST_SIDE, MOST_PIXELS = 16, 80_000_000
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000", "PPM")
_HARMLESS = re.compile(
    r"jfif.*|adobe.*|progressi(ve|on)|dpi|aspect|gamma|srgb|chromaticity|transparency|interlace|compression"
)
"""What Pillow finds in a file that describes only its pixels."""
_SYNTHETIC = re.compile(r"\.stypath-\d+\.png$", re.IGNORECASE)


class Unreadable(SlideError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} {reason}.")
        self.reason = reason


class Synthetic(Unreadable):
    """No original, whatever it is called."""


def read_image(path: Path) -> Pixels:
    """Upright 8-bit RGB. Grey is repeated, and transparency comes out white."""
    with _opened(path) as image:
        return _pixels(image)


def inspect_image(path: Path) -> tuple[Pixels, bool]:
    """The pixels, and whether the file is known to hold nothing else."""
    with _opened(path) as image:
        image.load()  # a PNG's text can follow its pixels
        if str(image.info.get("Title")).startswith("SYNTHETIC: a StyPath"):
            raise Synthetic(path, "is a StyPath image")
        segments = {name for name, _ in getattr(image, "applist", ())}
        is_bare = (
            image.format in ("PNG", "JPEG", "BMP")
            and all(_HARMLESS.fullmatch(str(key)) for key in image.info)
            and segments <= {"APP0", "APP14"}
            and not getattr(image, "private_chunks", ())
        )
        return _pixels(image), is_bare


def bare_name(name: str) -> str:
    """For an image that is written again from its pixels, which must be lossless."""
    return name if name.lower().endswith((".png", ".tif", ".tiff")) else f"{name}.png"


def synthetic_name(content_name: str, number: int) -> str:
    return f"{content_name.removesuffix(PurePosixPath(content_name).suffix)}.stypath-{number:05}.png"


def is_synthetic(name: str) -> bool:
    return bool(_SYNTHETIC.search(name))


def encode(pixels: Pixels, name: str) -> bytes:
    """Lossless, in the format of `name`. A synthetic image says so inside."""
    encoded, image, text = io.BytesIO(), Image.fromarray(pixels), PngInfo()
    if is_synthetic(name):
        text.add_text("Title", f"SYNTHETIC: a StyPath image by virtstain {__version__}")
    if name.lower().endswith(".png"):
        image.save(encoded, "PNG", pnginfo=text, compress_level=1)
    else:
        image.save(encoded, "TIFF", compression="tiff_adobe_deflate")
    return encoded.getvalue()


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if not path.is_file():
        raise Unreadable(path, "does not exist")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if min(image.size) < LEAST_SIDE:
                raise Unreadable(path, f"has a side under {LEAST_SIDE} px")
            if image.mode.startswith(("I", "F")):
                raise Unreadable(
                    path, "is 16- or 32-bit grey, whose white level is unknown; save it as 8-bit"
                )
            if any(";16" in str(tile[3]) for tile in image.tile) and image.format != "BMP":
                raise Unreadable(path, "is 16-bit, and its white level is unknown; save it as 8-bit")
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise Unreadable(path, "has several pages, as a slide or a stack does; export one image")
            yield image
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(path, f"is over {MOST_PIXELS // 10**6} megapixels; cut it into tiles") from None
    except UnidentifiedImageError:
        raise Unreadable(path, "is not a PNG, JPEG, TIFF or similar image") from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise Unreadable(path, f"cannot be read ({getattr(error, 'strerror', None) or error})") from error


def _pixels(image: Image.Image) -> Pixels:
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        return over_white(np.asarray(image.convert("RGBA")))
    return np.asarray(image.convert("RGB"))
