"""Reading weights that other programs saved, without running any code from the file."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from virtstain.errors import ModelError

_MAX_PACKING = 10
_FOLDER = 0x10
"""The attribute of a zip member for which torch reads nothing, and reports nothing."""


def load_torch_file(path: Path) -> Any:
    """What `torch.save` wrote. Call it inside `reading_weights`."""
    _check_archive(path)
    return torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def reading_weights(path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except zipfile.BadZipFile as error:
        raise ModelError(f"{path} is damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise ModelError(
            f"{path} cannot be read: {error.strerror or error}. Check or copy it again."
        ) from error
    except Exception as error:  # the parsers raise many unrelated types
        raise ModelError(
            f"{path} is not a file of plain weights: it is damaged, or loading it would run code. {remedy}"
        ) from error


def _check_archive(path: Path) -> None:
    """torch reads past its own checksums, so a bad copy would give other weights."""
    if not zipfile.is_zipfile(path):  # from before torch 1.6
        return
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > _MAX_PACKING * path.stat().st_size:
            raise zipfile.BadZipFile("it claims far more than it holds")
        if any(member.external_attr & _FOLDER and member.file_size for member in members):
            raise zipfile.BadZipFile("a tensor is marked as a folder")
        # torch can be told to write no checksums.
        if all(member.CRC for member in members if member.file_size) and (bad := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {bad} does not match")
