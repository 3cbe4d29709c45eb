"""Telling the slides in a folder from what else lies there."""

import os
from pathlib import Path

from virtstain.files import WORK_SUFFIX
from virtstain.slides.readers.choose import is_zarr
from virtstain.slides.writers.formats import has_image_suffix
from virtstain.tables import name_key

_OUR_PICTURES = (".preview.png", ".overlay.png")


def is_collection(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


def is_slide_name(path: Path) -> bool:
    return has_image_suffix(path) and not path.name.startswith(".") and not path.name.endswith(_OUR_PICTURES)


def slides_under(folder: Path) -> list[Path]:
    """In `folder` and its subfolders, in an order that no file system changes."""
    found: list[Path] = []
    seen = {folder.resolve()}
    for parent, folders, files in os.walk(folder, followlinks=True):
        inner = [
            Path(parent, n) for n in sorted(folders) if not (n.startswith(".") or n.endswith(WORK_SUFFIX))
        ]
        found += [path for path in inner if is_zarr(path)]
        found += [path for name in files if is_slide_name(path := Path(parent, name))]
        folders[:] = [path.name for path in inner if not is_zarr(path) and path.resolve() not in seen]
        seen.update(path.resolve() for path in inner)
    return sorted(found, key=lambda path: name_key(path.as_posix()))
