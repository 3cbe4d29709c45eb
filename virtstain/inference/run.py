"""One slide, from its file to a closed pyramid."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from virtstain import __version__
from virtstain.errors import SlideError
from virtstain.files import StrPath, digest, protect, refuse_existing, write_whole
from virtstain.geometry import Box
from virtstain.inference.engine import Engine
from virtstain.inference.inputs import area_to_stain, files_named, mask_to_stain, view_to_stain
from virtstain.inference.options import InferOptions, InferResult, OnProgress, Progress, Statistics
from virtstain.inference.quality import Inspector, quality_bytes
from virtstain.inference.stainers import Stainer, make_stainer
from virtstain.modelstore.card import CARD_FILE, WEIGHTS_FILE
from virtstain.modelstore.model import Model, as_model
from virtstain.pictures import preview
from virtstain.pictures.unfamiliarity import draw_unfamiliarity
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.mask import TissueMask
from virtstain.slides.provenance import ModelUsed, Origin, Provenance
from virtstain.slides.slide import Slide, open_slide, record_of
from virtstain.slides.tissue import USUAL_GLASS, glass_level
from virtstain.slides.view import SNAP, View
from virtstain.slides.writers.container import Canvas
from virtstain.slides.writers.formats import output_for
from virtstain.slides.writers.output import Output


def infer(
    slide: StrPath,
    out: StrPath,
    options: InferOptions | None = None,
    *,
    model: Model | StrPath | None = None,
    progress: OnProgress | None = None,
) -> InferResult:
    """Stain `slide` into `out`: a file, whose suffix picks the format, or a folder.

    After a failure or a kill, the same call goes on where the last one stopped.
    """
    started, options, tell = time.perf_counter(), options or InferOptions(), progress or (lambda _: None)
    with open_slide(slide, options.slide_mpp) as source:
        stainer = make_stainer(as_model(model), options)
        with slide_run(source, output_for(Path(out), source.path, options.format), stainer, options) as run:
            if not run.is_up_to_date():
                tell(Progress("mask"))
                run.prepare()
                run.stain(tell)
    return replace(run.result, seconds=time.perf_counter() - started)


@contextmanager
def slide_run(slide: Slide, path: Path, stainer: Stainer, options: InferOptions) -> Iterator["Run"]:
    """Leaving it closes the pyramid that `stain` filled. Only `stain` needs the stainer to itself."""
    model, view = stainer.model, view_to_stain(slide, stainer.model.card.mpp)
    inputs = [*slide.parts, *files_named(options), model.folder / CARD_FILE, model.folder / WEIGHTS_FILE]
    area = area_to_stain(slide, view, options.region)
    output = Output(path, options.compression, options.overwrite, inputs)
    with ExitStack() as closing:
        yield Run(slide, view, area, stainer, output, options, closing)


@dataclass
class Run:
    slide: Slide
    view: View
    area: Box
    stainer: Stainer
    output: Output
    options: InferOptions
    closing: ExitStack
    result: InferResult = field(init=False)

    def __post_init__(self) -> None:
        card, path = self.stainer.model.card, self.output.path
        self.result = InferResult(
            status="done",
            output=path,
            preview=path.with_name(f"{path.name}.preview.png") if self.options.preview else None,
            width=self.area.width,
            height=self.area.height,
            mpp=self.view.mpp,
            model=card.name,
            caveat=card.caveat,
            statistics=self.stainer.statistics.value,
            device=str(self.stainer.target.device),
            precision=self.stainer.precision,
            stained_pixels=0,
            resumed_pixels=0,
            seconds=0,
            quality=None,
            warnings=self._warnings(),
        )

    def is_up_to_date(self, in_cohort: bool = False) -> bool:
        """Any release may have made the output, in any precision unless one is given.

        A cohort also accepts one made from a copy of the slide. Its --overwrite replaces only what differs,
        so that it can be resumed.
        """
        found = record_of(self.output.path) if in_cohort else self.output.record()
        if found is None or not self._is_like(found):
            return False
        if not in_cohort and found.job != self._job(
            found.software.rpartition(" ")[2], found.source, found.settings
        ):
            return False
        warnings = self.result.warnings
        if found.settings.get("familiarity") != self.canvas.provenance.settings["familiarity"]:
            if self.options.overwrite:
                return False
            warnings += (
                "It was stained before the model was calibrated. --overwrite stains and checks it again.",
            )
        self.result = replace(
            self.result,
            status="up-to-date",
            precision=str(found.settings["precision"]),
            preview=None,
            quality=found.quality,
            warnings=warnings,
        )
        return True

    def prepare(self) -> None:
        """All that can be done without the device."""
        refuse_existing(self.output.path, self.output.overwrite)
        if self.result.preview is not None:
            protect(self.result.preview, self.output.inputs)
        self._inspector = Inspector(self.stainer, self.area, self.mask, self.glass)

    def plan(self) -> Engine:
        self.stainer.begin(self.slide, self.view)
        return Engine(self.stainer, self.area, self.mask, self.canvas, self._inspector.note)

    def stain(self, progress: OnProgress, make_room: Callable[[], None] = lambda: None) -> None:
        pyramid = self.closing.enter_context(self.output.open(self.canvas, self._write_preview))
        engine = self.plan()
        tasks = engine.remaining(pyramid)
        total, new = (sum(task.pixels for task in group) for group in (engine.tasks, tasks))
        done = total - new

        def advance(pixels: int) -> None:
            nonlocal done
            done += pixels
            progress(Progress("stain", done, total))

        advance(0)
        engine.run(tasks, pyramid, advance, make_room)
        progress(Progress("finish", total, total))
        quality = self._inspector.verdict(pyramid.notes.values())
        pyramid.relabel(self.canvas.provenance.model_copy(update={"quality": quality}))
        self.result = replace(
            self.result,
            status="done" if total else "no-tissue",
            stained_pixels=new,
            resumed_pixels=total - new,
            quality=quality,
        )

    @cached_property
    def mask(self) -> TissueMask | None:
        return mask_to_stain(self.slide, self.view, self.area, self.options.mask)

    @property
    def given_mask(self) -> TissueMask | None:
        """The user's own, and not one that was found."""
        return None if isinstance(self.options.mask, bool) else self.mask

    @cached_property
    def glass(self) -> float:
        """The green of the source's glass. Without the mask's search, only the region need be readable."""
        is_whole = self.options.mask is True or self.options.region is None
        try:
            return glass_level(
                self.slide.thumbnail if is_whole else self.slide.picture(self.view.to_base(self.area))
            )
        except SlideError:
            return USUAL_GLASS  # staining goes as far as it can, and then names the place

    def _job(self, version: str, source: Origin | None, settings: object) -> str:
        return digest(version, source, self.slide.change_stamp, self.area, self.stainer.model.card, settings)

    def _is_like(self, found: Provenance) -> bool:
        ours, free = (
            self.canvas.provenance,
            dict.fromkeys(["familiarity", *["precision"] * (not self.options.precision)]),
        )
        same_model = found.model and found.model.weights_sha256 == self.stainer.model.card.weights_sha256
        if not (same_model and found.source == ours.source and found.settings | free == ours.settings | free):
            return False
        with open_slide(self.output.path) as existing:
            return existing.bounds.shape == self.area.shape

    @cached_property
    def canvas(self) -> Canvas:
        card, slide, scale, options = self.stainer.model.card, self.slide, self.view.downsample, self.options
        source = Origin(
            fingerprint=slide.fingerprint,
            width=slide.width,
            height=slide.height,
            mpp=slide.require_mpp(),
            x=self.area.x * scale,
            y=self.area.y * scale,
            downsample=scale,
        )
        settings: dict[str, str | int | float | None] = {
            "statistics": self.stainer.statistics.value,
            "precision": self.stainer.precision,
            "tile_size": options.tile_size,
            "overlap": options.overlap,
            "mask": f"file {self.given_mask.digest}"
            if self.given_mask
            else "found"
            if options.mask
            else "none",
            "encoding": self.output.encoding,
            "familiarity": card.familiarity.threshold if card.familiarity else None,
        }
        record = Provenance(
            kind="virtual-stain",
            name=f"SYNTHETIC {card.target_stain} by {card.name}. {card.caveat}. Not for diagnosis.",
            mpp=self.view.mpp,
            job=self._job(__version__, source, settings),
            source=source,
            model=ModelUsed(
                name=card.name,
                weights_sha256=card.weights_sha256,
                target_stain=card.target_stain,
                chromogens=card.chromogens,
                caveat=card.caveat,
                training_slides=card.training_data.slides,
            ),
            settings=settings,
        )
        return Canvas(self.area.width, self.area.height, card.glass_rgb, record, quality_bytes(self.area))

    def _warnings(self) -> tuple[str, ...]:
        card, statistics, made = self.stainer.model.card, self.stainer.statistics, self.slide.provenance
        cases = {
            "--statistics tile leaves seams between windows.": statistics == Statistics.TILE,
            f"{card.name} was trained with stored statistics, and may be wrong without them.": (
                card.statistics == "model" and statistics != Statistics.MODEL
            ),
            f"The slide's pixels are coarser than the model's {card.mpp:g} µm, and were enlarged.": (
                self.view.downsample < 1 - SNAP / 2
            ),
            "The input is itself a virtual stain.": made is not None and made.kind == "virtual-stain",
        }
        return tuple(message for message, applies in cases.items() if applies)

    def _write_preview(self, finished: Path) -> None:
        if self.result.preview is None:
            return
        with open_slide(finished) as stained:
            result = stained.picture(stained.bounds, preview.SIDE)
        if self.options.region is None:
            source = self.slide.thumbnail
        else:
            source = self.slide.picture(self.view.to_base(self.area), preview.SIDE)
        cells = np.ones((1, 1), np.uint8) if self.mask is None else self.mask.tissue(self.area)
        quality, odd = self.result.quality, None
        assert quality is not None
        if quality.map is not None:
            odd = draw_unfamiliarity(result, quality.map, self.area.width)
        flags = f" Flagged: {', '.join(quality.flags)}." * bool(quality.flags)
        page = preview.draw_preview(source, cells, result, odd, self.canvas.provenance.name + flags)
        write_whole(self.result.preview, picture_bytes(page, "PNG"))
