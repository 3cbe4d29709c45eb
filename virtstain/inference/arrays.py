"""Staining pixels in memory, with the same arithmetic as a slide."""

import numpy as np

from virtstain.geometry import Box
from virtstain.inference.engine import Results, assemble
from virtstain.inference.options import InferOptions
from virtstain.inference.probes import Probes
from virtstain.inference.stainers import Window, make_stainer
from virtstain.metrics.familiarity import Features
from virtstain.modelstore.model import Model
from virtstain.nets.devices import precision_of, running_on
from virtstain.nets.kernels import Target
from virtstain.slides.readers.base import Pixels
from virtstain.slides.readers.memory import MemoryReader
from virtstain.slides.slide import Slide
from virtstain.slides.view import in_pieces
from virtstain.slides.writers.container import TILE


class ArrayStainer:
    def __init__(self, model: Model, target: Target) -> None:
        self._stainer = make_stainer(
            model, InferOptions(device=str(target.device), precision=precision_of(target))
        )

    def __call__(self, pixels: Pixels, context: int = 0) -> Pixels:
        """`pixels` are at the model's scale. `context` of them on each side are seen but not stained."""
        with running_on(self._stainer.target):
            return in_pieces(self._begin(pixels).grow(-context), TILE, self._stain)

    def features(self, pixels: Pixels, context: int, glass: float) -> Features:
        """What the familiarity check sees in each square of tissue. `glass` is the slide's green."""
        with running_on(self._stainer.target):
            box = self._begin(pixels).grow(-context)
            windows, results = self._run(box)
        return Probes.of(box, windows, None, glass).features(results)[1]

    def _begin(self, pixels: Pixels) -> Box:
        slide = Slide(MemoryReader(pixels), self._stainer.model.card.mpp)
        self._stainer.begin(slide, slide.scaled(1))
        return slide.bounds

    def _run(self, box: Box) -> tuple[list[Window], Results]:
        windows = self._stainer.read(self._stainer.plan(box, None))
        return windows, [result for window in windows for result in self._stainer.run(window)]

    def _stain(self, box: Box) -> Pixels:
        return assemble(box, self._run(box)[1], np.empty((*box.shape, 3), np.uint8))
