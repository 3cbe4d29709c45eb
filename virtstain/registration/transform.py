"""How two slides correspond: smooth pieces, and which tissue each one holds on either side."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from virtstain.errors import RegistrationError
from virtstain.registration.frames import Frame
from virtstain.registration.warp import Points, Scaling, Warp
from virtstain.slides.slide import Slide

Labels = NDArray[np.uint8]

GLASS, LEFT_OUT = 0, 255
"""Every other label is a piece's number, from 1."""
STRETCH = (0.7, 1.4)
"""A warp may stretch any direction by this much, against the section as a whole, before nuclei are
deformed."""


@dataclass(frozen=True)
class Side:
    """One slide's part in a transform."""

    frame: Frame
    labels: Labels
    grid: Scaling
    """From the labels' pixels to level 0."""

    @property
    def matched_share(self) -> float:
        """The share of the tissue that has a partner."""
        tissue = self.labels[self.labels != GLASS]
        return float((tissue != LEFT_OUT).mean())

    @property
    def left_out_mm2(self) -> float:
        return float((self.labels == LEFT_OUT).sum() * (self.grid.scale * self.frame.mpp / 1000) ** 2)

    def label_at(self, points: Points) -> Labels:
        return self._look(self.labels, points)

    def piece_at(self, points: Points) -> Labels:
        """The number of the nearest piece."""
        return self._look(self._nearest, points)

    @cached_property
    def _nearest(self) -> Labels:
        return nearest_labels(self.labels)

    def _look(self, labels: Labels, points: Points) -> Labels:
        cells = self.grid.inverse(points).clip(0, np.array(labels.shape[::-1]) - 1).astype(np.intp)
        return labels[cells[..., 1], cells[..., 0]]


def nearest_labels(labels: Labels) -> Labels:
    from scipy import ndimage  # a third of the viewer's start, which mostly has no transform

    unowned = np.isin(labels, (GLASS, LEFT_OUT))
    return labels[tuple(ndimage.distance_transform_edt(unowned, return_distances=False, return_indices=True))]


@dataclass(frozen=True)
class Direction:
    """A transform seen from one side: each piece's map from `start` to `end`."""

    start: Side
    end: Side
    maps: list[Callable[[Points], Points]]

    def __call__(self, points: ArrayLike, pieces: Labels | None = None) -> Points:
        """Map level-0 points, each by the nearest piece unless `pieces` gives their numbers."""
        given = np.asarray(points, np.float64)
        pieces = self.start.piece_at(given) if pieces is None else pieces
        mapped = np.empty_like(given)
        for number in np.unique(pieces):
            mapped[pieces == number] = self.maps[number - 1](given[pieces == number])
        return mapped


@dataclass(frozen=True)
class Transform:
    """Call `to_fixed` or `to_moving` with rows of x, y in level-0 pixels."""

    fixed: Side
    moving: Side
    warps: tuple[Warp, ...]
    """From the fixed slide to the moving one."""
    evidence: tuple[float, ...]

    @property
    def to_moving(self) -> Direction:
        return Direction(self.fixed, self.moving, list(self.warps))

    @property
    def to_fixed(self) -> Direction:
        return Direction(self.moving, self.fixed, [warp.invert for warp in self.warps])

    @cached_property
    def main_warp(self) -> Warp:
        """That of the largest piece."""
        return self.warps[int(np.bincount(self.fixed.labels.ravel())[1 : len(self.warps) + 1].argmax())]

    @property
    def zoom(self) -> float:
        """Pixels of the moving slide to one of the fixed slide."""
        return float(np.sqrt(abs(np.linalg.det(self.main_warp.affine[:, :2]))))

    @property
    def scale(self) -> float:
        """How much larger the fixed section is, by the slides' pixel sizes."""
        return self.fixed.frame.mpp / (self.zoom * self.moving.frame.mpp)

    def faults(self, points: Points) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For points on the moving slide's tissue: which have no partner, and which are distorted."""
        labels, frame = self.moving.label_at(points), self.fixed.frame
        lost, stretched = labels == LEFT_OUT, np.zeros(len(points), bool)
        for number in set(labels.tolist()) - {LEFT_OUT}:
            warp, own = self.warps[number - 1], labels == number
            partners = warp.invert(points[own])
            outside = ((partners < 0) | (partners > (frame.width, frame.height))).any(1)
            lost[own] = outside | (self.fixed.label_at(partners) == LEFT_OUT)
            stretches = np.linalg.svd(warp.jacobians(partners), compute_uv=False) / self.zoom
            stretched[own] = ((stretches < STRETCH[0]) | (stretches > STRETCH[1])).any(1)
        return lost, stretched

    def warnings(self) -> list[str]:
        cases = {
            f"The sections differ in size by a factor of {self.scale:.2f}. Check their pixel sizes.": (
                abs(np.log(self.scale)) > 0.15
            ),
            "Under half of either section's tissue has a partner. Look at the overlay.": (
                max(self.fixed.matched_share, self.moving.matched_share) < 0.5
            ),
        }
        return [message for message, applies in cases.items() if applies]

    def summary(self) -> dict[str, float | bool]:
        """How the moving slide lies, and how much of each slide has a partner."""
        linear = np.linalg.inv(self.main_warp.affine[:, :2])
        mirrored = bool(np.linalg.det(linear) < 0)
        turn = linear * (-1 if mirrored else 1, 1)
        return {
            "pieces": len(self.warps),
            "mirrored": mirrored,
            "rotation_degrees": float(np.degrees(np.arctan2(turn[1, 0] - turn[0, 1], np.trace(turn)))),
            "scale": self.scale,
            "evidence": max(self.evidence),
            "fixed_matched_share": self.fixed.matched_share,
            "moving_matched_share": self.moving.matched_share,
            "fixed_left_out_mm2": self.fixed.left_out_mm2,
            "moving_left_out_mm2": self.moving.left_out_mm2,
        }

    def for_slides(self, fixed: Slide, moving: Slide) -> Transform:
        """The same transform between these slides: those it was made for, or others of the same scans."""
        frames = (
            Frame.of(fixed, self.fixed.frame.mpp_of(fixed)),
            Frame.of(moving, self.moving.frame.mpp_of(moving)),
        )
        source, target = self.fixed.frame.into(frames[0]), self.moving.frame.into(frames[1])
        if source is None or target is None:
            if self.fixed.frame.into(frames[1]) and self.moving.frame.into(frames[0]):
                raise RegistrationError(
                    f"The transform has {fixed.path} as its moving slide, not its fixed one. "
                    "Register the two again, the other way round."
                )
            role, slide = ("fixed", fixed) if source is None else ("moving", moving)
            raise RegistrationError(
                f"The transform was not made with {slide.path} as its {role} slide. Register these slides."
            )
        return Transform(
            Side(frames[0], self.fixed.labels, self.fixed.grid.then(source)),
            Side(frames[1], self.moving.labels, self.moving.grid.then(target)),
            tuple(warp.between(source, target) for warp in self.warps),
            self.evidence,
        )
