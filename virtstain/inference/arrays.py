"""Staining pixels in memory, with the same arithmetic as a slide."""

import numpy as np

from virtstain.geometry import Box
from virtstain.inference.engine import assemble
from virtstain.inference.options import InferOptions
from virtstain.inference.stainers import make_stainer
from virtstain.modelstore.model import Model
from virtstain.nets.devices import running_on
from virtstain.nets.kernels import Target
from virtstain.slides.readers.base import Pixels
from virtstain.slides.readers.memory import MemoryReader
from virtstain.slides.slide import Slide
from virtstain.slides.view import in_pieces
from virtstain.slides.writers.container import TILE


class ArrayStainer:
    def __init__(self, model: Model, target: Target) -> None:
        self._stainer = make_stainer(model, target, InferOptions())

    def __call__(self, pixels: Pixels, context: int = 0) -> Pixels:
        """`pixels` are at the model's scale. `context` of them on each side are seen but not stained."""
        slide = Slide(MemoryReader(pixels), self._stainer.model.card.mpp)
        self._stainer.begin(slide, slide.scaled(1))
        with running_on(self._stainer.target):
            return in_pieces(slide.bounds.grow(-context), TILE, self._stain)

    def _stain(self, box: Box) -> Pixels:
        cores = self._stainer.plan(box, None)
        results = [result for window in self._stainer.read(cores) for result in self._stainer.run(window)]
        return assemble(box, results, np.empty((*box.shape, 3), np.uint8))
