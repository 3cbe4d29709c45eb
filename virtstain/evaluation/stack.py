"""A case's slides laid over one another, in the level-0 pixels of its first virtual slide.

The real section is the one that is warped. The virtual slides keep their own pixels, so interpolation
neither hides their seams nor counts as their blur.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from virtstain.evaluation.cases import CONTROL, Case
from virtstain.geometry import Box
from virtstain.registration.align import align
from virtstain.registration.frames import ASSUMED_MPP, placed
from virtstain.registration.resample import resample, warp_box
from virtstain.registration.storage import load_transform
from virtstain.registration.transform import Transform
from virtstain.registration.warp import Points, Scaling, lattice
from virtstain.slides.provenance import Colour
from virtstain.slides.readers.base import Pixels
from virtstain.slides.slide import Slide, open_among
from virtstain.slides.tissue import glass_colour, glass_level
from virtstain.slides.view import View


@dataclass(frozen=True)
class Layer:
    slide: Slide
    place: Scaling
    """From the stack's pixels to this slide's level 0."""

    @cached_property
    def view(self) -> View:
        return self.slide.scaled(max(self.place.scale, 1))

    @cached_property
    def glass(self) -> float:
        return glass_level(self.slide.thumbnail)

    @cached_property
    def fill(self) -> Colour:
        return glass_colour(self.slide.thumbnail)

    @property
    def bounds(self) -> Box:
        """What this slide covers of the stack."""
        corners = self.place.inverse(np.array(((0, 0), (self.slide.width, self.slide.height)), float))
        return Box.from_edges(*corners.round().astype(int).ravel().tolist())

    def read(self, box: Box) -> Pixels:
        return resample(self.view, self.place, box)


@dataclass(frozen=True)
class Stack:
    layers: dict[str, Layer]
    """Each model's slide, and last the source under `CONTROL`."""
    real: Layer
    """With a transform, its `place` is only its scale."""
    transform: Transform | None
    mpp: float | None

    @property
    def first(self) -> Layer:
        return next(iter(self.layers.values()))

    @property
    def registered(self) -> Layer:
        """The source if there is one, so that no model influences its own alignment."""
        return self.layers.get(CONTROL, self.first)

    @property
    def bounds(self) -> Box:
        bounds = self.first.bounds
        for layer in self.layers.values():
            bounds = bounds.clip(layer.bounds)
        if self.transform is None:
            return bounds.clip(self.real.bounds)
        # Every piece's idea of where the real slide's frame lies.
        frame = lattice((0, 0), 1 / 8, (9, 9)) * (self.real.slide.width, self.real.slide.height)
        points = self.registered.place.inverse(
            np.reshape([warp(frame) for warp in self.transform.warps], (-1, 2))
        )
        return bounds.clip(
            Box.from_edges(*np.append(points.min(0), points.max(0)).round().astype(int).tolist())
        )

    def to_real(self, points: Points) -> Points:
        return (
            self.transform.to_fixed(self.registered.place(points))
            if self.transform
            else self.real.place(points)
        )

    def read_real(self, box: Box) -> Pixels:
        if self.transform is None:
            return self.real.read(box)
        return warp_box(self.real.view, self.transform.to_fixed, box, self.registered.place, self.real.fill)


@contextmanager
def open_stack(case: Case) -> Iterator[Stack]:
    options = case.options
    inputs = {model: (path, options.virtual_mpp) for model, path in case.virtuals.items()}
    inputs |= {CONTROL: (case.source, options.source_mpp)} if case.source else {}
    with ExitStack() as opened:
        real = opened.enter_context(open_among(case.real, options.real_mpp, options.slide_mpp))
        slides = {
            name: opened.enter_context(open_among(*given, options.slide_mpp))
            for name, given in inputs.items()
        }
        first = next(iter(slides.values()))
        layers = {
            name: Layer(
                slide, placed(first, slide, same_scan=name == CONTROL or slide.provenance is not None)
            )
            for name, slide in slides.items()
        }
        moving, transform = layers.get(CONTROL, Layer(first, Scaling())), None
        if not options.register:
            place = moving.place.then(placed(moving.slide, real, same_scan=False))
            everything = [*layers.values(), Layer(real, place)]
            mpp = _share_pixel_size(everything)
            for layer in everything if mpp is None else ():
                layer.slide.mpp = ASSUMED_MPP / layer.place.scale
        else:
            _share_pixel_size(list(layers.values()))
            if options.transform is None:
                transform = align(real, moving.slide)
            else:
                transform = load_transform(options.transform).for_slides(real, moving.slide)
            mpp = transform.moving.frame.mpp * moving.place.scale
            place = Scaling(scale=moving.place.scale / transform.zoom)
        yield Stack(layers, Layer(real, place), transform, mpp)


def _share_pixel_size(layers: list[Layer]) -> float | None:
    """Give slides that record no pixel size the one that follows from another's. Returns the stack's."""
    mpp = next((layer.slide.mpp * layer.place.scale for layer in layers if layer.slide.mpp), None)
    for layer in layers:
        if layer.slide.mpp is None and mpp is not None:
            layer.slide.mpp = mpp / layer.place.scale
    return mpp
