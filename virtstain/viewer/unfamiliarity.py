"""The unfamiliarity overlay's colours."""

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
