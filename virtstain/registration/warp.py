"""A smooth map of the plane. Points are x, y, and pixel 0, 0 covers the square from 0, 0 to 1, 1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.geometry import Box

Points = NDArray[np.float64]
"""Any shape that ends in x, y."""
Matrix = NDArray[np.float64]
"""A 2 x 3 affine map."""
_CLOSE = 1e-3


def apply(matrix: Matrix, points: Points) -> Points:
    return points @ matrix[:, :2].T + matrix[:, 2]


def lattice(origin: Points | tuple[float, float], spacing: float, shape: tuple[int, ...]) -> Points:
    """(rows, columns, 2) evenly spaced points."""
    return np.indices(shape[:2])[::-1].transpose(1, 2, 0) * float(spacing) + origin


def dense_map(mapping: Callable[[Points], Points], box: Box, spacing: int) -> NDArray[np.float32]:
    """For `cv2.remap`: the array index that each pixel of `box` maps to, exact every `spacing` pixels."""
    return spread(mapping(nodes_of(box, spacing)), box, spacing)


def nodes_of(box: Box, spacing: int) -> Points:
    nodes = box.cells(spacing).grow(1)
    return lattice(((nodes.x + 0.5) * spacing, (nodes.y + 0.5) * spacing), spacing, nodes.shape)


def spread(mapped: Points, box: Box, spacing: int) -> NDArray[np.float32]:
    """`dense_map`, from where `nodes_of` went."""
    covered = box.cells(spacing).grow(1).scale(spacing)
    return np.asarray(cv2.resize((mapped - 0.5).astype(np.float32), covered.shape[::-1])[box.within(covered)])


@dataclass(frozen=True)
class Scaling:
    """`origin + p * scale`: how one pixel grid lies in another."""

    x: float = 0
    y: float = 0
    scale: float = 1

    def __call__(self, points: Points) -> Points:
        return points * self.scale + (self.x, self.y)

    @property
    def inverse(self) -> Scaling:
        return Scaling(-self.x / self.scale, -self.y / self.scale, 1 / self.scale)

    def then(self, outer: Scaling) -> Scaling:
        return Scaling(
            outer.x + self.x * outer.scale, outer.y + self.y * outer.scale, self.scale * outer.scale
        )


@dataclass(frozen=True)
class Warp:
    """An affine map plus offsets, which are bilinear between the nodes of `grid` and constant beyond them."""

    affine: Matrix
    grid: Scaling = Scaling()
    """From a node's column and row to its position."""
    offsets: Points = field(default_factory=lambda: np.zeros((2, 2, 2)))

    @classmethod
    def through(cls, affine: Matrix, grid: Scaling, targets: Points) -> Warp:
        return cls(affine, grid, targets - apply(affine, grid(lattice((0, 0), 1, targets.shape))))

    def __call__(self, points: Points) -> Points:
        last = np.array(self.offsets.shape[1::-1]) - 1
        position = self.grid.inverse(points).clip(0, last)
        corner = np.minimum(position.astype(np.intp), last - 1)
        share, columns = position - corner, self.offsets.shape[1]
        # As complex numbers, so that one quick gather takes both x and y.
        offsets = np.ascontiguousarray(self.offsets).view(np.complex128).ravel()
        index = corner[..., 1] * columns + corner[..., 0]
        top, bottom = (
            offsets[left] + (offsets[left + 1] - offsets[left]) * share[..., 0]
            for left in (index, index + columns)
        )
        offset = top + (bottom - top) * share[..., 1]
        return apply(self.affine, points) + np.stack((offset.real, offset.imag), -1)

    def jacobians(self, points: Points) -> NDArray[np.float64]:
        steps = np.eye(2) * self.grid.scale / 4
        return np.stack([self(points + step) - self(points - step) for step in steps], -1) / (2 * steps[0, 0])

    def invert(self, targets: Points) -> Points:
        """The points that map to `targets`."""
        wanted, inverse = targets.reshape(-1, 2), np.linalg.inv(self.affine[:, :2]).T
        start = (wanted - self.affine[:, 2]) @ inverse
        # Where the warp bends little, the affine alone leads there, at a fifth of the cost of Newton's steps.
        points = start.copy()
        for _ in range(10):
            if not (far := np.abs(error := wanted - self(points)).max(1, initial=0) >= _CLOSE).any():
                break
            points += error @ inverse
        else:
            points[far] = self._by_newton(start[far], wanted[far])
        return points.reshape(targets.shape)

    def _by_newton(self, points: Points, targets: Points) -> Points:
        for step in range(60):
            error = targets - self(points)
            if np.abs(error).max(initial=0) < _CLOSE:
                break
            move = np.linalg.solve(self.jacobians(points), error[..., None])[..., 0]
            points = points + move * (1 if 2 < step < 8 else 0.5)
        return points

    def least_area(self) -> float:
        """The smallest area factor anywhere, relative to the affine's. A fold makes it negative."""
        offsets = np.pad(self.offsets, ((1, 1), (1, 1), (0, 0)), "edge") / self.grid.scale
        across, down = (
            np.diff(offsets, axis=1) + self.affine[:, 0],
            np.diff(offsets, axis=0) + self.affine[:, 1],
        )
        corners = [
            a[..., 0] * d[..., 1] - a[..., 1] * d[..., 0]
            for a in (across[:-1], across[1:])
            for d in (down[:, :-1], down[:, 1:])
        ]
        return float((np.array(corners) / np.linalg.det(self.affine[:, :2])).min())

    def between(self, source: Scaling, target: Scaling) -> Warp:
        """The same map in other coordinates: `source` and `target` lead from the present ones to them."""
        linear = self.affine[:, :2] * target.scale / source.scale
        shift = target(apply(self.affine, source.inverse(np.zeros(2))))
        affine = np.column_stack((linear, shift))
        return replace(self, affine=affine, grid=self.grid.then(source), offsets=self.offsets * target.scale)
