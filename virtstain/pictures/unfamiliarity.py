"""The map of unfamiliar tissue, over a picture of the slide."""

import cv2
import numpy as np

from virtstain.slides.provenance import UnfamiliarityMap
from virtstain.slides.readers.base import Pixels

_RATIOS, _COLOURS = (1, 3), ((255, 176, 0), (160, 0, 120))


def draw_unfamiliarity(picture: Pixels, found: UnfamiliarityMap, width: int) -> Pixels:
    """Familiar tissue is grey, and the rest amber to magenta. `width` is the output's, at level 0."""
    cell = found.cell_px * picture.shape[1] / width
    rows, columns = (((np.arange(n) + 0.5) / cell).astype(int) for n in picture.shape[:2])
    ratios = np.nan_to_num(found.ratios())[
        np.ix_(rows.clip(max=found.rows - 1), columns.clip(max=found.columns - 1))
    ]
    page: Pixels = np.asarray(cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB))
    colours = np.stack(
        [np.interp(ratios[ratios > 1], _RATIOS, channel) for channel in zip(*_COLOURS, strict=True)], -1
    )
    page[ratios > 1] = 0.4 * page[ratios > 1] + 0.6 * colours
    return page
