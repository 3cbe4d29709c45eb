"""Which images are for training, by the names that people give to splits."""

import re
from collections.abc import Sequence

TRAIN, VALIDATION, TEST, OTHER = "train", "validation", "test", "other"
_WORDS = {
    TRAIN: "train(?:ing)?(?:val)?",
    VALIDATION: "val(?:id(?:ate|ation)?)?|dev|tun(?:e|ing)",
    TEST: "test(?:ing)?|eval(?:uation)?|h[eo]ld[ _-]?out",
}
_FILLER = r"(?:[\W\d_]|sets?|data|split|images?|imgs?|tiles?|patch(?:es)?|[ie][nx]ternal|final|cohort)*"
_PATTERNS = {split: re.compile(rf"{_FILLER}(?:{words}){_FILLER}[ab]?") for split, words in _WORDS.items()}


def split_named(name: str) -> str | None:
    """`Test Set`, `val2017` and `train_images` name splits; `testis` does not."""
    return next((split for split, pattern in _PATTERNS.items() if pattern.fullmatch(name.lower())), None)


def splits_of(folders: Sequence[Sequence[str]]) -> list[str]:
    """For each image, from the folders above it. Beside a training folder, no other folder is training."""
    found = [[split for split in map(split_named, own) if split] for own in folders]
    unnamed = OTHER if any(TRAIN in splits for splits in found) else TRAIN
    return [next((s for s in splits if s != TRAIN), TRAIN) if splits else unnamed for splits in found]
