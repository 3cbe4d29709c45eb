"""One slide, from its file to a closed pyramid."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from virtstain import __version__
from virtstain.errors import SlideError, UsageError
from virtstain.files import StrPath, digest, protect, refuse_existing, write_whole
from virtstain.geometry import Box
from virtstain.inference.engine import Destination, Engine
from virtstain.inference.inputs import (
    area_to_stain,
    files_named,
    mask_to_stain,
    require_marker_branch,
    view_to_stain,
)
from virtstain.inference.options import InferOptions, InferResult, OnProgress, Progress, Statistics
from virtstain.inference.quality import Inspector, quality_bytes
from virtstain.inference.stainers import Stainer, make_stainer
from virtstain.inference.transfer import Arriving
from virtstain.modelstore.card import CARD_FILE, WEIGHTS_FILE, Card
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
from virtstain.slides.writers.formats import Compression, has_image_suffix, output_for
from virtstain.slides.writers.output import Output
from virtstain.tables import name_key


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
    marker_map = None
    if options.marker_map is not None:
        marker_map = _marker_map(Path(options.marker_map), slide, output, model.card, options)
    with ExitStack() as closing:
        yield Run(slide, view, area, stainer, output, marker_map, options, closing)


def _marker_map(given: Path, slide: Slide, stain: Output, card: Card, options: InferOptions) -> Output:
    require_marker_branch(card)
    path = given if has_image_suffix(given) else output_for(given, slide.path, options.format)
    places = [name_key(str(file.resolve())) for file in (path, stain.path, _preview_of(stain.path))]
    if (
        places[0] in places[1:]
        or Path(places[0]).is_relative_to(places[1])
        or Path(places[1]).is_relative_to(places[0])
    ):
        raise UsageError(f"--marker-map {given} would take the place of {stain.path}. Choose another.")
    return Output(path, Compression.DEFLATE, options.overwrite, stain.inputs)


def _preview_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.preview.png")


@dataclass
class Run:
    slide: Slide
    view: View
    area: Box
    stainer: Stainer
    output: Output
    marker_map: Output | None
    options: InferOptions
    closing: ExitStack
    result: InferResult = field(init=False)

    def __post_init__(self) -> None:
        card, path = self.stainer.model.card, self.output.path
        self._canvases: dict[Path, Canvas] = {}
        self._missing = [output for output in (self.output, self.marker_map) if output is not None]
        self.result = InferResult(
            status="done",
            output=path,
            marker_map=self.marker_map.path if self.marker_map else None,
            preview=_preview_of(path) if self.options.preview else None,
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
        """Whether the virtual stain, and any marker map, are there. Only the rest is written.

        Any release may have made them, in any precision unless one is given. A cohort also accepts those
        made from a copy of the slide. Its --overwrite replaces only what differs, so that it can be resumed.
        """
        records = [self._current_record(output, in_cohort) for output in self._missing]
        self._missing = [
            output for output, found in zip(self._missing, records, strict=True) if found is None
        ]
        if self.output not in self._missing:
            self.result = replace(self.result, preview=None)
        if self._missing or (found := records[0]) is None:
            return False
        warnings = self.result.warnings
        if not self._has_our_checks(found):
            warnings += (
                "It was stained before the model was calibrated. --overwrite stains and checks it again.",
            )
        self.result = replace(
            self.result,
            status="up-to-date",
            precision=str(found.settings["precision"]),
            quality=found.quality,
            warnings=warnings,
        )
        return True

    def prepare(self) -> None:
        """All that can be done without the device."""
        for output in self._missing:
            refuse_existing(output.path, output.overwrite)
        if self.result.preview is not None:
            protect(self.result.preview, self.output.inputs)
        self._inspector = Inspector(self.stainer, self.area, self.mask, self.glass)

    def plan(self) -> Engine:
        self.stainer.begin(self.slide, self.view)
        return Engine(self.stainer, self.area, self.mask, self._inspector.note)

    def stain(self, progress: OnProgress, make_room: Callable[[], None] = lambda: None) -> None:
        destinations = [self._open(output) for output in self._missing]
        engine = self.plan()
        tasks = engine.remaining(destinations)
        total, new = (sum(task.pixels for task in group) for group in (engine.tasks, tasks))
        done = total - new

        def advance(pixels: int) -> None:
            nonlocal done
            done += pixels
            progress(Progress("stain", done, total))

        advance(0)
        engine.run(tasks, destinations, advance, make_room)
        progress(Progress("finish", total, total))
        quality = self._inspector.verdict(destinations[0].pyramid.notes.values())
        for each in destinations:
            each.pyramid.relabel(each.canvas.provenance.model_copy(update={"quality": quality}))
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

    def _open(self, output: Output) -> Destination:
        canvas, is_stain = self._canvas(output), output is self.output
        pyramid = self.closing.enter_context(output.open(canvas, self._write_preview if is_stain else None))
        return Destination(pyramid, canvas, Arriving.wait if is_stain else Arriving.marker_map)

    def _current_record(self, output: Output, in_cohort: bool) -> Provenance | None:
        """That of the file at `output`, if it need not be written again."""
        found = record_of(output.path) if in_cohort else output.record()
        if found is None or not self._is_like(found, output):
            return None
        version = found.software.rpartition(" ")[2]
        if not in_cohort and found.job != self._job(version, found.source, found.settings):
            return None
        return None if self.options.overwrite and not self._has_our_checks(found) else found

    def _has_our_checks(self, found: Provenance) -> bool:
        return (
            found.settings.get("familiarity") == self._canvas(self.output).provenance.settings["familiarity"]
        )

    def _is_like(self, found: Provenance, output: Output) -> bool:
        ours = self._canvas(output).provenance
        free = dict.fromkeys(["familiarity"] if self.options.precision else ["familiarity", "precision"])
        same_model = found.model and found.model.weights_sha256 == self.stainer.model.card.weights_sha256
        if not (same_model and found.source == ours.source and found.settings | free == ours.settings | free):
            return False
        with open_slide(output.path) as existing:
            return existing.bounds.shape == self.area.shape

    def _canvas(self, output: Output) -> Canvas:
        """Made once for each output, since that hashes the card and any given mask."""
        if output.path not in self._canvases:
            self._canvases[output.path] = self._new_canvas(output)
        return self._canvases[output.path]

    def _new_canvas(self, output: Output) -> Canvas:
        card, slide, scale, options = self.stainer.model.card, self.slide, self.view.downsample, self.options
        is_stain = output is self.output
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
            "encoding": output.encoding if is_stain else f"{output.encoding} grey",
            "familiarity": card.familiarity.threshold if card.familiarity else None,
        }
        shown = card.target_stain if is_stain else f"probability of {card.target_stain}, out of 255,"
        record = Provenance(
            kind="virtual-stain" if is_stain else "marker-map",
            name=f"SYNTHETIC {shown} by {card.name}. {card.caveat}. Not for diagnosis.",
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
        glass = card.glass_rgb if is_stain else (0,)
        return Canvas(self.area.width, self.area.height, glass, record, quality_bytes(self.area))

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
        page = preview.draw_preview(
            source, cells, result, odd, self._canvas(self.output).provenance.name + flags
        )
        write_whole(self.result.preview, picture_bytes(page, "PNG"))
