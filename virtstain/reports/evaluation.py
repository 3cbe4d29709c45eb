"""An evaluation's folder: JSON, a CSV of fields, transforms, and one self-contained web page."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from virtstain.errors import OutputError
from virtstain.files import StrPath, check_output, protect, write_whole, writing
from virtstain.reports import tables
from virtstain.reports.pages import render_page
from virtstain.tables import write_table

if TYPE_CHECKING:
    from virtstain.evaluation.results import Evaluation, FieldScore

SUMMARY, FIELDS, PAGE, TRANSFORMS = "summary.json", "fields.csv", "report.html", "transforms"


def check_folder(
    out: StrPath, overwrite: bool, names: Sequence[str] = (SUMMARY, FIELDS, PAGE, TRANSFORMS)
) -> None:
    """Refuse, before any work, a folder that `save_report` would refuse."""
    folder = Path(out)
    with writing(folder, "Choose another folder."):
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is a file. A report needs a folder.")
        for name in names:
            check_output(folder / name, overwrite)


def save_report(evaluation: "Evaluation", out: StrPath, overwrite: bool = False) -> Path:
    """Write the evaluation into the folder `out`, and return its web page."""
    folder = Path(out)
    check_folder(folder, overwrite)
    protect(folder / PAGE, [path for slide in evaluation.slides for path in slide.inputs if path.is_dir()])
    page, rows = _page(evaluation), [_row(score) for score in evaluation.fields]
    _replace_transforms(evaluation, folder)
    header = list({key: None for row in rows for key in row})
    write_table(folder / FIELDS, header, ([row.get(key, "") for key in header] for row in rows))
    write_whole(folder / PAGE, page)
    write_whole(folder / SUMMARY, json.dumps(evaluation.summary, indent=1).encode())
    return folder / PAGE


def _replace_transforms(evaluation: "Evaluation", folder: Path) -> None:
    """Those of an earlier report go, unless this run read them or failed on their slide. Other files stay."""
    from virtstain.registration.storage import save_transform

    kept = {path.resolve() for slide in evaluation.slides for path in slide.inputs}
    for number, slide in enumerate(evaluation.slides, 1):
        if slide.transform is not None:
            path = folder / TRANSFORMS / f"{number}-{_file_name(slide.name)}"
            save_transform(path, slide.transform)
            kept.add(path.resolve())
    earlier = {_file_name(name) for name in _registered_before(folder) if name not in evaluation.failed}
    with writing(folder / TRANSFORMS):
        for path in list((folder / TRANSFORMS).glob("*.json")):
            found = re.fullmatch(r"\d+-(.*)", path.name)
            if found and found[1] in earlier and path.resolve() not in kept:
                path.unlink()


def _file_name(slide: str) -> str:
    return re.sub(r"[^\w.-]+", "_", slide)[:50] + ".json"


def _registered_before(folder: Path) -> list[str]:
    try:
        return list(json.loads((folder / SUMMARY).read_bytes())["registration"].keys())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # there is no summary of ours
        return []


def _row(score: "FieldScore") -> dict[str, object]:
    box, markers = score.box, score.scores.markers
    return {
        "slide": score.slide,
        "patient": score.patient,
        "model": score.model,
        "x": box.x,
        "y": box.y,
        "width": box.width,
        "height": box.height,
        "real_centre_x": round(score.real_centre[0], 1),
        "real_centre_y": round(score.real_centre[1], 1),
        "tissue": score.tissue,
        "levels": score.levels,
        "cwssim": score.cwssim,
        "chance": score.chance,
        "seam": score.seam,
        **score.scores.values(),
        **{
            f"{name.lower()}_{key}": v for name, found in markers.items() for key, v in found.values().items()
        },
    }


def _page(evaluation: "Evaluation") -> bytes:
    from virtstain.pictures import charts

    summary, fields = evaluation.summary, evaluation.fields
    control = [f.cwssim for f in fields if f.model not in summary["models"]]
    distributions = {}
    for model in summary["models"]:
        own = [f for f in fields if f.model == model]
        distributions[model] = charts.draw_distribution(
            [f.cwssim for f in own], [f.chance for f in own], control
        )
    maps: dict[str, dict[str, bytes]] = {slide.name: {} for slide in evaluation.slides}
    for slide in evaluation.slides:
        for model in summary["models"]:
            if slide.thumbnail and slide.bounds and (own := [f for f in slide.fields if f.model == model]):
                boxes, scores = [f.box for f in own], [f.cwssim for f in own]
                maps[slide.name][model] = charts.draw_score_map(slide.thumbnail, slide.bounds, boxes, scores)
    context = {"distributions": distributions, "maps": maps, "tables": tables}
    return render_page("evaluation.html", evaluation=evaluation, summary=summary, **context)
