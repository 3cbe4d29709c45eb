"""One device at work. Several slides are in hand at once, and take turns in the network."""

import copy
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from virtstain.cohort.areas import measure_areas
from virtstain.cohort.members import Member
from virtstain.cohort.records import Records, SlideRecord
from virtstain.errors import BusyError, DeviceError, SlideError, VirtstainError
from virtstain.files import digest, fingerprint
from virtstain.inference.options import InferOptions, Progress
from virtstain.inference.run import Run, slide_run
from virtstain.inference.stainers import make_stainer
from virtstain.modelstore.model import Model
from virtstain.pictures.unfamiliarity import draw_unfamiliarity
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.geojson import Region, outlines, read_regions, refuse_cropped
from virtstain.slides.provenance import Quality
from virtstain.slides.slide import open_slide, record_of
from virtstain.slides.writers.formats import Format, has_image_suffix

IN_HAND = 3
"""One slide is being prepared, one stained and one closed."""
_PICTURE_SIDE = 320
_NO_TISSUE_DRAWN = "No annotated area holds tissue. Check that the annotations are this slide's."


@dataclass(frozen=True)
class Order:
    """What is the same for every slide."""

    out: Path
    options: InferOptions
    fallback_mpp: float | None
    only: Path | None = None
    """The output, if it is given for a single slide."""

    def output(self, member: Member) -> Path:
        return self.only or self.out / f"{member.name}.{self.options.format or Format.OME_TIFF}"

    def marker_map(self, member: Member) -> Path | None:
        """In a folder, it has the name of the slide's output."""
        if self.options.marker_map is None:
            return None
        given = Path(self.options.marker_map)
        return given if has_image_suffix(given) else given / self.output(member).name


def failure(member: Member, error: BaseException) -> SlideRecord:
    cause = str(error) if isinstance(error, VirtstainError | OSError) else f"{type(error).__name__}: {error}"
    return SlideRecord(
        name=member.name, source=str(member.path), patient=member.patient, status="failed", error=cause
    )


