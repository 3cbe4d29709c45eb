"""What held-out scores say about a run, in words."""

from collections.abc import Sequence

from virtstain.errors import TrainingError
from virtstain.inference.quality import INVERTED
from virtstain.modelstore.model import Model
from virtstain.slides.provenance import Chromogen
from virtstain.training.checkpoints import Check
from virtstain.training.options import Scores
from virtstain.training.sections import Section

SETTLED = 200
"""Before this step, a network's output is still mostly chance."""
LEAST_AREA = 0.005
"""A marker on less of the tissue than this cannot be scored."""
FAULTS = {
    "inverted": "The output is inverted: what is bright in the source comes out dark.",
    "collapsed": "The output has collapsed: it is nearly one colour, whatever the source shows.",
    "blurred": "The output has lost most of the source's detail. It may need more steps.",
    "unchanged": "The model leaves its input nearly unchanged.",
}
UNCHECKED = (
    "Marker placement is unchecked: no serial section was held out. Unpaired training can look right and "
    "stain the wrong tissue. Train with --pairs, or compare with real sections by virtstain eval."
)
GENERAL_LIMIT = "It has no clinical validity, and is untested on other laboratories, scanners and tissues."
SEEN_BEFORE = (
    "The starting model was trained on a slide that is held out here. "
    "Unless it held out the same tissue, the "
    "scores are too good."
)


def faults(scores: Scores) -> tuple[str, ...]:
    found = {
        "inverted": (scores["brightness_correlation"] or 0) < INVERTED,
        "collapsed": (scores["contrast_kept"] or 0) < 0.1,
        "blurred": (scores["detail_kept"] or 0) < 0.2,
        "unchanged": (scores["change"] or 0) < 4,
    }
    return tuple(name for name, applies in found.items() if applies)


def stop_if_lost(checks: Sequence[Check], steps: int) -> None:
    """Inversion and collapse that last for two checks do not mend."""
    if len(checks) > 1 and checks[-2].step >= SETTLED and checks[-1].step < steps:
        for fault in ("inverted", "collapsed"):
            if all(fault in check.faults for check in checks[-2:]):
                raise TrainingError(
                    f"{FAULTS[fault]} It was so at steps {checks[-2].step:,} and {checks[-1].step:,}. "
                    "Start again "
                    "with another --seed or a lower --learning-rate, or go on with --keep-going."
                )


def summary(scores: Scores, chromogens: Sequence[Chromogen]) -> str:
    if "cwssim" not in scores:
        return f"brightness correlation with the source {shown(scores['brightness_correlation'])}"
    parts = [
        f"{c.name} correlation {shown(scores[f'{c.name}_correlation'])} "
        f"(darkness alone {shown(scores[f'{c.name}_darkness_correlation'])})"
        for c in chromogens
    ]
    return ", ".join(
        (*parts, f"CW-SSIM {shown(scores['cwssim'])} (chance {shown(scores.get('chance_cwssim'))})")
    )


def concerns(scores: Scores, chromogens: Sequence[Chromogen]) -> list[str]:
    found = [FAULTS[name] for name in faults(scores)]
    if "cwssim" not in scores:
        return [*found, UNCHECKED]
    return found + placement_concerns(scores, chromogens)


def seen_before(start: Model | None, sources: Sequence[Section]) -> list[str]:
    seen = set(start.card.training_data.slides if start else ())
    return [SEEN_BEFORE] if any(s.held.any() and s.scan.fingerprint in seen for s in sources) else []


def placement_concerns(scores: Scores, chromogens: Sequence[Chromogen]) -> list[str]:
    found = []
    for name in (chromogen.name for chromogen in chromogens):
        if (scores[f"{name}_real_area"] or 0) < LEAST_AREA:
            found.append(f"The held-out section shows almost no {name}, so its placement is unchecked.")
        elif (scores[f"{name}_correlation"] or 0) <= max(scores[f"{name}_darkness_correlation"] or 0, 0.2):
            found.append(
                f"On held-out tissue, {name} is placed no better than by chance or by the source's darkness."
            )
    return found


def shown(score: float | None) -> str:
    return "undefined" if score is None else f"{score:.2f}"
