"""An evaluation against labels, as a table, a CSV of slides, JSON and a web page."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from virtstain.files import StrPath, protect, write_whole
from virtstain.reports.evaluation import PAGE, SUMMARY, check_folder
from virtstain.reports.pages import render_page
from virtstain.tables import write_table

if TYPE_CHECKING:
    from virtstain.evaluation.labelled import LabelEvaluation

SLIDES = "slides.csv"
FILES = SUMMARY, SLIDES, PAGE
METHOD = (
    "Scores are pooled over labelled tissue, without glass and lumens, in squares of 4 pixels. A square is "
    "marked where the chromogen's optical density is over 0.2, with clear nuclei filled in."
)
_SCORES = {"auc": "AUC", "dice": "Dice", "sensitivity": "Sensitivity", "specificity": "Specificity"}


def score_table(models: dict[str, dict[str, Any]]) -> list[list[str]]:
    """A header, a row for each model, and one for marking everything."""
    rows = {**models, "marking everything": next(iter(models.values()))["marking_everything"]}
    return [
        ["", *_SCORES.values()],
        *(
            [name, *("-" if own[key] is None else f"{own[key]:.3f}" for key in _SCORES)]
            for name, own in rows.items()
        ),
    ]


def save_labels_report(evaluation: "LabelEvaluation", out: StrPath, overwrite: bool = False) -> Path:
    """Write the evaluation into the folder `out`, and return its web page."""
    folder, summary = Path(out), evaluation.summary
    check_folder(folder, overwrite, FILES)
    for name in FILES:
        protect(folder / name, evaluation.inputs)
    scored = [(score, summary["slides"][score.slide][score.model]) for score in evaluation.scores]
    rows = (
        [
            score.slide,
            score.patient,
            score.model,
            *map(own.get, _SCORES),
            own["positive_share"],
            own["marking_everything"]["dice"],
        ]
        for score, own in scored
    )
    write_table(
        folder / SLIDES, ["slide", "patient", "model", *_SCORES, "positive_share", "everything_dice"], rows
    )
    # The worst first, by the share of the tissue that is wrong.
    scored.sort(key=lambda pair: -pair[0].counts.error_share)
    slides = [(score, score_table({score.model: own})) for score, own in scored]
    page = render_page(
        "labelled.html", summary=summary, overall=score_table(summary["models"]), slides=slides, method=METHOD
    )
    write_whole(folder / PAGE, page)
    write_whole(folder / SUMMARY, json.dumps(summary, indent=1).encode())
    return folder / PAGE
