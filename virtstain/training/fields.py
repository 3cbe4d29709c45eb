"""Fixed fields of tissue: choosing them, and staining them as `infer` would."""

from collections.abc import Sequence
from typing import TypeVar

import cv2
import numpy as np

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.inference.arrays import ArrayStainer
from virtstain.metrics.markers import GRAIN
from virtstain.modelstore.model import Model
from virtstain.nets.kernels import Target
from virtstain.slides.readers.base import Pixels
from virtstain.threads import ahead
from virtstain.training.crops import LEAST_TISSUE, Place
from virtstain.training.sections import PLOT, Grid, Section
from virtstain.training.shelf import Shelf

T = TypeVar("T")

CONTEXT = 64


class Fields:
    """Held-out fields, read once, with their surroundings."""

    def __init__(self, places: Sequence[Place], shelf: Shelf) -> None:
        with ahead(lambda place: shelf.read(place.section, place.box.grow(CONTEXT)), places) as results:
            self._seen = list(results)
        self.sources = [pixels[CONTEXT:-CONTEXT, CONTEXT:-CONTEXT] for pixels in self._seen]
        self.tissue = [place.mask(place.section.tissue, GRAIN) for place in places]
        self.compared = [
            tissue & place.mask(place.section.trusted, GRAIN)
            for tissue, place in zip(self.tissue, places, strict=True)
        ]
        paired = all(place.section.partner is not None for place in places)
        self.real = [shelf.read_partner(place.section, place.box) for place in places] if paired else []

    def stain(self, model: Model, target: Target) -> list[Pixels]:
        stainer = ArrayStainer(model, target)
        return [stainer(pixels, CONTEXT) for pixels in self._seen]


def held_out_fields(sections: Sequence[Section], most: int, largest: int = 256) -> list[Place]:
    """Up to `most` fields of held-out tissue that do not overlap, of `largest` px or less."""
    held = [section for section in sections if section.held.any()]
    best: list[Place] = []
    for size in (size for size in (256, 128, 64, 32) if size <= largest):
        fields = [field for section in held for field in grid_fields(section, section.held, size)]
        best = [field for field in fields if field.mask(field.section.trusted, PLOT).mean() >= 0.5] or fields
        if len(best) >= min(8, most):
            break
    if not best:
        where = held[0] if held else sections[0]
        raise SlideError(
            f"{where.scan.entry.path} has no tissue to hold out for validation. Use more tissue."
        )
    return spread(best, most)


def spread(fields: Sequence[T], most: int) -> list[T]:
    """A fixed random choice, in order."""
    return [fields[n] for n in sorted(np.random.default_rng(0).permutation(len(fields))[:most])]


def grid_fields(section: Section, allowed: Grid, size: int) -> list[Place]:
    """Fields of tissue that do not overlap, row by row, wholly on `allowed` squares."""
    around = Box(*cv2.boundingRect(allowed.astype(np.uint8))).scale(PLOT).clip(section.bounds)
    squares = ((box, box.cells(PLOT).slices) for box in around.split(size) if box.area == size**2)
    return [
        Place(section, box)
        for box, under in squares
        if allowed[under].all() and section.tissue[under].mean() >= LEAST_TISSUE
    ]
