"""What can be chosen for an evaluation. This module imports nothing heavy."""

from collections.abc import Callable
from dataclasses import dataclass

from virtstain.errors import UsageError
from virtstain.files import StrPath

OnProgress = Callable[[str, int, int], None]
"""Takes a case's name, and the pixels of its fields done and in all."""

LEAST_FIELD, MOST_FIELD = 32, 8192


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """Each field is the `eval` option of the same name."""

    register: bool = True
    transform: StrPath | None = None
    slide_mpp: float | None = None
    real_mpp: float | None = None
    virtual_mpp: float | None = None
    source_mpp: float | None = None
    chromogens: tuple[str, ...] = ()
    """`dab`, `red` or `#RRGGBB`. By default those that the virtual slide records, else DAB."""
    positive: tuple[str, ...] = ()
    """With labels: the classes or mask values that carry the marker."""
    field_size: int = 1024
    levels: int = 6
    orientations: int = 16
    device: str | None = None

    def __post_init__(self) -> None:
        if self.transform is not None and not self.register:
            raise UsageError("--transform and --no-register contradict each other. Give one.")
        if not LEAST_FIELD <= self.field_size <= MOST_FIELD:
            raise UsageError(f"--field-size {self.field_size} is outside {LEAST_FIELD} to {MOST_FIELD} px.")
        if not 1 <= self.levels <= 10 or not 1 <= self.orientations <= 64:
            raise UsageError("--levels must be 1 to 10, and --orientations 1 to 64.")
