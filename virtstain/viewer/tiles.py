"""A pane's tiles. Level `n` has 2**n of the pane's pixels to one of its own."""

from collections.abc import Callable
from functools import cached_property

from virtstain.geometry import Box
from virtstain.registration.resample import warp_box
from virtstain.registration.warp import Scaling
from virtstain.slides.provenance import Colour
from virtstain.slides.readers.base import Pixels
from virtstain.slides.tissue import glass_colour
from virtstain.slides.view import View
from virtstain.viewer.layout import Pane
from virtstain.viewer.pyramid import TILE, FullPyramid, halvings


class Tiles:
    def __init__(self, pane: Pane, warn: Callable[[str], None]) -> None:
        self.pane = pane
        self.levels = halvings(pane.bounds)
        self.pyramid = FullPyramid(pane.member.slide, warn)

    def draw(self, level: int, column: int, row: int) -> Pixels | None:
        """None if there is no such tile. Those at the right and bottom edges are smaller."""
        if level >= len(self.levels):
            return None
        box = Box(column, row, 1, 1).scale(TILE).clip(self.levels[level])
        if not box.area:
            return None
        if (warping := self.pane.warping) is None:
            return self.pyramid.block(level, box)
        view = View.rough(self.pyramid, 2**level, None)
        to_start = Scaling(scale=2**level).then(warping.to_start)
        return warp_box(view, warping.direction, box, to_start, self._glass)

    @cached_property
    def _glass(self) -> Colour:
        smallest = View.rough(self.pyramid, self.pyramid.levels[-1].downsample, None)
        return glass_colour(smallest.read(smallest.bounds))
