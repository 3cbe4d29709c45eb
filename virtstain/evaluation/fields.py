"""Which fields of a case are worth reading, and which are left out."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from virtstain.evaluation.stack import Stack
from virtstain.geometry import Box
from virtstain.registration.transform import GLASS, Transform
from virtstain.registration.warp import Points
from virtstain.slides.mask import CELL
from virtstain.slides.tissue import find_tissue

SPOILT = 0.2
"""A field is left out if more than this share of its tissue has no partner, or is stretched."""
_PROBES, _LEAST_SIDE = 24, 64


def choose_fields(stack: Stack, size: int, least_tissue: float) -> tuple[list[Box], Counter[str]]:
    """Fields that may hold enough of the real section's tissue, and a count of those left out, by reason.

    If every field is left out, as where little more than one overlaps, smaller ones are tried.
    """
    boxes, left_out = _fields_of_size(stack, size, least_tissue)
    size = min(size, max(stack.bounds.shape)) // 2
    return (
        choose_fields(stack, size, least_tissue)
        if left_out and not boxes and size >= _LEAST_SIDE
        else (boxes, left_out)
    )


def _fields_of_size(stack: Stack, size: int, least_tissue: float) -> tuple[list[Box], Counter[str]]:
    boxes, left_out = list(_grid(stack.bounds, size)), Counter[str]()
    if stack.transform is None:
        return boxes if len(boxes) < 2 else _with_tissue(stack, boxes, least_tissue), left_out
    chosen = []
    for box in boxes:
        points = stack.registered.place(_probes(box))
        points = points[stack.transform.moving.label_at(points) != GLASS]
        # The labels are coarse, and miss the faintest tissue: the pixels have the last word.
        if len(points) >= 0.5 * least_tissue * _PROBES**2:
            if fault := _fault(stack.transform, points):
                left_out[fault] += len(points) >= least_tissue * _PROBES**2
            else:
                chosen.append(box)
    return chosen, +left_out


def _grid(bounds: Box, size: int) -> Iterator[Box]:
    """Whole fields from the corner. A rest of half a field or more gets one that ends at the border."""
    if not bounds.area:
        return
    height, width = (min(size, side) for side in bounds.shape)
    for y in range(bounds.y, bounds.bottom - height // 2 + 1, height):
        for x in range(bounds.x, bounds.right - width // 2 + 1, width):
            yield Box(min(x, bounds.right - width), min(y, bounds.bottom - height), width, height)


def _probes(box: Box) -> Points:
    shares = (np.indices((_PROBES, _PROBES)).reshape(2, -1).T + 0.5) / _PROBES
    return shares * (box.width, box.height) + (box.x, box.y)


def _with_tissue(stack: Stack, boxes: list[Box], least_tissue: float) -> list[Box]:
    grid = find_tissue(stack.real.slide, stack.real.view).grid

    def share(box: Box) -> float:
        cells = stack.to_real(_probes(box)) / (stack.real.view.downsample * CELL)
        x, y = cells.astype(int).clip(0, np.array(grid.shape[::-1]) - 1).T
        return float(grid[y, x].mean())

    return [box for box in boxes if share(box) >= 0.5 * least_tissue]


def _fault(transform: Transform, points: Points) -> str | None:
    """`points` are a field's tissue, in the moving slide."""
    lost, stretched = (fault.sum() for fault in transform.faults(points))
    if lost > SPOILT * len(points):
        return "no partner"
    return "distorted" if stretched > SPOILT * len(points) else None
