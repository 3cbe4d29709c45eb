"""Where the marker is, by colour deconvolution (Ruifrok and Johnston 2001)."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from skimage.color import rgb_from_hed

from virtstain.errors import UsageError
from virtstain.metrics.tally import Correlation, Ratio
from virtstain.slides.provenance import CHROMOGENS, Chromogen
from virtstain.slides.readers.base import Pixels

Amounts = NDArray[np.float32]

THRESHOLD = 0.2
"""The optical density of a chromogen above which a place is positive."""
GRAIN, NEIGHBOURHOOD = 4, 32
"""Positive area is counted in squares of `GRAIN` pixels. Serial sections hold other cells, so correlation is
taken over squares of `NEIGHBOURHOOD`."""
DARKER_THAN_GLASS, STAINED = 8, 35
"""Grey levels below the glass: tissue, and a plain stain."""
GAP = np.ones((25, 25), np.uint8)
"""About 100 px. Smaller gaps in tissue are tissue, and glass within half of it is not judged."""
_NUCLEUS = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class Agreement:
    real_area: Ratio
    virtual_area: Ratio
    dice: Ratio
    correlation: Correlation

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            self.real_area + other.real_area,
            self.virtual_area + other.virtual_area,
            self.dice + other.dice,
            self.correlation + other.correlation,
        )

    def values(self) -> dict[str, float]:
        real, virtual = self.real_area.value, self.virtual_area.value
        return {
            "real_area": real,
            "virtual_area": virtual,
            "dice": self.dice.value,
            # What the same two areas would share if they were placed independently.
            "chance_dice": Ratio(2 * real * virtual, real + virtual).value,
            "correlation": self.correlation.value,
        }


class Unmixer:
    """Separates one or two chromogens from a haematoxylin counterstain."""

    def __init__(self, chromogens: Sequence[Chromogen]) -> None:
        dyes = [rgb_from_hed[0], *map(_density, chromogens)]
        if len(dyes) == 2:
            # A third dye, red or DAB, takes up eosin and other colours that would count as the chromogen.
            others = map(_density, CHROMOGENS.values())
            dyes.append(min(others, key=lambda third: float(np.linalg.cond(_unit([*dyes, third])))))
        if len(dyes) != 3 or np.linalg.cond(_unit(dyes)) > 50:
            raise UsageError(
                "RGB can tell apart haematoxylin and one or two chromogens of clearly other colours, not "
                f"{', '.join(c.name for c in chromogens) or 'none'}. Choose them with --chromogen."
            )
        self.matrix = np.linalg.inv(_unit(dyes))[:, 1 : 1 + len(chromogens)].astype(np.float32)
        """From the optical densities of red, green and blue to those of the chromogens."""

    def __call__(self, pixels: Pixels, glass: float, grain: int = GRAIN) -> Amounts:
        """(rows, columns, chromogens) optical densities, in squares of `grain` pixels."""
        density = np.log10((glass + 1) / np.arange(1, 257).clip(8)).astype(np.float32)
        return (pooled(cv2.LUT(pixels, density), grain) @ self.matrix).clip(0)


def _density(chromogen: Chromogen) -> np.ndarray:
    return -np.log10((np.array(chromogen.rgb) + 1) / 256)


def _unit(dyes: list[np.ndarray]) -> np.ndarray:
    return np.array([dye / max(np.linalg.norm(dye), 1e-9) for dye in dyes])


def pooled(image: np.ndarray, side: int) -> NDArray[np.float32]:
    """Means of squares of about `side` pixels."""
    size = [max(length // side, 1) for length in image.shape[1::-1]]
    return np.asarray(cv2.resize(image.astype(np.float32, copy=False), size, interpolation=cv2.INTER_AREA))


def tissue_in(darkest: np.ndarray, glass: float) -> NDArray[np.bool_]:
    """From the darkest channel of squares of `GRAIN` pixels."""
    stained = (darkest < glass - DARKER_THAN_GLASS).astype(np.uint8)
    return cv2.morphologyEx(cv2.medianBlur(stained, 3), cv2.MORPH_CLOSE, GAP) > 0


def over_whole_cells(amounts: Amounts) -> Amounts:
    """A chromogen's map in squares of `GRAIN` pixels, with gaps of a nucleus's size filled in.

    A cytoplasmic marker leaves the nuclei clear, but labels and marker maps take in the whole cell.
    """
    return np.reshape(
        np.asarray(cv2.morphologyEx(amounts, cv2.MORPH_CLOSE, _NUCLEUS), np.float32), amounts.shape
    )


def correlation(a: Amounts, b: Amounts, tissue: NDArray[np.bool_]) -> Correlation:
    """Of two maps in squares of `GRAIN` pixels, over the neighbourhoods that are mostly tissue."""
    first, second, share = (pooled(image, NEIGHBOURHOOD // GRAIN) for image in (a, b, tissue))
    return Correlation.of(first[share >= 0.5], second[share >= 0.5])


def agreement(real: Amounts, virtual: Amounts, tissue: NDArray[np.bool_]) -> Agreement:
    """Of one chromogen's maps, on the real section's tissue."""
    a, b, area = real[tissue] > THRESHOLD, virtual[tissue] > THRESHOLD, int(tissue.sum())
    dice = Ratio(2 * int((a & b).sum()), int(a.sum() + b.sum()))
    return Agreement(
        Ratio(int(a.sum()), area), Ratio(int(b.sum()), area), dice, correlation(real, virtual, tissue)
    )
