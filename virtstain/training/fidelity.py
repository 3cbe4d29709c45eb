"""How faithfully a student copies its teacher."""

import math
from collections.abc import Sequence

import numpy as np

from virtstain.metrics.markers import GRAIN, pooled
from virtstain.modelstore.card import Card
from virtstain.slides.readers.base import Pixels
from virtstain.training.health import LEAST_AREA, shown
from virtstain.training.options import Scores
from virtstain.training.validation import finite, marker_agreement

LEAST_PSNR = 20


def fidelity(
    teacher: Sequence[Pixels], student: Sequence[Pixels], tissue: Sequence[np.ndarray], card: Card
) -> Scores:
    """On `tissue`, in squares of `GRAIN` pixels: glass is easy, and would flatter the student."""
    errors = [
        pooled(np.square(a.astype(np.float32) - b), GRAIN)[mask]
        for a, b, mask in zip(teacher, student, tissue, strict=True)
    ]
    scores = {"psnr_db": 10 * math.log10(255**2 / max(float(np.concatenate(errors).mean()), 1e-6))}
    for name, agreement in marker_agreement(
        teacher, student, tissue, card.chromogens, card.glass_rgb
    ).items():
        scores |= {
            f"{name}_dice": agreement.dice.value,
            f"{name}_teacher_area": agreement.real_area.value,
            f"{name}_student_area": agreement.virtual_area.value,
        }
    return finite(scores)


def shows(scores: Scores, marker: str) -> bool:
    """Whether either model finds enough of the marker for their agreement to mean anything."""
    return max(scores[f"{marker}_{model}_area"] or 0 for model in ("teacher", "student")) >= LEAST_AREA


def in_words(scores: Scores, card: Card) -> str:
    dice = [
        f"{c.name} Dice {shown(scores[f'{c.name}_dice'])}" for c in card.chromogens if shows(scores, c.name)
    ]
    return ", ".join((f"{scores['psnr_db']:.1f} dB", *dice))
