"""The web page of a StyPath experiment: the paper's Figs. 2 and 3, for the user's data."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from virtstain.files import write_whole
from virtstain.pictures.classification import draw_accuracies, draw_heat, draw_retention
from virtstain.reports import stypath_tables
from virtstain.reports.pages import render_page
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.readers.base import Pixels
from virtstain.stypath.classifier import load_classifier
from virtstain.stypath.folds import Arm
from virtstain.stypath.images import read_image
from virtstain.stypath.job import REPORT
from virtstain.stypath.results import Case, Experiment, arm_folder

_PANELS, _SIDE = 5, 224


@dataclass
class _Panel:
    case: Case
    pixels: Pixels
    maps: dict[Arm, bytes] = field(default_factory=dict)

    @property
    def picture(self) -> bytes:
        return picture_bytes(self.pixels, "JPEG")


def save_stypath_report(experiment: Experiment) -> Path:
    """Write `report.html` into the experiment's folder. It needs no other file, and shows some images."""
    summary, (baseline, jitter, *_, styled) = experiment.summary, experiment.arms
    arms, shown = summary["arms"], (baseline, jitter, styled)
    mended, spoilt = (
        [case for case in experiment.cases if case.is_right(right) and not case.is_right(wrong)]
        for right, wrong in ((styled, baseline), (baseline, styled))
    )
    rows = [(len(cases), _panels(cases, baseline, styled)) for cases in (mended, spoilt)]
    _add_maps(experiment, [panel for _, panels in rows for panel in panels], shown)
    shares = arms[baseline.name]["retention"]["share"]
    charts = [draw_accuracies({name: arm["accuracy"]["folds"] for name, arm in arms.items()})] + [
        draw_retention(shares, {name: arm["retention"][key] for name, arm in arms.items()}, key == "std")
        for key in ("mean", "std")
    ]
    page = render_page(
        "stypath.html", summary=summary, tables=stypath_tables, charts=charts, rows=rows, arms=shown
    )
    write_whole(experiment.folder / REPORT, page)
    return experiment.folder / REPORT


def _panels(cases: list[Case], *arms: Arm) -> list[_Panel]:
    """The widest disagreements, from as many groups as possible."""

    def agreement(case: Case) -> float:
        first, second = (case.predictions[arm].probabilities[case.sample.label] for arm in arms)
        return -abs(first - second)

    by_group = defaultdict(list)
    for case in sorted(cases, key=agreement):
        by_group[case.sample.group].append(case)
    ranked = [(turn, case) for own in by_group.values() for turn, case in enumerate(own)]
    chosen = [case for _, case in sorted(ranked, key=lambda item: item[0])[:_PANELS]]
    return [_Panel(case, _small(read_image(case.sample.path))) for case in chosen]


def _small(pixels: Pixels) -> Pixels:
    return np.asarray(cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA))


def _add_maps(experiment: Experiment, panels: list[_Panel], arms: tuple[Arm, ...]) -> None:
    for fold in experiment.folds:
        own = [panel for panel in panels if panel.case.fold is fold]
        for arm in arms if own else ():
            classifier = load_classifier(arm_folder(experiment.folder, fold, arm), "cpu")
            for panel in own:
                heat = classifier.grad_cam(panel.case.sample.path, panel.case.predictions[arm].label)
                panel.maps[arm] = picture_bytes(draw_heat(panel.pixels, heat), "JPEG")
