"""Matching a section piece by piece, where its fragments moved or bent separately."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage
from skimage.morphology import h_maxima
from skimage.segmentation import watershed

from virtstain.registration.fitting import CHANCE, CONVINCING, Fit, Fitter
from virtstain.registration.search import poses
from virtstain.registration.sections import COARSE, Mask, Section, extent_of
from virtstain.registration.warp import Matrix, Warp, apply

SCALES = (1.0, 0.82, 1.22)
"""Sections shrink and stretch, and pixel sizes are sometimes guessed."""
_POSES = 4
_LEAST_CELLS = 700
"""A smaller fragment has too few patches to be told from chance. It goes with its neighbours."""
_NECK = 1.35
"""Tissue is cut where it is this many times narrower than on both sides."""
_NEARBY, _ANYWHERE = 2.2, CONVINCING + 1
"""The evidence that a fragment needs: little where its neighbours say it should be, much after a search."""
_ABSENT = 1.2
"""Below this evidence, a large fragment has no partner where the warp puts it."""
_FIRST_TRIES = 8


@dataclass
class Piece:
    region: Mask
    fit: Fit

    @property
    def evidence(self) -> float:
        return self.fit.evidence(self.region)


def match_pieces(fixed: Section, moving: Section) -> tuple[list[Piece], Mask]:
    """The convincing pieces, which do not overlap, and the fixed section's tissue that has no partner."""
    search = poses(fixed, moving, fixed.tissue, SCALES, _POSES + 2)
    whole = Piece(fixed.tissue, Fitter(fixed, moving, fixed.tissue).best(search))
    fragments = _fragments(fixed.solid)
    anchor = whole if whole.evidence >= CONVINCING else _first_match(fixed, moving, fragments)
    if anchor is None:
        return [], fixed.tissue

    pieces, left_out = [], np.zeros_like(fixed.tissue)
    for region in fragments if len(fragments) > 1 or anchor is not whole else ():
        inherited = Piece(region, anchor.fit).evidence if anchor is whole else 0
        own = (
            anchor if region is anchor.region else _own_fit(fixed, moving, region, anchor.fit.warp, inherited)
        )
        if own is not None:
            pieces.append(own)
        elif anchor is not whole or (inherited < _ABSENT and region.sum() >= 4 * _LEAST_CELLS):
            left_out |= region
    if anchor is whole:
        rest = Piece(
            ~np.any([left_out, *(piece.region for piece in pieces)], axis=0) & fixed.tissue, whole.fit
        )
        # If only scraps and glass are left, each goes with the nearest piece.
        if not pieces or any((rest.region & region).any() for region in fragments):
            pieces.append(rest)

    # A tear leaves no neck: look again wherever a piece's own patches disagree with it.
    for piece in list(pieces):
        for region in _doubtful(piece, fixed.solid):
            inherited = max(Piece(region, piece.fit).evidence, CONVINCING)
            if (own := _own_fit(fixed, moving, region, piece.fit.warp, inherited)) is not None:
                piece.region = piece.region & ~region
                pieces.append(own)
    return pieces, left_out


def _first_match(fixed: Section, moving: Section, fragments: list[Mask]) -> Piece | None:
    """For sections that do not match as wholes: one of the larger fragments, found anywhere."""
    # A cut edge has no partner, so the largest is also tried by its texture.
    for region, zoom in [*((r, 1) for r in fragments[:_FIRST_TRIES]), *((r, 2) for r in fragments[:1])]:
        search = poses(fixed, moving, region, SCALES, _POSES, zoom)
        piece = Piece(region, Fitter(fixed, moving, region).best(search))
        if piece.evidence >= _ANYWHERE:
            return piece
    return None


def _own_fit(fixed: Section, moving: Section, region: Mask, anchor: Warp, inherited: float) -> Piece | None:
    """A fit for one region, if it is believable and clearly better than the evidence that it inherits."""
    fitter, expected = Fitter(fixed, moving, region, coarsest_side=64), _affine_over(anchor, region)
    found = [Piece(region, fitter.best([expected]))]
    if max(found[0].evidence, inherited) < 2 * CONVINCING:
        scale = math.sqrt(abs(np.linalg.det(expected[:, :2])))
        found.append(Piece(region, fitter.best(poses(fixed, moving, region, [scale], _POSES))))

    def margin(piece: Piece) -> float:
        change = _affine_over(piece.fit.warp, region) - expected
        centre = np.argwhere(region).mean(0)[::-1] * COARSE
        moved = np.linalg.norm(apply(change, centre)) / max(extent_of(region).shape)
        is_near = moved < 0.4 and np.linalg.norm(change[:, :2], 2) < 0.45
        # A few patches see only the outline. That confirms a fragment where it was expected, but some place
        # in a whole section always matches it, and it is no reason to drop a fit that has evidence.
        by_texture = piece.fit.evidence(region, least_patches=30)
        if inherited >= _NEARBY or not is_near:
            return by_texture - max(_NEARBY if is_near else _ANYWHERE, 1.25 * inherited)
        return piece.evidence - _NEARBY

    best = max(found, key=margin)
    return best if margin(best) >= 0 else None


def _affine_over(warp: Warp, region: Mask) -> Matrix:
    """The rotation, scale and shift nearest to `warp` on `region`."""
    points = (np.argwhere(region)[::7, ::-1] + 0.5) * COARSE
    targets = warp(points)
    left, _, right = np.linalg.svd((targets - targets.mean(0)).T @ (points - points.mean(0)))
    turn = left @ right * math.sqrt(abs(np.linalg.det(warp.affine[:, :2])))
    return np.column_stack((turn, targets.mean(0) - turn @ points.mean(0)))


def _fragments(solid: Mask) -> list[Mask]:
    """Separate bodies of tissue, also where they touch."""
    holes, _ = ndimage.label(~solid)
    filled = solid | (np.bincount(holes.ravel()) < _LEAST_CELLS / 8)[holes]
    depth = ndimage.distance_transform_edt(filled)
    cores, _ = ndimage.label(h_maxima(np.log(depth + 2), math.log(_NECK)), np.ones((3, 3)))
    return _large(watershed(-depth, cores, mask=filled))


def _doubtful(piece: Piece, solid: Mask) -> list[Mask]:
    """Large parts of a piece where agreement is at chance."""
    if len(piece.fit.votes) < 2:
        return []
    step, votes = list(piece.fit.votes.items())[1]
    agreeing, cast = np.zeros((2, *solid.shape), np.float32)
    agreeing[votes.cells(solid)], cast[votes.cells(solid)] = votes.agree, 1
    agreeing, cast = (cv2.GaussianBlur(image, (0, 0), 14 * step / COARSE) for image in (agreeing, cast))
    tissue = piece.region & solid
    regions = _large(ndimage.label(tissue & (agreeing <= 2 * CHANCE * cast))[0])
    return [
        r for r in regions if 0.05 < r.sum() / tissue.sum() < 0.9 and min(extent_of(r).shape) > 12 * COARSE
    ]


def _large(labels: np.ndarray) -> list[Mask]:
    sizes = np.bincount(labels.ravel())
    return [labels == label for label in np.argsort(-sizes) if label and sizes[label] >= _LEAST_CELLS]
