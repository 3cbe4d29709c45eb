"""Scoring the stained held-out fields."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

import cv2
import numpy as np

from virtstain.metrics import cwssim, markers
from virtstain.metrics.markers import GRAIN, Agreement, Unmixer, pooled
from virtstain.metrics.tally import Correlation
from virtstain.metrics.texture import detail_energies
from virtstain.slides.provenance import Chromogen, Colour
from virtstain.slides.readers.base import Pixels
from virtstain.training.fields import Fields
from virtstain.training.options import Scores


def marker_agreement(
    real: Sequence[Pixels],
    virtual: Sequence[Pixels],
    tissue: Sequence[np.ndarray],
    chromogens: Sequence[Chromogen],
    glass: Colour,
) -> dict[str, Agreement]:
    """By the chromogen's name."""
    if not chromogens:
        return {}
    unmix = Unmixer(chromogens)
    amounts = [(unmix(a, glass[1]), unmix(b, glass[1])) for a, b in zip(real, virtual, strict=True)]
    return {
        chromogen.name: reduce(
            add,
            (markers.agreement(a[..., n], b[..., n], m) for (a, b), m in zip(amounts, tissue, strict=True)),
        )
        for n, chromogen in enumerate(chromogens)
    }


def score(
    fields: Fields, outputs: Sequence[Pixels], chromogens: Sequence[Chromogen], glass: Colour
) -> Scores:
    before, after = (
        np.array([pooled(_grey(image), GRAIN) for image in side]) for side in (fields.sources, outputs)
    )
    # At a nucleus's size. Finer bands would count the upsampling's pattern as detail.
    had, has = (sum(detail_energies(_grey(image))[2] for image in side) for side in (fields.sources, outputs))
    scores = {
        "brightness_correlation": Correlation.of(before, after).value,
        "contrast_kept": float(after.std() / max(before.std(), 1)),
        "detail_kept": math.sqrt(has / max(had, 1)),
        "change": float(np.mean([cv2.absdiff(a, b) for a, b in zip(fields.sources, outputs, strict=True)])),
    }
    if fields.real:
        amounts = [Unmixer(chromogens)(image, glass[1]) for image in fields.real]
        found = marker_agreement(fields.real, outputs, fields.compared, chromogens, glass)
        for n, (name, agreement) in enumerate(found.items()):
            scores |= {f"{name}_{key}": value for key, value in agreement.values().items()}
            # What a model must beat: calling everything dark positive.
            control = zip(amounts, before, fields.compared, strict=True)
            scores[f"{name}_darkness_correlation"] = reduce(
                add, (markers.correlation(amount[..., n], -bright, mask) for amount, bright, mask in control)
            ).value
        real, levels = np.array(fields.real), min(cwssim.LEVELS, cwssim.most_levels(outputs[0].shape[:2]))
        for name, shift in (("cwssim", 0), ("chance_cwssim", len(real) // 2))[: len(real)]:
            values = cwssim.cw_ssim(np.roll(real, shift, 0), np.array(outputs), levels)
            scores[name] = (
                float(np.mean(values[np.isfinite(values)])) if np.isfinite(values).any() else math.nan
            )
    return finite(scores)


def finite(scores: dict[str, float]) -> Scores:
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def _grey(image: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
