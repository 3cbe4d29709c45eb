"""From fields to slides, patients and models, and what the numbers give cause to say."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from virtstain import __version__
from virtstain.evaluation.cases import CONTROL
from virtstain.evaluation.results import Evaluation, FieldScore
from virtstain.metrics import markers

SEAM = 0.12
"""A field's seam score above which it counts as seamed."""
RESAMPLES = 10_000

Summary = dict[str, Any]


def summarise(evaluation: Evaluation) -> Summary:
    """The first model's scores stand at the top level. A score that is not defined is None."""
    by_model = _grouped(evaluation.fields, lambda score: score.model)
    control = by_model.pop(CONTROL, None)
    source = _with_groups(control) if control else None
    models = {name: _with_groups(fields) for name, fields in by_model.items()}
    for name, summary in models.items():
        summary["findings"] = findings(summary, source, evaluation.options.register)
        summary["trained_on"] = [slide.name for slide in evaluation.slides if name in slide.trained_on]
    baseline, *others = by_model
    summary = {
        "format_version": 1,
        "software": f"virtstain {__version__}",
        **models[baseline],
        "models": models,
        "source": source,
        "comparisons": [
            {"model": m, "baseline": baseline, **compare(by_model[baseline], by_model[m])} for m in others
        ],
        "fields_left_out": dict(sum((Counter(slide.left_out) for slide in evaluation.slides), Counter())),
        "registration": {s.name: s.transform.summary() for s in evaluation.slides if s.transform},
        "parameters": _parameters(evaluation),
        "failed": evaluation.failed,
        "warnings": evaluation.warnings + _slide_warnings(evaluation),
    }
    return _without_nan(summary)


def pool(fields: Sequence[FieldScore]) -> Summary:
    scores, seams = reduce(operator.add, (f.scores for f in fields)), [f.seam for f in fields]
    seamed = [seam > SEAM for seam in seams if not math.isnan(seam)]
    return {
        "fields": len(fields),
        "cwssim": _spread([f.cwssim for f in fields]),
        "chance": _spread([f.chance for f in fields]),
        "markers": {name: agreement.values() for name, agreement in scores.markers.items()},
        "seam": _spread(seams)["median"],
        "seamed_fields": float(np.mean(seamed)) if seamed else math.nan,
        **scores.values(),
    }


