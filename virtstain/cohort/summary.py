"""The folder's tables and page. They are made from every job's records, so any job can write them."""

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from virtstain.cohort.members import Member
from virtstain.cohort.records import Areas, Records, SlideRecord
from virtstain.files import protect, refuse_existing, write_whole, writing
from virtstain.reports.pages import render_page
from virtstain.slides.provenance import FLAG_MEANINGS
from virtstain.tables import is_table, name_key, write_table

SUMMARY, REGIONS, PAGE = "summary.csv", "regions.csv", "report.html"
MOST_PICTURES = 300
_SCORES = (
    "unfamiliar_share",
    "stain_on_glass",
    "brightness_correlation",
    "structure_kept",
    "uncertain_share",
)


def claim_folder(out: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    """Files of these names are ours only beside our records."""
    records = Records(out).folder
    for name in (SUMMARY, REGIONS, PAGE):
        protect(out / name, filter(is_table, inputs))
        # In this order: another job makes the records' folder before any of the files.
        if (out / name).exists() and not (records / "slides").is_dir():
            refuse_existing(out / name, overwrite)
    with writing(out, "Choose a folder that you can write to."):
        (records / "slides").mkdir(parents=True, exist_ok=True)


def summarise(out: Path, listed: Sequence[Member]) -> None:
    records = Records(out)
    with writing(out), FileLock(records.folder / "lock"):
        slides = {
            m.key: SlideRecord(name=m.name, source=str(m.path), patient=m.patient, status="pending")
            for m in listed
        }
        for record in records:
            # A failure stays while the slide is listed or its file is there.
            failed = record.status == "failed" and (
                name_key(record.name) in slides or Path(record.source).exists()
            )
            if failed or records.is_current(record):
                slides[name_key(record.name)] = record
        by_name = [slides[key] for key in sorted(slides)]
        markers = list(dict.fromkeys(name for s in by_name if s.areas for name in s.areas.positive_mm2))
        _write_rows(out / SUMMARY, [_row(slide, markers) for slide in by_name])
        regions = [
            {"slide": s.name, "patient": s.patient, "region": r.region, "class": r.kind, **_areas(r, markers)}
            for s in by_name
            for r in s.regions
        ]
        _write_rows(out / REGIONS, regions)
        worst = sorted(by_name, key=lambda slide: slide.concern)
        page = render_page("cohort.html", slides=worst, most_pictures=MOST_PICTURES, meanings=FLAG_MEANINGS)
        write_whole(out / PAGE, page)


def _write_rows(path: Path, rows: Sequence[dict[str, object]]) -> None:
    if rows:
        write_table(path, list(rows[0]), (list(row.values()) for row in rows))
    else:
        path.unlink(missing_ok=True)


def _row(slide: SlideRecord, markers: Sequence[str]) -> dict[str, object]:
    quality = slide.quality
    return {
        "slide": slide.name,
        "patient": slide.patient,
        "status": slide.status,
        "verdict": quality and quality.verdict,
        "flags": quality and " ".join(quality.flags),
        "error": slide.error,
        **_areas(slide.areas, markers),
        **{name: quality and getattr(quality, name) for name in _SCORES},
        "warnings": " ".join(slide.warnings),
        "source": slide.source,
        "fingerprint": slide.fingerprint,
        "output": slide.output,
        "model": slide.model,
        "device": slide.device,
        "seconds": round(slide.seconds, 2),
    }


def _areas(areas: Areas | None, markers: Sequence[str]) -> dict[str, object]:
    row: dict[str, object] = {"tissue_mm2": areas and areas.tissue_mm2}
    for marker in markers:
        own = areas if areas and marker in areas.positive_mm2 else None
        row[f"{marker.lower()}_positive_mm2"] = own and own.positive_mm2[marker]
        row[f"{marker.lower()}_positive_share"] = own and own.share(marker)
    return row
