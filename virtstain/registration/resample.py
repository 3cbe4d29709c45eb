"""Showing one slide in another's frame, a box at a time."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from virtstain.geometry import Box
from virtstain.registration.transform import Direction
from virtstain.registration.warp import Points, Scaling, lattice, nodes_of, spread
from virtstain.slides.provenance import Colour
from virtstain.slides.readers.base import Pixels
from virtstain.slides.view import View

_SPACING = 8
"""The borders between pieces are worked out every so many pixels, and maps half as often."""
_WHITE = (255, 255, 255)


def resample(view: View, mapping: Callable[[Points], Points], box: Box, fill: Colour = _WHITE) -> Pixels:
    """Each pixel of `box` from where `mapping` puts it, in level-0 pixels of the view's slide."""
    if isinstance(mapping, Scaling):
        shift = mapping.then(Scaling(scale=1 / view.downsample))
        if np.allclose(
            (shift.x, shift.y, shift.scale), (round(shift.x), round(shift.y), 1), rtol=0, atol=1e-7
        ):
            return view.read(box.shift(round(shift.x), round(shift.y)))
    mapped = mapping(nodes_of(box, 2 * _SPACING)) / view.downsample
    (left, right), (top, bottom) = ((int(axis.min()), int(axis.max())) for axis in np.moveaxis(mapped, -1, 0))
    needed = Box.from_edges(left, top, right, bottom).grow(4).clip(view.bounds.grow(2))
    if not needed.clip(view.bounds).area:
        return np.full((*box.shape, 3), fill, np.uint8)
    where = spread(mapped - (needed.x, needed.y), box, 2 * _SPACING)
    return np.asarray(cv2.remap(view.read(needed, "edge"), where, None, cv2.INTER_CUBIC, borderValue=fill))


def warp_box(view: View, direction: Direction, box: Box, to_start: Scaling, fill: Colour = _WHITE) -> Pixels:
    """The view of `direction`'s end slide on `box`, whose pixels `to_start` places in the start slide.

    Each piece shows only what is nearest to it on both sides, so no tissue appears twice.
    """
    cells = box.cells(_SPACING)
    covered = cells.scale(_SPACING)
    centres = to_start(lattice((covered.x + _SPACING / 2, covered.y + _SPACING / 2), _SPACING, cells.shape))
    pieces = direction.start.piece_at(centres)
    if len(direction.maps) > 1:
        foreign = direction.end.piece_at(direction(centres, pieces)) != pieces
        pieces[foreign & (direction.start.label_at(centres) != pieces)] = 0

    def through(number: int, points: Points) -> Points:
        return direction.maps[number - 1](to_start(points))

    numbers = np.unique(pieces).tolist()
    if len(numbers) == 1 and numbers[0]:
        return resample(view, partial(through, numbers[0]), box, fill)
    pixels = np.full((*box.shape, 3), fill, np.uint8)
    owners = pieces.repeat(_SPACING, 0).repeat(_SPACING, 1)[box.within(covered)]
    for number in filter(None, numbers):
        owned = (owners == number).astype(np.uint8)
        part = Box(*cv2.boundingRect(owned))
        shown = resample(view, partial(through, number), part.shift(box.x, box.y), fill)
        pixels[part.slices] = cv2.copyTo(shown, owned[part.slices], pixels[part.slices].copy())
    return pixels
