"""`virtstain infer` on several slides, and its dry run."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import virtstain
from virtstain.cli.progress import pixel_progress
from virtstain.cli.shell import FAILED, SOME_FAILED, print_json, print_table, say, warn
from virtstain.cohort.options import CohortOptions, CohortProgress, OnCohortProgress
from virtstain.inference.options import InferOptions


def stain_cohort(
    slides: list[Path], out: Path, options: InferOptions, cohort: CohortOptions, model: str | None, json: bool
) -> int:
    """Returns the exit status."""
    # A job that is out of time then still writes its summary.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if cohort.scheduler:
        say(f"Sending the slides to {cohort.scheduler}. They wait there until it has workers.")
    with _showing() as listen:
        result = virtstain.infer_cohort(slides, out, options, cohort, model=model, progress=listen)
    counts = Counter(slide.status for slide in result.slides)
    flagged = sum(bool(slide.quality and slide.quality.flags) for slide in result.slides)
    outcomes = [*(f"{count} {status}" for status, count in counts.items()), f"{flagged} flagged"]
    say(
        f"{len(result.slides)} slides in {timedelta(seconds=round(result.seconds))}: {', '.join(outcomes)}",
        "green",
    )
    for slide in result.failed:
        say(f"Failed: {slide.name}: {slide.error}", "red")
    own = Counter(warning for slide in result.slides for warning in slide.warnings)
    warn(*result.warnings, *(f"{text} ({count} slides)" for text, count in own.most_common(10)))
    say(f"Summary: {result.summary}\nReport: {result.report}")
    for name, caveat in {slide.model: slide.caveat for slide in result.slides if slide.model}.items():
        say(f"Synthetic images by {name}. {caveat}. Not for diagnosis.", "yellow")
    if json:
        records = [slide.model_dump(exclude={"picture", "measured", "job"}) for slide in result.slides]
        print_json(vars(result) | {"slides": records, "counts": counts})
    return _status(len(result.failed), len(result.slides))


def dry_run(
    slides: list[Path], out: Path, options: InferOptions, cohort: CohortOptions, model: str | None, json: bool
) -> int:
    with _showing() as listen:
        plan = virtstain.plan_cohort(slides, out, options, cohort, model=model, progress=listen)
    failed = [slide for slide in plan.slides if slide.status == "failed"]
    if json:
        print_json(asdict(plan))
    else:
        rows = [
            [s.name, s.status, *(_needs(s.tissue_mm2, s.seconds, s.bytes) if s.status == "to-do" else "---")]
            for s in plan.slides
        ]
        total = ["Total", "", *_needs(plan.tissue_mm2, plan.seconds, plan.bytes)]
        print_table([*rows, total], ("Slide", "Status", "Tissue, mm²", "Time", "Disk, MB"))
    for slide in failed:
        say(f"Will fail: {slide.name}: {slide.error}", "red")
    warn(*plan.warnings)
    say(
        f"Estimates for {', '.join(plan.devices)}. {plan.free_bytes / 1e9:,.1f} GB are free. "
        "Nothing was written."
    )
    return _status(len(failed), len(plan.slides))


def _needs(tissue_mm2: float, seconds: float, size: int) -> list[str]:
    return [f"{tissue_mm2:,.1f}", str(timedelta(seconds=round(seconds))), f"{size / 1e6:,.1f}"]


def _status(failed: int, slides: int) -> int:
    return 0 if not failed else FAILED if failed == slides else SOME_FAILED


@contextmanager
def _showing() -> Iterator[OnCohortProgress]:
    with pixel_progress() as show:

        def listen(state: CohortProgress) -> None:
            count = f"{state.slides_done}/{state.slides}"
            if state.message:
                say(f"[{count}] {state.name}: {state.message}")
            show(f"[{count}] {state.name if state.total else 'slides'}", state.done, state.total)

        yield listen
