"""Telling the slides in a folder from what else lies there."""

import os
import re
from pathlib import Path

from virtstain.errors import SlideError
from virtstain.files import WORK_SUFFIX
from virtstain.slides.readers.choose import is_zarr
from virtstain.slides.readers.vendor import dicom_series
from virtstain.slides.slide import check_mpp
from virtstain.slides.writers.formats import has_image_suffix
from virtstain.tables import Row, name_key

_OUR_PICTURES = (".preview.png", ".overlay.png")
_SIDE_PICTURE = re.compile(
    r"(^|[\W_])(label|macro|thumbnail|thumb|overview|mask)\.(jpe?g|png|bmp)$", re.IGNORECASE
)
_PIXEL_SIZE = re.compile(
    r"(slide_)?(mpp|pixel_?size|(microns?|[uµ\u03bc]m)(_per_|/)(px|pixel))(_x)?(_?[(\[]?([uµ\u03bc]m|micron).*)?"
)


def is_collection(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


def is_our_picture(path: Path) -> bool:
    return path.name.endswith(_OUR_PICTURES)


def is_slide_name(path: Path) -> bool:
    return has_image_suffix(path) and not path.name.startswith(".") and not is_our_picture(path)


def is_side_picture(path: Path) -> bool:
    """A scanner's picture of the label, which can identify the patient, or a mask."""
    return _SIDE_PICTURE.search(path.name) is not None


def slides_under(folder: Path) -> list[Path]:
    """In `folder` and its subfolders, in an order that no file system changes.

    A link to nothing is listed too: it may stand for slides on a share that is not mounted.
    """

    def refuse(error: OSError) -> None:
        raise SlideError(f"{error.filename} cannot be listed: {error.strerror}. Check its permissions.")

    found: list[Path] = []
    seen = {folder.resolve()}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        inner, leaves = (
            [Path(parent, n) for n in sorted(names) if not (n.startswith(".") or n.endswith(WORK_SUFFIX))]
            for names in (folders, files)
        )
        found += [path for path in inner if is_zarr(path)]
        found += [path for path in leaves if is_slide_name(path) or not path.exists() or is_dicom(path)]
        folders[:] = [path.name for path in inner if not is_zarr(path) and path.resolve() not in seen]
        seen.update(path.resolve() for path in inner)
    return sorted(found, key=lambda path: name_key(path.as_posix()))


def is_dicom(path: Path) -> bool:
    """Such files often have no suffix."""
    if has_image_suffix(path):
        return path.suffix.lower() == ".dcm"
    return path.name.upper() != "DICOMDIR" and dicom_series(path) is not None


def is_pixel_size(column: str) -> bool:
    return _PIXEL_SIZE.fullmatch(column) is not None


def pixel_size(row: Row, first: str = "") -> float | None:
    """Of a slide in a table: from the column `first`, else from one with a usual title."""
    column = next((c for c in (first, *filter(is_pixel_size, row.columns)) if row.text(c)), None)
    if column is not None:
        check_mpp(row.number(column), f"{row.where}: {column}")
    return None if column is None else row.number(column)
