"""Telling the slides in a folder from what else lies there."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from virtstain.errors import SlideError
from virtstain.files import WORK_SUFFIX
from virtstain.slides.readers.choose import is_zarr
from virtstain.slides.readers.vendor import dicom_series
from virtstain.slides.slide import check_mpp
from virtstain.slides.writers.formats import has_image_suffix
from virtstain.tables import Row, name_key

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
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


def visible_files(folder: Path, is_whole: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """In `folder` and its subfolders. Links are followed, each once. A folder that `is_whole` is one file."""

    def refuse(error: OSError) -> None:
        raise SlideError(f"{error.filename} cannot be listed: {error.strerror}. Check its permissions.")

    seen = {folder.resolve(): folder}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        inner, leaves = (
            [Path(parent, name) for name in sorted(names) if not _is_hidden(name)]
            for names in (folders, files)
        )
        yield from (*leaves, *filter(is_whole, inner))
        folders[:] = [p.name for p in inner if not is_whole(p) and seen.setdefault(p.resolve(), p) is p]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.endswith(WORK_SUFFIX) or name.lower() in _SYSTEM_FILES


def slides_under(folder: Path) -> list[Path]:
    """In `folder` and its subfolders, in an order that no file system changes.

    A link to nothing is listed too: it may stand for slides on a share that is not mounted.
    """
    found = (
        p
        for p in visible_files(folder, is_zarr)
        if is_slide_name(p) or p.is_dir() or not p.exists() or is_dicom(p)
    )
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
