"""One device at work. Several slides are in hand at once, but only one is in the network."""

import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from virtstain.cohort.areas import measure_areas
from virtstain.cohort.members import Member
from virtstain.cohort.records import Records, SlideRecord
from virtstain.errors import SlideError, VirtstainError
from virtstain.files import change_stamp, digest, fingerprint
from virtstain.inference.options import InferOptions, Progress
from virtstain.inference.run import Run, slide_run
from virtstain.inference.stainers import make_stainer
from virtstain.modelstore.model import Model
from virtstain.nets.devices import choose_target
from virtstain.pictures.unfamiliarity import draw_unfamiliarity
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.geojson import read_regions
from virtstain.slides.provenance import Quality
from virtstain.slides.slide import open_slide
from virtstain.slides.writers.formats import Format

IN_HAND = 3
"""One slide is being prepared, one stained and one closed."""
_PICTURE_SIDE = 320


@dataclass(frozen=True)
class Order:
    """What is the same for every slide."""

    out: Path
    options: InferOptions
    fallback_mpp: float | None


def failure(member: Member, error: BaseException) -> SlideRecord:
    cause = str(error) if isinstance(error, VirtstainError | OSError) else f"{type(error).__name__}: {error}"
    return SlideRecord(
        name=member.name, source=str(member.path), patient=member.patient, status="failed", error=cause
    )


class Station:
    def __init__(self, model: Model, order: Order) -> None:
        options, self._order = order.options, order
        self.stainer = make_stainer(model, choose_target(options.device, options.precision), options)
        # Always the same thread: cuDNN remembers its tuning by thread.
        self._network = ThreadPoolExecutor(1, "virtstain-network")
        self._in_hand, self._stopped = threading.Semaphore(IN_HAND), threading.Event()

    def stop(self) -> None:
        """Slides in hand keep their finished blocks, and end."""
        self._stopped.set()

    def process(
        self, member: Member, progress: Callable[[Member, Progress], None] | None = None
    ) -> SlideRecord:
        """Whatever goes wrong with the slide is in its record. Safe from many threads."""

        def tell(state: Progress) -> None:
            if self._stopped.is_set():
                raise CancelledError
            if progress is not None:
                progress(member, state)

        with self._in_hand:
            try:
                return self._process(member, tell)
            except Exception as error:
                return failure(member, error)

    @contextmanager
    def opened(self, member: Member) -> Iterator[Run]:
        options, out = self._order.options, self._order.out
        given = options.slide_mpp if member.mpp is None else member.mpp
        with open_slide(member.path, given) as slide:
            slide.mpp = slide.mpp or self._order.fallback_mpp
            if slide.mpp is None:
                raise SlideError(
                    f"{slide.path} {slide.mpp_origin}. Pass --fallback-mpp (0.25 for most 40x scans, 0.5 "
                    "for 20x), "
                    "or list the slides in a CSV with the columns slide and mpp."
                )
            path = out / f"{member.name}.{options.format or Format.OME_TIFF}"
            with slide_run(
                slide, path, self.stainer, replace(options, mask=member.mask or options.mask)
            ) as run:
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

        def stain(queued: float) -> float:
            waited = time.perf_counter() - queued
            tell(Progress("stain"))
            run.stain(tell)
            return waited

        with self.opened(member) as run:
            if not run.is_up_to_date(by_fingerprint=True):
                tell(Progress("mask"))
                run.prepare()
                waited = self._network.submit(stain, time.perf_counter()).result()
            source = run.slide.fingerprint
        result, card = run.result, self.stainer.model.card
        measured = digest(
            change_stamp([result.output]), member.annotations and fingerprint([member.annotations])
        )
        own = {
            "source": str(member.path),
            "patient": member.patient,
            "status": result.status,
            "name": member.name,
        }
        earlier = Records(self._order.out).read(member.name) if result.status == "up-to-date" else None
        if earlier is not None and earlier.measured == measured:
            return earlier.model_copy(update=own)
        whole, *parts = measure_areas(result.output, card, regions)
        outside = regions and not any(part.tissue_mm2 for part in parts)
        facts = {
            "warnings": result.warnings
            + ("No annotated area holds tissue. Are they this slide's?",) * bool(outside),
            "fingerprint": source,
            "output": result.output.name,
            "model": card.name,
            "caveat": card.caveat,
            "device": result.device,
            "stained_pixels": result.stained_pixels,
            "resumed_pixels": result.resumed_pixels,
            "quality": result.quality and result.quality.model_copy(update={"map": None}),
            "areas": whole,
            "regions": parts,
            "measured": measured,
            "picture": _picture(result.output, result.quality),
            "seconds": time.perf_counter() - started - waited,
        }
        return SlideRecord.model_validate(own | facts)


def _picture(output: Path, quality: Quality | None) -> str:
    with open_slide(output) as slide:
        picture = slide.picture(slide.bounds, _PICTURE_SIDE)
    if quality is not None and quality.map is not None:
        picture = np.hstack((picture, draw_unfamiliarity(picture, quality.map, slide.width)))
    return b64encode(picture_bytes(picture, "JPEG")).decode()
