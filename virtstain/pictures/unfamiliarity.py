"""The map of unfamiliar tissue, in colours."""

import cv2
import numpy as np

from virtstain.slides.provenance import UnfamiliarityMap
from virtstain.slides.readers.base import Pixels

RAMP = {1: (255, 176, 0), 2: (232, 66, 62), 3: (150, 0, 130)}
"""By the ratio to the model's threshold: amber, through red, to deep magenta."""


def overlay_pixels(found: UnfamiliarityMap) -> Pixels:
    """RGBA, a pixel for each square. Familiar tissue and glass are clear."""
    ratios = np.nan_to_num(found.ratios())
    channels = [np.interp(ratios, list(RAMP), stops) for stops in zip(*RAMP.values(), strict=True)]
    return np.dstack([*channels, (ratios > 1) * 255]).round().astype(np.uint8)


def draw_unfamiliarity(picture: Pixels, found: UnfamiliarityMap, width: int) -> Pixels:
    """The map over a grey `picture` of the whole output, which is `width` pixels wide at level 0."""
    cell = found.cell_px * picture.shape[1] / width
    rows, columns = (
        ((np.arange(side) + 0.5) / cell).astype(int).clip(max=cells - 1)
        for side, cells in zip(picture.shape, (found.rows, found.columns), strict=False)
    )
    overlay = overlay_pixels(found).take(rows, 0).take(columns, 1)
    grey = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    tinted = cv2.addWeighted(grey, 0.4, cv2.cvtColor(overlay, cv2.COLOR_RGBA2RGB), 0.6, 0)
    return np.asarray(cv2.copyTo(tinted, overlay[..., 3].copy(), grey))
