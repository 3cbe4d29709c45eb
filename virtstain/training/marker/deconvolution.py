"""Nuclei and protein in H&E by colour deconvolution, on a scale that the section's own strength sets.

The painter is held near these, so that a dark H&E and a pale one give the same virtual stain.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from virtstain.slides.mask import disc
from virtstain.slides.readers.base import Pixels
from virtstain.training.marker.augmentation import Density, to_density

Fractions = NDArray[np.float32]
"""From 0 to 1."""

_TISSUE_DENSITY = 0.12
"""Of green, above the glass."""
_NUCLEUS_RADIUS = 7
"""In pixels."""


@dataclass(frozen=True)
class Staining:
    """How one section was stained and scanned, in optical densities."""

    glass: Density
    eosin_red: float
    """The red density that comes with a unit of green where there is only eosin."""
    nucleus: float
    """The haematoxylin of a dark nucleus."""
    protein: float
    """The green density of ordinary tissue."""

    @classmethod
    def of(cls, pixels: Pixels) -> "Staining":
        """From a sample of a section's pixels, as (rows, columns, 3)."""
        density = to_density(pixels).reshape(-1, 3)
        brightest = density[density[:, 1] <= np.quantile(density[:, 1], 0.02)]
        glass = np.median(brightest, axis=0)
        if glass[1] > 0.3:  # the sample shows no glass
            glass = np.full(3, 0.08, np.float32)
        density = density - glass
        tissue = density[density[:, 1] > _TISSUE_DENSITY]
        if len(tissue) < 100:
            return cls(glass, eosin_red=0.25, nucleus=0.6, protein=0.5)
        eosin_red = float(np.quantile(tissue[:, 0] / tissue[:, 1], 0.2).clip(0, 0.62))
        protein = float(np.quantile(tissue[:, 1], 0.6))
        darkest = float(np.quantile(tissue[:, 0] - eosin_red * tissue[:, 1], 0.985))
        # The floor keeps a section with few nuclei from having its fibres taken for them.
        return cls(glass, eosin_red, nucleus=max(darkest, 0.25 + 0.35 * protein), protein=protein)

    def separate(self, pixels: Pixels) -> Fractions:
        """(rows, columns, 2): how far each pixel is nucleus, and how dense its protein is."""
        red, green, blue = np.moveaxis(to_density(pixels) - self.glass, 2, 0).copy()
        dyed = _dyed(red, green, blue)
        # Red cells are dark in every channel, but most in blue.
        haematoxylin = red - self.eosin_red * green - 0.4 * (blue - red - 0.1).clip(0)
        haematoxylin = (haematoxylin * dyed / self.nucleus).clip(0, 1.3)
        # Basophilic cytoplasm holds haematoxylin too. A nucleus is what stands out from it.
        soft = cv2.GaussianBlur(haematoxylin, (0, 0), 1)
        lowest = cv2.GaussianBlur(cv2.morphologyEx(soft, cv2.MORPH_OPEN, disc(_NUCLEUS_RADIUS)), (0, 0), 3)
        highest = cv2.GaussianBlur(cv2.dilate(soft, disc(_NUCLEUS_RADIUS)), (0, 0), 5)
        cytoplasm = 0.11 + np.maximum(0.85 * lowest.clip(0, 0.7), 0.25 * highest)
        nucleus = ((haematoxylin - cytoplasm) / (1.1 * (highest - cytoplasm)).clip(0.45)).clip(0, 1)
        # Membranes and granules are kept in relief, or a marked cell would be one flat colour.
        usual = 0.5 * self.protein + 0.5 * cv2.GaussianBlur(green, (0, 0), 10).clip(0.1)
        protein = 1 - np.exp(-0.7 * ((green - 0.03).clip(0) / usual) ** 1.6)
        return np.dstack((nucleus, protein * dyed)).astype(np.float32)


def _dyed(red: Density, green: Density, blue: Density) -> Fractions:
    """1 for haematoxylin and eosin, which absorb green most, and 0 for dark ink and pigment, which do not."""
    purple = green - (red + blue) / 2
    darkness = (red + green + blue) / 3
    dyed = ((purple + 0.03) / (0.14 * darkness.clip(0.01)) - 1.35).clip(0, 1)
    # A scanner smears the tissue's colour into the rim of a blot.
    ink = cv2.GaussianBlur((1 - dyed) * (2 * darkness - 0.5).clip(0, 1), (0, 0), 2)
    return dyed * (1.2 - 5 * ink).clip(0, 1)
