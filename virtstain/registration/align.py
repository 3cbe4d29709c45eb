"""From two open slides to a transform."""

import cv2
import numpy as np

from virtstain.errors import RegistrationError
from virtstain.registration.frames import Frame
from virtstain.registration.pieces import Piece, match_pieces
from virtstain.registration.sections import COARSE, Mask, Section, load_sections
from virtstain.registration.transform import GLASS, LEFT_OUT, Labels, Side, Transform, nearest_labels
from virtstain.registration.warp import Points, Scaling
from virtstain.slides.mask import disc
from virtstain.slides.slide import Slide

_SLACK = disc(3)
"""Outlines of serial sections differ by about this much, in coarse cells, without any tissue being lost."""
_FAINT_REACH = disc(16)


def align(fixed: Slide, moving: Slide) -> Transform:
    """Register two serial sections. Unrelated ones are refused."""
    sections = load_sections(fixed, moving)
    pieces, left_out = match_pieces(*sections)
    pieces = sorted(pieces, key=lambda piece: -piece.evidence)[: LEFT_OUT - 1]
    labels = _partners(*sections, pieces, left_out) if pieces else None
    if labels is None or not all(np.isin(side, (GLASS, LEFT_OUT), invert=True).any() for side in labels):
        raise RegistrationError(
            f"{fixed.path} and {moving.path} do not match at any rotation or mirroring. Check that they are "
            f"sections of one block, and their pixel sizes ({fixed.mpp:.3g} and {moving.mpp:.3g} µm)."
        )
    sides = (
        Side(Frame.of(slide, slide.require_mpp()), side, Scaling(scale=COARSE).then(section.to_slide))
        for slide, section, side in zip((fixed, moving), sections, labels, strict=True)
    )
    warps = tuple(piece.fit.warp.between(sections[0].to_slide, sections[1].to_slide) for piece in pieces)
    return Transform(next(sides), next(sides), warps, tuple(piece.evidence for piece in pieces))


def _partners(fixed: Section, moving: Section, pieces: list[Piece], left_out: Mask) -> tuple[Labels, Labels]:
    """Label each side's tissue by its piece. Where two pieces claim one place, the surer one keeps it."""
    owners = np.zeros(fixed.tissue.shape, np.uint8)
    for number, piece in enumerate(pieces, 1):
        owners[piece.region] = number
    owners = nearest_labels(owners)
    here, there = (np.where(side.tissue, LEFT_OUT, GLASS).astype(np.uint8) for side in (fixed, moving))
    claims = np.zeros_like(there)
    near_tissue = cv2.dilate(moving.tissue.astype(np.uint8), _SLACK) > 0
    for number, piece in enumerate(pieces, 1):
        rows, columns = np.nonzero((owners == number) & fixed.tissue & ~left_out)
        targets: Points = piece.fit.warp((np.column_stack((columns, rows)) + 0.5) * COARSE) / COARSE
        inside = ((targets >= 0) & (targets < there.shape[::-1])).all(1)
        rows, columns = rows[inside], columns[inside]
        x, y = targets[inside].astype(int).T
        taken = cv2.erode((claims > 0).astype(np.uint8), _SLACK) > 0
        # Faint tissue, such as fat, may not show at all in the other stain.
        kept = (near_tissue[y, x] | ~fixed.solid[rows, columns]) & ~taken[y, x]
        here[rows[kept], columns[kept]] = number
        reached = np.zeros_like(there)
        reached[y[kept], x[kept]] = 1
        claims[(cv2.morphologyEx(reached, cv2.MORPH_CLOSE, disc(1)) > 0) & (claims == 0)] = number
    if claims.any():
        nearest, near_claim = nearest_labels(claims), cv2.dilate(claims, _SLACK) > 0
        there = np.where(moving.tissue & near_claim | (claims > 0), nearest, there)
        faint = (there == LEFT_OUT) & ~moving.solid & (cv2.dilate(claims, _FAINT_REACH) > 0)
        _forgive_faint(fixed, pieces, np.where(faint, nearest, GLASS), there)
    return here, there


def _forgive_faint(fixed: Section, pieces: list[Piece], faint: Labels, labels: Labels) -> None:
    """Faint tissue beside matched tissue, where the fixed slide covers it, may just not show there.

    `faint` holds the nearest piece's number on such tissue.
    """
    for number, piece in enumerate(pieces, 1):
        rows, columns = np.nonzero(faint == number)
        points = piece.fit.warp.invert((np.column_stack((columns, rows)) + 0.5) * COARSE)
        covered = ((points >= 0) & (points < fixed.picture.shape[1::-1])).all(1)
        labels[rows[covered], columns[covered]] = GLASS
