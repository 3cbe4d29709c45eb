"""Every score of one field."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from virtstain.errors import SlideError, UsageError
from virtstain.evaluation.cases import CONTROL
from virtstain.evaluation.options import EvalOptions
from virtstain.evaluation.stack import Stack
from virtstain.geometry import Box
from virtstain.metrics import cwssim, markers, texture
from virtstain.metrics.markers import DARKER_THAN_GLASS, GAP, GRAIN, STAINED, Agreement, Unmixer, pooled
from virtstain.metrics.tally import Correlation, Ratio
from virtstain.registration.frames import ASSUMED_MPP
from virtstain.slides.provenance import Chromogen, parse_chromogen
from virtstain.slides.readers.base import Pixels
from virtstain.slides.slide import Slide

PICTURE_SIDE = 512


@dataclass(frozen=True)
class Scores:
    """One model on one field, or on many."""

    markers: dict[str, Agreement]
    brightness: Correlation
    detail: list[Ratio]
    glass: Ratio
    nuclei_kept: Ratio
    nuclei_real: Ratio

    def __add__(self, other: "Scores") -> "Scores":
        both = {
            name: mine + other.markers[name] for name, mine in self.markers.items() if name in other.markers
        }
        return Scores(
            self.markers | other.markers | both,
            self.brightness + other.brightness,
            [a + b for a, b in zip(self.detail, other.detail, strict=True)],
            self.glass + other.glass,
            self.nuclei_kept + other.nuclei_kept,
            self.nuclei_real + other.nuclei_real,
        )

    def values(self) -> dict[str, float]:
        """All but the markers'."""
        details = zip(texture.DETAIL_SCALES, self.detail, strict=True)
        return {
            "brightness_correlation": self.brightness.value,
            **{f"detail_{scale}px": math.sqrt(ratio.value) for scale, ratio in details},
            "stain_on_glass": self.glass.value,
            "nuclei_kept": self.nuclei_kept.value,
            "nuclei_invented": 1 - self.nuclei_real.value,
        }


@dataclass(frozen=True)
class Measured:
    """A field, with what is needed only until the next one is done."""

    box: Box
    tissue: float
    levels: int
    bands: Tensor
    """The real field's, and then each layer's."""
    cwssim: list[float]
    seams: list[float]
    scores: list[Scores]
    pictures: list[Pixels]


def chromogens_for(given: Sequence[str], virtuals: Sequence[Slide]) -> tuple[Chromogen, ...]:
    """Those given, else those that the virtual slides record, else DAB."""
    records = [slide.provenance for slide in virtuals if slide.provenance]
    recorded = [r.model.chromogens for r in records if r.model and r.model.chromogens]
    recorded = recorded or [(parse_chromogen(str(r.settings.get("chromogen", "dab"))),) for r in records]
    if given or not recorded:
        return tuple(map(parse_chromogen, given or ["dab"]))
    if len({frozenset(chromogen.rgb for chromogen in group) for group in recorded}) > 1:
        raise UsageError("The models record different chromogens. Name the real section's with --chromogen.")
    return recorded[0]


@dataclass(frozen=True)
class _Image:
    pixels: Pixels
    mpp: float

    @cached_property
    def grey(self) -> Pixels:
        return np.asarray(cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY))

    @cached_property
    def brightness(self) -> NDArray[np.float32]:
        return pooled(self.grey, GRAIN)

    @cached_property
    def detail(self) -> list[float]:
        return texture.detail_energies(self.grey)

    @cached_property
    def darkest(self) -> NDArray[np.float32]:
        """The darkest channel, in squares of `GRAIN` pixels."""
        return np.minimum.reduce(cv2.split(pooled(self.pixels, GRAIN)))

    @cached_property
    def nuclei(self) -> NDArray[np.float32]:
        return texture.nucleus_response(self.pixels, self.mpp)


class FieldScorer:
    """`measure` may be called from many threads."""

    def __init__(self, stack: Stack, options: EvalOptions, device: torch.device, least_tissue: float) -> None:
        self._stack, self._options, self._device, self._least_tissue = stack, options, device, least_tissue
        self.chromogens = chromogens_for(
            options.chromogens, [layer.slide for name, layer in stack.layers.items() if name != CONTROL]
        )
        self._mpp = stack.mpp or ASSUMED_MPP
        self._unmix = Unmixer(self.chromogens)
        self._glass = [layer.glass for layer in (stack.real, *stack.layers.values())]
        if not all(layer.slide.is_colour for layer in (stack.real, *stack.layers.values())):
            self.chromogens = ()

    def measure(self, box: Box) -> Measured | None:
        """None if the real section has too little tissue there."""
        stack = self._stack
        if not (levels := min(self._options.levels, cwssim.most_levels(box.shape))):
            raise SlideError(
                f"{stack.first.slide.path} is under {cwssim.WINDOW} px wide, too small to score."
            )
        real = _Image(stack.read_real(box), self._mpp)
        tissue = markers.tissue_in(real.darkest, self._glass[0])
        if tissue.mean() < self._least_tissue:
            return None
        images = [real, *(_Image(layer.read(box), self._mpp) for layer in stack.layers.values())]
        source = images[-1] if CONTROL in stack.layers else None
        # The source shows exactly where glass is. The real section shows it only roughly.
        empty, level = (source, self._glass[-1]) if source else (real, self._glass[0])
        glass = cv2.dilate((empty.darkest < level - DARKER_THAN_GLASS).astype(np.uint8), GAP) == 0
        real_amounts, *amounts = map(self._unmix, (image.pixels for image in images), self._glass)

        def scores(image: _Image, amount: markers.Amounts) -> Scores:
            nuclei = [Ratio(), Ratio()]
            if source is not None and image is not source:
                pairs = (source.nuclei, image.nuclei), (image.nuclei, source.nuclei)
                nuclei = [texture.nuclei_found_again(*pair, self._mpp) for pair in pairs]
            return Scores(
                {
                    chromogen.name: markers.agreement(real_amounts[..., n], amount[..., n], tissue)
                    for n, chromogen in enumerate(self.chromogens)
                },
                markers.correlation(real.brightness, image.brightness, np.ones_like(tissue)),
                [Ratio(*energies) for energies in zip(image.detail, real.detail, strict=True)],
                Ratio(
                    int((image.darkest[glass] < min(level, self._glass[0]) - STAINED).sum()),
                    int(glass.sum()),
                ),
                *nuclei,
            )

        grey = torch.stack([cwssim.grey(torch.from_numpy(image.pixels).to(self._device)) for image in images])
        bands = cwssim.bands(grey, levels, self._options.orientations)
        shrink = min(PICTURE_SIDE / max(box.shape), 1)
        size = [max(round(side * shrink), 1) for side in (box.width, box.height)]
        return Measured(
            box,
            float(tissue.mean()),
            levels,
            bands,
            cwssim.similarity(bands[:1], bands[1:]).tolist(),
            [texture.seam_score(image.pixels) for image in images[1:]],
            [scores(*pair) for pair in zip(images[1:], amounts, strict=True)],
            [np.asarray(cv2.resize(image.pixels, size, interpolation=cv2.INTER_AREA)) for image in images],
        )
