"""Crops of real IHC sections, as amounts of counterstain and chromogen.

The discriminator sees them in the model's own two colours. So it teaches texture, and not one scanner's tint.
"""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.metrics.markers import THRESHOLD
from virtstain.slides.readers.base import Pixels
from virtstain.training.crops import Cutter, find_places, turned
from virtstain.training.marker.augmentation import to_density
from virtstain.training.marker.label_maps import sample_pixels
from virtstain.training.options import Reporter
from virtstain.training.sections import Section
from virtstain.training.shelf import Shelf

_DARK_NUCLEUS = 1.4
"""The amount of counterstain that each section's darkest nuclei are scaled to."""
_CANDIDATES = 12


class RealIhc:
    def __init__(
        self,
        sections: Sequence[Section],
        dyes: NDArray[np.float32],
        size: int,
        shelf: Shelf,
        reporter: Reporter,
    ) -> None:
        self._unmixing, self._shelf = np.linalg.pinv(dyes), shelf
        self._cutter = Cutter(find_places([sections], None, size)[0], shelf, reporter)
        self._levels = cache(self._measure)

    def pixels(self, rng: np.random.Generator, size: int) -> tuple[Section, Pixels]:
        """A crop of tissue as it was scanned. Of several candidates it is often the most stained one."""
        count = _CANDIDATES if rng.random() < 0.7 else 1
        crops = [self._cutter.cut_place(rng, glass_share=0)[:2] for _ in range(count)]
        place, pixels = max(
            crops, key=lambda crop: self._unmixed(crop[1][::4, ::4], 0)[..., 1].clip(0, 1).mean()
        )
        pixels = turned(pixels, int(rng.integers(8)))
        missing = max(size - len(pixels), 0)
        return place.section, np.pad(pixels, ((0, missing), (0, missing), (0, 0)), "reflect")[:size, :size]

    def draw(self, rng: np.random.Generator, size: int) -> NDArray[np.float32]:
        """(size, size, 3): counterstain, chromogen, and the marker map that the chromogen implies."""
        section, pixels = self.pixels(rng, size)
        glass, strength = self._levels(section)
        counterstain, chromogen = cv2.split(self._unmixed(pixels, glass).clip(0))
        positive = cv2.GaussianBlur(chromogen, (0, 0), 3) / (2 * THRESHOLD * np.log(10))
        return np.dstack((counterstain * strength, chromogen, positive.clip(0, 1))).astype(np.float32)

    def _unmixed(self, pixels: Pixels, glass: NDArray[np.float32] | float) -> NDArray[np.float32]:
        return (to_density(pixels) - glass) @ self._unmixing

    def _measure(self, section: Section) -> tuple[NDArray[np.float32], float]:
        """The optical density of its glass, and what its counterstain is multiplied by."""
        pixels = sample_pixels(section, self._shelf)
        glass = np.quantile(to_density(pixels), 0.02, axis=(0, 1)).astype(np.float32)
        darkest = float(np.quantile(self._unmixed(pixels, glass)[..., 0], 0.99))
        return glass, _DARK_NUCLEUS / max(darkest, 0.4)
