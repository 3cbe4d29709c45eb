"""Choosing a reader by a file's content. Each reader's library is imported only when it is needed."""

from pathlib import Path

from PIL import UnidentifiedImageError

from virtstain.errors import SlideError
from virtstain.slides.readers.base import Reader
from virtstain.slides.readers.plain import PlainReader
from virtstain.slides.readers.vendor import VendorReader, vendor_of

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_reader(path: Path) -> Reader:
    if not path.exists():
        raise SlideError(f"{path} does not exist. Check the path.")
    try:
        return _open_folder(path) if path.is_dir() else _open_file(path)
    except SlideError:
        raise
    except UnidentifiedImageError as error:
        raise SlideError(
            f"{path} is not a slide or an image. virtstain reads what OpenSlide reads, TIFF, OME-TIFF, "
            "OME-Zarr, PNG and JPEG; convert other formats to OME-TIFF."
        ) from error
    except PermissionError as error:
        raise SlideError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    except Exception as error:  # a damaged header can make a parser raise anything
        raise SlideError(
            f"{path} is damaged, truncated or of a kind that is not supported ({error}). "
            "Copy or export it again."
        ) from error


def is_zarr(folder: Path) -> bool:
    return any((folder / name).exists() for name in (".zgroup", "zarr.json"))


def _open_folder(path: Path) -> Reader:
    if not is_zarr(path):
        raise SlideError(f"{path} is a folder, but no OME-Zarr image. Name a slide file in it.")
    from virtstain.slides.readers.ome_zarr import ZarrReader

    return ZarrReader(path)


def _open_file(path: Path) -> Reader:
    if not path.is_file() or not path.stat().st_size:
        raise SlideError(f"{path} is empty. Copy the slide again.")
    with path.open("rb") as stream:
        start = stream.read(132)
    vendor = vendor_of(path)
    if vendor not in (None, "aperio", "generic-tiff"):
        return VendorReader(path)
    if start[:4] in _TIFF_MAGIC:
        from virtstain.slides.readers.tiff import TiffReader

        return TiffReader(path)
    if start[128:] == b"DICM":
        raise SlideError(f"{path} is DICOM, but damaged or no whole-slide image. Copy or export it again.")
    if path.suffix.lower() == ".mrxs":
        # An .mrxs file is itself a JPEG thumbnail, which must not pass for the slide.
        raise SlideError(f"{path} needs its data folder, {path.with_suffix('')}, beside it. Copy that too.")
    return PlainReader(path)