def compare(baseline: Sequence[FieldScore], model: Sequence[FieldScore]) -> Summary:
    """Two models on the same fields. Fields of one patient are not independent, so patients are resampled."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for before, after in zip(baseline, model, strict=True):
        if not math.isnan(before.cwssim + after.cwssim):
            totals[before.patient] += before.cwssim, after.cwssim
    sums, rng = np.array(list(totals.values())).reshape(-1, 2), np.random.default_rng(0)
    interval = None
    if len(sums) > 1:
        draws = np.array([sums[rng.integers(len(sums), size=len(sums))].sum(0) for _ in range(RESAMPLES)])
        interval = np.percentile([_gain(*draw) for draw in draws], (2.5, 97.5)).tolist()
    return {
        "relative_gain": _gain(*sums.sum(0)),
        "relative_gain_of_median": _gain(
            *(_spread([f.cwssim for f in side])["median"] for side in (baseline, model))
        ),
        "interval_95": interval,
        "patients": len(sums),
        "patients_improved": float((sums[:, 1] > sums[:, 0]).mean()) if len(sums) else math.nan,
    }


def findings(model: Summary, source: Summary | None, registered: bool) -> dict[str, str]:
    """Plain faults, by name. Their absence proves nothing."""
    score, chance = model["cwssim"]["mean"], model["chance"]["mean"]
    # Only the source shows exactly where glass is. A serial section has other holes and outlines.
    much_glass = 0.5 if registered and source is None else 0.05
    found = {
        "chance": (score < chance + 0.02, f"CW-SSIM ({score:.2f}) is no better than chance ({chance:.2f})."),
        "control": (
            source is not None and score <= source["cwssim"]["mean"],
            "CW-SSIM is no higher than that of the untranslated source.",
        ),
        "inverted": (model["brightness_correlation"] < -0.3, "It is dark where the real section is bright."),
        "blurred": (
            model["detail_4px"] < 0.4,
            f"It has {model['detail_4px']:.0%} of the real section's fine detail.",
        ),
        "seams": (model["seamed_fields"] >= 0.25, f"{model['seamed_fields']:.0%} of its fields have a seam."),
        "glass": (
            model["stain_on_glass"] > much_glass,
            f"{model['stain_on_glass']:.0%} of the glass is stained.",
        ),
        "nuclei lost": (
            model["nuclei_kept"] < 0.7,
            f"It keeps {model['nuclei_kept']:.0%} of the source's nuclei.",
        ),
        "nuclei invented": (
            model["nuclei_invented"] > 0.3,
            f"{model['nuclei_invented']:.0%} of its nuclei are not in the source.",
        ),
    }
    for name, marker in model["markers"].items():
        real, virtual = marker["real_area"], marker["virtual_area"]
        areas = f"{name} covers {virtual:.1%} of the tissue, and {real:.1%} in the real section."
        found[f"{name} missing"] = (real > 0.01 and virtual < real / 3, areas)
        found[f"{name} excess"] = (virtual > 0.02 and virtual > real * 3, areas)
        found[f"{name} misplaced"] = (
            min(real, virtual) > 0.01 and marker["correlation"] < 0.2,
            f"{name} is not where the real section has it (correlation {marker['correlation']:.2f}).",
        )
        found[f"{name} control"] = (
            source is not None
            and real > 0.01
            and marker["correlation"] <= source["markers"][name]["correlation"],
            f"{name} correlates with the real section no better than the untranslated source does.",
        )
    return {name: message for name, (applies, message) in found.items() if applies}


def _with_groups(fields: Sequence[FieldScore]) -> Summary:
    return {
        **pool(fields),
        "slides": {name: pool(group) for name, group in _grouped(fields, lambda f: f.slide).items()},
        "patients": {name: pool(group) for name, group in _grouped(fields, lambda f: f.patient).items()},
    }


def _grouped(fields: Sequence[FieldScore], key: Callable[[FieldScore], str]) -> dict[str, list[FieldScore]]:
    groups: dict[str, list[FieldScore]] = {}
    for score in fields:
        groups.setdefault(key(score), []).append(score)
    return groups


def _spread(values: list[float]) -> dict[str, float]:
    known = np.array([value for value in values if not math.isnan(value)] or [math.nan])
    spread = known.std(ddof=int(len(known) > 1))
    return {"mean": float(known.mean()), "median": float(np.median(known)), "std": float(spread)}


def _gain(before: float, after: float) -> float:
    return float(after / before - 1) if before > 1e-9 else math.nan


def _parameters(evaluation: Evaluation) -> Summary:
    fields = evaluation.fields
    chromogens = {c.name: c.model_dump(mode="json") for slide in evaluation.slides for c in slide.chromogens}
    return {
        "levels": sorted({f.levels for f in fields}),
        "orientations": evaluation.options.orientations,
        "k": 0,
        "field_px": sorted({(f.box.width, f.box.height) for f in fields}),
        "mpp": sorted({round(slide.mpp, 3) for slide in evaluation.slides if slide.mpp}),
        "grouped_by": evaluation.grouped_by,
        "least_tissue": evaluation.least_tissue,
        "chromogens": list(chromogens.values()),
        "marker_threshold_od": markers.THRESHOLD,
        "seam_threshold": SEAM,
    }


def _slide_warnings(evaluation: Evaluation) -> list[str]:
    slides: dict[str, list[str]] = {}
    for slide in evaluation.slides:
        for warning in slide.warnings:
            slides.setdefault(warning, []).append(slide.name)
    more = {text: f" and {len(names) - 3} more" * (len(names) > 3) for text, names in slides.items()}
    return [f"{', '.join(names[:3])}{more[text]}: {text}" for text, names in slides.items()]


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