class Station:
    def __init__(self, model: Model, order: Order, patience: float = 0) -> None:
        """`patience` is how many seconds to wait for another run to let go of an output."""
        self._patience = patience
        options, self._order = order.options, order
        self.stainer = make_stainer(model, options)
        # Always the same thread: cuDNN remembers its tuning by thread.
        self._network = ThreadPoolExecutor(1, "virtstain-network")
        self._turn = threading.Lock()
        self._in_hand, self._stopped = threading.Semaphore(IN_HAND), threading.Event()

    def stop(self) -> None:
        """Slides in hand keep their finished blocks, and end."""
        self._stopped.set()
        if self.stainer.crew is not None:
            self.stainer.crew.dismiss()

    def process(
        self, member: Member, progress: Callable[[Member, Progress], None] | None = None
    ) -> SlideRecord:
        """A slide's failure is in its record; a broken device is raised. Safe from many threads."""

        def tell(state: Progress) -> None:
            if self._stopped.is_set():
                raise CancelledError
            if progress is not None:
                progress(member, state)

        with self._in_hand:
            deadline = time.monotonic() + self._patience
            while True:
                try:
                    return self._process(member, tell)
                except Exception as error:
                    if not (
                        isinstance(error, BusyError) and time.monotonic() < deadline
                    ) or self._stopped.wait(1):
                        self._check_device()
                        return failure(member, error)

    def _check_device(self) -> None:
        """A broken or full GPU would otherwise fail every slide that is left, quickly."""
        device = self.stainer.target.device
        try:
            torch.ones(1 << 22, device=device).sum().item()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise DeviceError(
                f"{device} no longer works ({cause}). Run the same command to go on."
            ) from error

    @contextmanager
    def opened(self, member: Member) -> Iterator[Run]:
        options, path = self._order.options, self._order.output(member)
        given = options.slide_mpp if member.mpp is None else member.mpp
        with open_slide(member.path, given) as slide:
            slide.mpp = slide.mpp or self._order.fallback_mpp
            if slide.mpp is None:
                raise SlideError(
                    f"{slide.path} {slide.mpp_origin}. Pass --fallback-mpp (0.25 for most 40x scans, 0.5 "
                    "for 20x), or list the slides in a CSV with the columns slide and mpp."
                )
            own = replace(
                options, mask=member.mask or options.mask, marker_map=self._order.marker_map(member)
            )
            with slide_run(slide, path, self.stainer, own) as run:
                recorded = slide.recorded_mpp()[0]
                if member.mpp is None and recorded and abs(slide.mpp / recorded - 1) > 0.05:
                    warning = (
                        f"--slide-mpp {slide.mpp:g} overrides the {recorded:.4g} µm that the slide records."
                    )
                    run.result = replace(run.result, warnings=(*run.result.warnings, warning))
                yield run

    def _process(self, member: Member, tell: Callable[[Progress], None]) -> SlideRecord:
        started, waited = time.perf_counter(), 0.0
        regions = read_regions(member.annotations) if member.annotations else []
        with self.opened(member) as run:
            if member.annotations:
                drawn = outlines([polygon for region in regions for polygon in region.polygons])
                refuse_cropped(member.annotations, drawn, run.slide.scanned)
            if not run.is_up_to_date(in_cohort=True):
                tell(Progress("mask"))
                run.prepare()
                waited = self._stain(run, tell)
            run.closing.close()
            return self._record(member, run, regions, started + waited)

    def _stain(self, run: Run, tell: Callable[[Progress], None]) -> float:
        """Returns the seconds that it waited for its turn."""
        queued = time.perf_counter()
        with ExitStack() as turn:
            turn.enter_context(self._turn)
            waited = time.perf_counter() - queued
            tell(Progress("stain"))
            if self.stainer.crew is None:
                self._network.submit(run.stain, tell).result()
            else:
                run.stainer = copy.copy(run.stainer)
                run.stain(tell, make_room=turn.close)
        return waited

    def _record(self, member: Member, run: Run, regions: list[Region], started: float) -> SlideRecord:
        result, card, written = run.result, self.stainer.model.card, record_of(run.result.output)
        job, earlier = written.job if written else "", Records(self._order.out).read(member.name)
        facts: dict[str, object] = {
            "name": member.name,
            "source": str(member.path),
            "patient": member.patient,
            "status": result.status,
            "error": "",
        }
        if result.status == "up-to-date" and earlier is not None and earlier.job == job:
            facts = dict(earlier) | facts
        else:
            facts |= {
                name: getattr(result, name)
                for name in ("model", "caveat", "device", "stained_pixels", "resumed_pixels")
            }
            facts |= {
                "fingerprint": run.slide.fingerprint,
                "output": result.output.name,
                "job": job,
                "quality": result.quality and result.quality.model_copy(update={"map": None}),
                "picture": _picture(result.output, result.quality),
                "seconds": time.perf_counter() - started,
            }
        colours, drawn = digest(card.chromogens, card.glass_rgb), member.annotations
        measured = colours + (fingerprint([drawn]) if drawn else "")
        # Without annotations, those of an earlier run stand.
        if not str(facts.get("measured", "")).startswith(measured):
            whole, *parts = measure_areas(run, regions)
            facts |= {"areas": whole, "regions": parts, "measured": measured}
        record = SlideRecord.model_validate(facts)
        missed = bool(drawn) and not any(region.tissue_mm2 for region in record.regions)
        return record.model_copy(update={"warnings": result.warnings + (_NO_TISSUE_DRAWN,) * missed})


def _picture(output: Path, quality: Quality | None) -> str:
    with open_slide(output) as slide:
        picture = slide.picture(slide.bounds, _PICTURE_SIDE)
    if quality is not None and quality.map is not None:
        picture = np.hstack((picture, draw_unfamiliarity(picture, quality.map, slide.width)))
    return b64encode(picture_bytes(picture, "JPEG")).decode()
