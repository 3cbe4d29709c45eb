"""Matching a grid of patches of one fragment by normalised correlation."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft

from virtstain.geometry import Box
from virtstain.registration.sections import COARSE, Image, Mask, Section, extent_of
from virtstain.registration.warp import Points, Scaling, Warp, dense_map, lattice
from virtstain.threads import ahead, together

STRIDE, PATCH, RADIUS = 12, 24, 8
_BATCH = 256


@dataclass(frozen=True)
class Matches:
    grid: Scaling
    """From a node's column and row to working pixels of the fixed section."""
    used: Mask
    """The nodes that have a patch with something in it, on both sides."""
    scores: Image
    """For each used node, the correlation at every shift up to `RADIUS` along y and x."""
    step: int

    @property
    def nodes(self) -> Points:
        return self.grid(lattice((0, 0), 1, self.used.shape))

    @cached_property
    def best_shifts(self) -> Points:
        """Each patch's own choice, in pixels of this scale."""
        side = 2 * RADIUS + 1
        rows, columns = np.divmod(self.scores.reshape(-1, side * side).argmax(1), side)
        return np.column_stack((columns, rows)) - float(RADIUS)


def match_patches(fixed: Section, moving: Section, fragment: Mask, warp: Warp, step: int) -> Matches:
    """Compare `fragment` with the moving section as `warp` shows it, in pixels of `step` working pixels."""
    cells = extent_of(fragment).cells(step * STRIDE)
    shape = (cells.height + 1, cells.width + 1)
    grid = Scaling(cells.x * step * STRIDE, cells.y * step * STRIDE, step * STRIDE)
    box = cells.scale(STRIDE).grow(PATCH // 2)
    wide = box.grow(RADIUS)

    own = cut(fragment.astype(np.float32), box, step / COARSE)
    near = cv2.dilate(own, np.ones((7, 7), np.uint8))
    first, second = together(
        lambda: cut(fixed.features(step), box, 1) * near[..., None],
        lambda: _warped(moving.features(step), warp, wide, step),
    )
    energy = cv2.boxFilter(
        np.einsum("yxc,yxc->yx", second, second), -1, (PATCH, PATCH), anchor=(0, 0), normalize=False
    )

    templates, windows = _patches(first, PATCH), _patches(second, PATCH + 2 * RADIUS)
    energies = _patches(energy, 2 * RADIUS + 1)[: shape[0], : shape[1]]
    floor = 0.02 * PATCH**2
    used = (_patches(own, PATCH).mean((2, 3)) > 0.2) & (
        _patches(np.einsum("yxc,yxc->yx", first, first), PATCH).sum((2, 3)) > floor
    )
    used &= energies[..., RADIUS, RADIUS] > floor
    rows, columns = np.nonzero(used)

    def correlate(start: int) -> Image:
        at = rows[start : start + _BATCH], columns[start : start + _BATCH]
        template, side, shifts = templates[at], PATCH + 2 * RADIUS, 2 * RADIUS + 1
        template -= template.mean((2, 3), keepdims=True)
        # One axis at a time, which skips the rows that are padding, and those of shifts that are not wanted.
        spectra = fft.rfft2(windows[at]) * fft.fft(fft.rfft(template, side), side, 2).conj()
        products = fft.irfft(fft.ifft(spectra.sum(1), axis=1)[:, :shifts], side)[..., :shifts]
        own = np.einsum("ncyx,ncyx->n", template, template)[:, None, None]
        return products / np.sqrt((own + floor) * (energies[at] + floor))

    with ahead(correlate, range(0, len(rows) or 1, _BATCH)) as scores:
        return Matches(grid, used, np.concatenate(list(scores)), step)


def _patches(image: Image, side: int) -> NDArray[np.float32]:
    return sliding_window_view(image, (side, side), (0, 1))[::STRIDE, ::STRIDE]


def cut(image: Image, box: Box, scale: float) -> Image:
    """`box`, whose pixels are `scale` of the image's; zero outside."""
    to_image = np.array(((scale, 0, (box.x + 0.5) * scale - 0.5), (0, scale, (box.y + 0.5) * scale - 0.5)))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(image, to_image, (box.width, box.height), flags=flags))


def _warped(features: Image, warp: Warp, box: Box, step: int) -> Image:
    where = dense_map(lambda points: warp(points * step) / step, box, 4)
    return np.asarray(cv2.remap(features, where, None, cv2.INTER_LINEAR))
