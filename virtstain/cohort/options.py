"""What can be chosen for a cohort, beside the options of each slide. This module imports nothing heavy."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from virtstain.errors import UsageError
from virtstain.files import StrPath, digest


@dataclass(frozen=True, kw_only=True)
class CohortOptions:
    """Each field is the `infer` option of the same name."""

    fallback_mpp: float | None = None
    annotations: StrPath | None = None
    """GeoJSON areas to report the marker in: a file for one slide, or a folder of files named like slides."""
    shard: str | None = None
    """`I/N`, with I from 0 to N - 1 or from 1 to N: shard N is shard 0."""
    scheduler: str | None = None

    def __post_init__(self) -> None:
        self.is_in_shard("")

    def is_in_shard(self, key: str) -> bool:
        """By the slide's name alone, so that adding a slide moves no other."""
        if self.shard is None:
            return True
        found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", self.shard)
        if found is None or not 0 <= int(found[1]) <= int(found[2]) > 0:
            raise UsageError(f"--shard {self.shard} is not I/N. For 8 jobs, use 0/8 to 7/8, or 1/8 to 8/8.")
        return int(digest(key), 16) % int(found[2]) == int(found[1]) % int(found[2])


@dataclass(frozen=True)
class CohortProgress:
    """Of the slide `name`, in output pixels; and the slides that are finished, of all."""

    name: str
    done: int
    total: int
    slides_done: int
    slides: int
    message: str = ""
    """What became of it, once it is finished."""


OnCohortProgress = Callable[[CohortProgress], None]
