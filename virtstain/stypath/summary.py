"""An experiment's scores, as one JSON object and as tables."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from virtstain.files import write_whole
from virtstain.metrics.classification import (
    Floats,
    Integers,
    gain_interval,
    retained_accuracy,
    weighted_accuracy,
)
from virtstain.stypath.classifier import prediction_columns
from virtstain.stypath.folds import BASELINE, Arm, Fold, unit_of
from virtstain.stypath.making import path_cell
from virtstain.stypath.records import RunRecord
from virtstain.stypath.results import Case
from virtstain.stypath.samples import Dataset, by_class
from virtstain.tables import write_table

SHARES = np.arange(4, 21) / 20


def summarise(record: RunRecord, dataset: Dataset, folds: list[Fold], cases: list[Case]) -> dict[str, Any]:
    classes = by_class(case.sample for case in cases)
    return {
        **record.model_dump(include={"format_version", "software", "backbone", "settings"}),
        "images": len(cases),
        "classes": {label: len(own) for label, own in classes.items()},
        "split_by": dataset.grouped_by or "image",
        "groups": len({unit_of(case.sample) for case in cases}),
        "arms": {arm.name: _scores(arm, folds, cases, list(classes)) for arm in folds[0].pairs},
        "skipped": [asdict(skipped) for skipped in dataset.skipped],
        "warnings": _concerns(dataset, folds, cases, set(classes)),
    }


def _scores(arm: Arm, folds: Sequence[Fold], cases: Sequence[Case], classes: list[str]) -> dict[str, Any]:
    def numbers(labels: list[str]) -> Integers:
        return np.array([classes.index(label) for label in labels])

    labels = numbers([case.sample.label for case in cases])
    baseline, own = (numbers([case.predictions[a].label for case in cases]) for a in (Arm(BASELINE), arm))
    doubt = np.array([case.predictions[arm].mutual_information for case in cases])
    groups = np.unique([unit_of(case.sample) for case in cases], return_inverse=True)[1]
    tested = [np.array([case.fold is fold for case in cases]) for fold in folds]
    curves = np.array([retained_accuracy(labels[t], own[t], doubt[t], SHARES) for t in tested])
    before = np.array([weighted_accuracy(labels[t], baseline[t]) for t in tested])
    pooled = weighted_accuracy(labels, own)
    return {
        "per_class": arm.count,
        "added": [len(fold.pairs[arm]) for fold in folds],
        "accuracy": {**_spread(curves[:, -1]), "folds": curves[:, -1].tolist(), "pooled": pooled},
        "gain": {
            **_spread(curves[:, -1] - before),
            "pooled": pooled - weighted_accuracy(labels, baseline),
            "interval": gain_interval(labels, baseline, own, groups, len(folds[0].pairs) - 1),
        },
        "recall": {label: float((own[labels == n] == n).mean()) for n, label in enumerate(classes)},
        "retention": {"share": SHARES.tolist(), **_spread(curves)},
    }


def _spread(by_fold: Floats) -> dict[str, Any]:
    """NaN, which JSON lacks, becomes None."""
    both = {"mean": by_fold.mean(0), "std": by_fold.std(0, ddof=1)}
    return {
        name: np.where(np.isnan(values), np.array(None), values).tolist() for name, values in both.items()
    }


def _concerns(dataset: Dataset, folds: Sequence[Fold], cases: Sequence[Case], classes: set[str]) -> list[str]:
    concerns = []
    if dataset.grouped_by is None:
        concerns.append(
            "Folds are by image. If images share a patient or a slide, these scores are too good."
        )
    if others := len(dataset.samples) - len(cases):
        concerns.append(f"The dataset's own {others} validation and test images were not used.")
    if copies := sum(len(cases) - len(fold.training) - len(fold.test) for fold in folds):
        concerns.append(f"{copies} times, a copy of a test image was kept out of that fold's training.")
    for fold in folds:
        if absent := sorted(classes - {sample.label for sample in fold.test}):
            concerns.append(f"Fold {fold.number} tests no {', '.join(absent)}: go by the pooled accuracy.")
    return concerns


def write_results(folder: Path, summary: dict[str, Any], cases: Sequence[Case]) -> None:
    arms = summary["arms"].items()
    write_table(
        folder / "scores.csv",
        ("arm", "fold", "added", "weighted_accuracy"),
        (
            (name, fold, *row)
            for name, arm in arms
            for fold, row in enumerate(zip(arm["added"], arm["accuracy"]["folds"], strict=True), 1)
        ),
    )
    write_table(
        folder / "retention.csv",
        ("arm", "share_kept", "weighted_accuracy", "std"),
        ((name, *row) for name, arm in arms for row in zip(*arm["retention"].values(), strict=True)),
    )
    write_table(
        folder / "predictions.csv",
        ("path", "label", "group", "fold", "arm", *prediction_columns(summary["classes"])),
        (
            (path_cell(c.sample.name), c.sample.label, c.sample.group, c.fold.number, arm.name, *p.cells())
            for c in cases
            for arm, p in c.predictions.items()
        ),
    )
    write_whole(folder / "summary.json", json.dumps(summary, indent=1).encode())
