"""Choosing which image lends its style to which."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

from virtstain.errors import SlideError
from virtstain.stypath.images import synthetic_name
from virtstain.stypath.samples import Sample, by_class


@dataclass(frozen=True)
class Pair:
    content: Sample
    style: Sample
    number: int
    """Its place among the pairs of its class."""

    @property
    def name(self) -> str:
        return synthetic_name(self.content.name, self.number)


def draw_pairs(
    pool: Sequence[Sample], training: Sequence[Sample], wanted: int, capped: bool, seed: int
) -> list[Pair]:
    """For each class, the first `wanted` pairs drawn from `pool` whose two images are both in `training`.

    Folds that draw from one pool share most of their pairs, and a smaller count is the start of a larger one.
    If `capped`, a class gets no more pairs than it has training images.
    """
    if len({sample.digest for sample in training}) < 2:
        raise SlideError("StyPath needs two different training images, as content and as style. Add more.")
    allowed, classes, pairs = {sample.name for sample in training}, by_class(pool), list[Pair]()
    for label, own in by_class(training).items():
        drawn = _endless(classes[label], pool, random.Random(f"{seed} {label}"))
        usable = (pair for pair in drawn if pair.content.name in allowed and pair.style.name in allowed)
        pairs += islice(usable, min(wanted, len(own)) if capped else wanted)
    return pairs


def _endless(contents: Sequence[Sample], styles: Sequence[Sample], chance: random.Random) -> Iterator[Pair]:
    """Each content has its turn before any has a second. A style is any other image, whatever its label."""
    numbers = count(1)
    while True:
        for content in chance.sample(contents, len(contents)):
            while (style := chance.choice(styles)).digest == content.digest:
                pass
            yield Pair(content, style, next(numbers))
