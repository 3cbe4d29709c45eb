"""Which images are for training, by the names that people give to splits."""

import re
from collections.abc import Sequence

TRAIN, VALIDATION, TEST, OTHER = "train", "validation", "test", "other"
_WORDS = {
    TRAIN: "train(?:ing)?(?:val)?",
    VALIDATION: "val(?:id(?:ate|ation)?)?|dev|tun(?:e|ing)",
    TEST: "test(?:ing)?|eval(?:uation)?|h[eo]ld[ _-]?out",
}
_TOO_COMMON = ("dev", "tune", "tuning", "eval", "evaluation")
_FILLER = r"(?:[\W\d_]|sets?|data|split|images?|imgs?|tiles?|patch(?:es)?|[ie][nx]ternal|final|cohort)*"
_PATTERNS = {split: re.compile(rf"{_FILLER}(?:{words}){_FILLER}[ab]?") for split, words in _WORDS.items()}


def split_named(name: str) -> str | None:
    """`Test Set`, `val2017` and `train_images` name splits; `testis` does not."""
    return next((split for split, pattern in _PATTERNS.items() if pattern.fullmatch(name.lower())), None)


def split_hinted(name: str) -> str | None:
    """By any one of its words, as in `lung_test` or `train_20x`."""
    words = (word for word in re.split(r"[\W\d_]+", name) if word.lower() not in _TOO_COMMON)
    return split_named(name) or next(filter(None, map(split_named, words)), None)


def split_folders(folders: Sequence[Sequence[str]]) -> dict[str, str]:
    """The folders that are splits. One word is enough if a training folder is named in that way too."""
    names = {name for own in folders for name in own}
    find = (
        split_hinted
        if TRAIN in map(split_hinted, names) and TRAIN not in map(split_named, names)
        else split_named
    )
    return {name: split for name in names if (split := find(name))}


def splits_of(folders: Sequence[Sequence[str]]) -> list[str]:
    """For each image, from the folders above it. Beside a training folder, no other folder is training."""
    splits = split_folders(folders)
    found = [[splits[name] for name in own if name in splits] for own in folders]
    unnamed = OTHER if TRAIN in splits.values() else TRAIN
    return [next((s for s in own if s != TRAIN), TRAIN) if own else unnamed for own in found]
