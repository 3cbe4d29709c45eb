import csv
from dataclasses import replace

import virtstain
from tests.helpers import EXACT, tissue, write_tiff


def slides(folder, *names):
    """Each has other pixels."""
    folder.mkdir(parents=True, exist_ok=True)
    return [write_tiff(folder / name, tissue(200 + 8 * n, 150)) for n, name in enumerate(names)]


def run(given, out, model, cohort=None, progress=None, **options):
    many = virtstain.CohortOptions(**cohort or {})
    return virtstain.infer_cohort(given, out, replace(EXACT, **options), many, model=model, progress=progress)


def statuses(result):
    return {slide.name: slide.status for slide in result.slides}


def table(path, key="slide"):
    with path.open(encoding="utf-8") as stream:
        return {row[key]: row for row in csv.DictReader(stream)}
