"""Output formats and how a path chooses one. This module imports nothing heavy."""

from enum import StrEnum
from pathlib import Path

from virtstain.errors import UsageError


class Format(StrEnum):
    OME_TIFF = "ome.tiff"
    TIFF = "tiff"
    ZARR = "ome.zarr"
    PNG = "png"


class Compression(StrEnum):
    JPEG = "jpeg"
    JPEG_RGB = "jpeg-rgb"
    DEFLATE = "deflate"


_SUFFIXES = {
    ".ome.tiff": Format.OME_TIFF,
    ".ome.tif": Format.OME_TIFF,
    ".ome.zarr": Format.ZARR,
    ".tiff": Format.TIFF,
    ".tif": Format.TIFF,
    ".zarr": Format.ZARR,
    ".png": Format.PNG,
}
_OTHER_IMAGES = (
    ".avif .bif .bmp .btf .czi .dcm .dzi .gif .h5 .heic .isyntax .j2k .jp2 .jpeg .jpg .jxl .mrxs .ndpi .npy "
    ".pdf .ppm .qptiff .scn .svs .svslide .tf2 .tf8 .vms .vmu .vsi .webp"
)
_CHOICES = "Use .ome.tiff, .tiff, .ome.zarr or .png."


def _known_suffix(path: Path) -> str | None:
    return next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), None)


def stem_of(path: Path) -> str:
    """A slide's name without its suffix, double ones included."""
    suffix = _known_suffix(path)
    return path.name[: -len(suffix)] if suffix else path.stem.removesuffix(".ome")


def is_writable(path: Path) -> bool:
    return _known_suffix(path) is not None


def has_image_suffix(path: Path) -> bool:
    return is_writable(path) or path.suffix.lower() in _OTHER_IMAGES.split()


def format_of(path: Path) -> Format:
    suffix = _known_suffix(path)
    if suffix is None:
        raise UsageError(f"{path}: virtstain does not write {path.suffix or 'such'} files. {_CHOICES}")
    return _SUFFIXES[suffix]


def output_for(out: Path, source: Path, chosen: Format | None) -> Path:
    """`out` itself, or the source's name inside it if it has no image suffix."""
    if not has_image_suffix(out):
        return out / f"{stem_of(source)}.{chosen or Format.OME_TIFF}"
    if chosen not in (None, format_of(out)):
        raise UsageError(f"--format {chosen} contradicts the suffix of {out}. Leave --format out.")
    return out


def compression_for(format_: Format, chosen: Compression | None) -> Compression:
    if format_ in (Format.OME_TIFF, Format.TIFF):
        return Compression(chosen or Compression.JPEG)
    if chosen not in (None, Compression.DEFLATE):
        raise UsageError(f"--compression {chosen} is for TIFF; {format_} is always lossless. Leave it out.")
    return Compression.DEFLATE
