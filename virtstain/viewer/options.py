"""The viewer's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from virtstain.errors import UsageError
from virtstain.files import StrPath


@dataclass(frozen=True, kw_only=True)
class ViewOptions:
    """Each field is the `view` option of the same name. Those that can be repeated take a list too."""

    source: StrPath | None = None
    virtual: StrPath | Sequence[StrPath] = ()
    real: StrPath | Sequence[StrPath] = ()
    transform: StrPath | Sequence[StrPath] = ()
    slide_mpp: float | None = None
    source_mpp: float | None = None
    virtual_mpp: float | None = None
    real_mpp: float | None = None
    port: int = 0
    """0 takes any free one."""
    browser: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise UsageError(f"--port {self.port} is outside 0 to 65535. Leave it out to get a free one.")
