"""A cohort, from a list of slides to its outputs, its summary and its page."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from virtstain.cohort.members import Member
from virtstain.cohort.options import CohortOptions, CohortProgress, OnCohortProgress
from virtstain.cohort.records import Records, RunRecord, SlideRecord
from virtstain.cohort.setup import Setup, set_up
from virtstain.cohort.station import IN_HAND, Station
from virtstain.cohort.summary import PAGE, SUMMARY, claim_folder, summarise
from virtstain.files import Paths, StrPath, as_paths
from virtstain.inference.options import InferOptions, Progress
from virtstain.modelstore.model import Model
from virtstain.threads import ahead

_SUMMARY_SECONDS = 600


@dataclass(frozen=True)
class CohortResult:
    slides: tuple[SlideRecord, ...]
    """Of this run: with a shard, only its own."""
    summary: Path
    report: Path
    run_record: Path
    seconds: float
    warnings: tuple[str, ...]

    @property
    def failed(self) -> list[SlideRecord]:
        return [slide for slide in self.slides if slide.status == "failed"]


def infer_cohort(
    slides: Paths,
    out: StrPath,
    options: InferOptions | None = None,
    cohort: CohortOptions | None = None,
    *,
    model: Model | StrPath | None = None,
    progress: OnCohortProgress | None = None,
) -> CohortResult:
    """Stain slides, folders of slides and CSV tables of slides into the folder `out`.

    A slide that fails is recorded, and the rest go on. The same call redoes only what is not finished.
    """
    started, clock = datetime.now(UTC), time.perf_counter()
    options, cohort, tell = options or InferOptions(), cohort or CohortOptions(), progress or (lambda _: None)
    setup = set_up(slides, out, options, cohort, model)
    folder, card, finished = setup.order.out, setup.model.card, dict[str, SlideRecord]()
    records, summarised = Records(folder), clock

    def advance(member: Member, state: Progress) -> None:
        if state.stage == "stain":
            tell(CohortProgress(member.name, state.done, state.total, len(finished), len(setup.members)))

    # With one device, the station is made first: a wrong option then leaves nothing behind.
    station = Station(setup.model, setup.order) if len(setup.devices) == 1 else None
    claim_folder(folder, as_paths(slides), options.overwrite)
    try:
        with _processing(setup, station, cohort.scheduler, advance) as results:
            for record in results:
                finished[record.name] = record
                _keep(records, record)
                if time.perf_counter() - summarised > _SUMMARY_SECONDS:
                    summarise(folder, setup.everyone)
                    summarised = time.perf_counter()
                tell(CohortProgress(record.name, 0, 0, len(finished), len(setup.members), _outcome(record)))
    finally:
        chosen = vars(options) | vars(cohort)
        run = RunRecord(
            started=started,
            seconds=time.perf_counter() - clock,
            is_complete=len(finished) == len(setup.members),
            model=card.name,
            weights_sha256=card.weights_sha256,
            options={name: str(value) for name, value in chosen.items() if value is not None},
            slides={
                m.name: finished[m.name].status if m.name in finished else "pending" for m in setup.members
            },
            warnings=tuple(setup.warnings),
        )
        path = records.write_run(run)
        summarise(folder, setup.everyone)
    own = tuple(finished[member.name] for member in setup.members)
    return CohortResult(own, folder / SUMMARY, folder / PAGE, path, time.perf_counter() - clock, run.warnings)


@contextmanager
def _processing(
    setup: Setup, station: Station | None, scheduler: str | None, advance: Callable[[Member, Progress], None]
) -> Iterator[Iterator[SlideRecord]]:
    if station is None:
        from virtstain.cohort.cluster import on_cluster

        with on_cluster(setup.members, setup.model, setup.order, setup.devices, scheduler) as results:
            yield results
        return
    with ahead(partial(station.process, progress=advance), setup.members, IN_HAND) as results:
        try:
            yield results
        finally:
            station.stop()


def _keep(records: Records, record: SlideRecord) -> None:
    """A slide's own record says what there is of it. That a run skipped it, or failed, is in the run's."""
    earlier = records.read(record.name)
    if record.status == "failed" and earlier is not None and records.is_current(earlier):
        record = earlier.model_copy(update={"error": f"A later run failed: {record.error}"})
    if record.status == "up-to-date":
        is_blank = record.quality is not None and record.quality.verdict == "no-tissue"
        record = record.model_copy(update={"status": "no-tissue" if is_blank else "done"})
    if record != earlier:
        records.write(record)


def _outcome(record: SlideRecord) -> str:
    if record.status == "failed":
        return f"failed: {record.error}"
    flags = record.quality.flags if record.quality else ()
    return record.status + f", flagged: {', '.join(flags)}" * bool(flags)
