"""Which images belong together, and so stay on one side of the split."""

import re
from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix

from virtstain.slides.writers.formats import stem_of
from virtstain.tables import name_key
from virtstain.training.listing import Entry

UNKNOWN = ""
"""The group of tiles whose slide cannot be told."""
_POSITIONS = (
    r"(^|[\W_]+)(x[=_-]?\d+[\W_]*y|r\d+[\W_]*c|row[\W_]*\d+[\W_]*col).*",
    r"((^|[\W_]+)\d+){1,2}$",
    r"\d+$",
)
"""How a tile's name ends, after its slide's. The first that matches is taken."""
_LEAST_FOLDERS = 3
"""Two folders of tiles are more often classes than slides."""


def groups_of(entries: Sequence[Entry], are_tiles: Sequence[bool]) -> list[str]:
    """The patient if it is given, and otherwise the slide."""
    groups: dict[Entry, str] = {}
    for is_tile, naming in ((False, _slides), (True, _tiles)):
        own = [e for e, tile in zip(entries, are_tiles, strict=True) if tile == is_tile and e.patient is None]
        groups |= zip(own, naming(own), strict=True)
    return [name_key(entry.patient or groups[entry]) for entry in entries]


def _subfolder(entry: Entry) -> str:
    inner = entry.path.relative_to(entry.folder).parts[:-1] if entry.folder else ()
    return inner[0] if inner else UNKNOWN


def _slides(entries: Sequence[Entry]) -> list[str]:
    """By subfolder or name; or by their own folder if they share a name, as in case1/he.svs."""
    names = Counter(name_key(stem_of(entry.path)) for entry in entries)
    return [
        _subfolder(e) or (stem_of(e.path) if names[name_key(stem_of(e.path))] == 1 else str(e.path.parent))
        for e in entries
    ]


def _tiles(entries: Sequence[Entry]) -> list[str]:
    """By their names without the position, if those fall into groups; else by subfolder."""
    names = [name_key(stem_of(entry.path)) for entry in entries]
    shared = commonprefix([name[::-1] for name in names])[::-1]  # noqa: RUF071
    label = re.search(r"[\W_]*[a-z]{2,}.*|(?<=\d)[\W_]+$|([\W_]+[1-9]\d*){2}$", shared)
    slides = [_without_position(name.removesuffix(label[0] if label else "")) for name in names]
    if 1 < len(set(slides)) <= len(slides) / 2:
        return slides
    folders = [_subfolder(entry) if entry.folder else entry.path.parent.name for entry in entries]
    return folders if len(set(folders)) >= _LEAST_FOLDERS else [UNKNOWN] * len(entries)


def _without_position(name: str) -> str:
    places = (found for pattern in _POSITIONS if (found := re.search(pattern, name)))
    return next((name[: place.start()] for place in places), name)
