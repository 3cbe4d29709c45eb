"""Scoring virtual stains against masks or outlines, from their pixels."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from virtstain.errors import SlideError, UsageError, VirtstainError
from virtstain.evaluation.cases import Case, cases_from_paths, cases_from_table
from virtstain.evaluation.options import EvalOptions, OnProgress
from virtstain.files import Paths, StrPath, as_paths
from virtstain.geometry import Box
from virtstain.metrics.markers import GRAIN, THRESHOLD, Unmixer, over_whole_cells
from virtstain.metrics.segmentation import LabelCounts, stained_tissue
from virtstain.pictures.label_errors import draw_label_errors
from virtstain.registration.frames import placed
from virtstain.registration.resample import resample
from virtstain.registration.warp import Scaling
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.geojson import is_geojson
from virtstain.slides.labels import (
    POSITIVE,
    UNKNOWN,
    Frame,
    misplaced,
    positive_for,
    read_labels,
    require_on_tissue,
)
from virtstain.slides.provenance import parse_chromogen
from virtstain.slides.slide import Slide, open_among
from virtstain.slides.tissue import USUAL_GLASS, glass_level
from virtstain.threads import ahead

MAX_PICTURED_SLIDES = 100
_CHUNK, _OVERLAP = 512, 2
"""In squares of `GRAIN` pixels."""
_FINEST_MPP = 1.0
_PICTURE_SIDE = 640
_WITHOUT_SOURCE = (
    "Without --source, tissue is found in the virtual slide. Tissue that a model left blank is not counted."
)


@dataclass
class LabelScore:
    """One virtual slide against its labels."""

    slide: str
    patient: str
    model: str
    counts: LabelCounts
    picture: bytes = field(repr=False)
    """A JPEG of its errors. Only the worst slides keep one."""


@dataclass
class LabelEvaluation:
    models: list[str]
    scores: list[LabelScore] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)

    @property
    def summary(self) -> dict[str, Any]:
        """What `eval --labels --json` prints. The scores at its top are the first model's."""
        models = _by_model(self.scores)
        groups: dict[str, dict[str, list[LabelScore]]] = {"slides": {}, "patients": {}}
        for score in self.scores:
            groups["slides"].setdefault(score.slide, []).append(score)
            groups["patients"].setdefault(score.patient, []).append(score)
        return {
            **models[self.models[0]],
            "models": models,
            **{kind: {name: _by_model(own) for name, own in group.items()} for kind, group in groups.items()},
            "threshold": THRESHOLD,
            "failed": self.failed,
            "warnings": self.warnings,
        }


def _by_model(scores: Sequence[LabelScore]) -> dict[str, dict[str, Any]]:
    found = {}
    for model in dict.fromkeys(score.model for score in scores):
        counts = reduce(add, (score.counts for score in scores if score.model == model))
        found[model] = {
            **_rounded(counts.scores()),
            "positive_share": round(counts.positives / counts.total, 4),
            "marking_everything": _rounded(counts.marking_everything().scores()),
        }
    return found


def _rounded(scores: dict[str, float]) -> dict[str, float | None]:
    return {name: round(value, 4) if math.isfinite(value) else None for name, value in scores.items()}


def evaluate_labels(
    labels: StrPath,
    virtual: Paths,
    source: StrPath | None = None,
    options: EvalOptions | None = None,
    *,
    progress: OnProgress | None = None,
) -> LabelEvaluation:
    """Score one or more virtual slides against a mask or GeoJSON, or folders of them paired by name.

    Labels are in the frame of the H&E slide that was stained. `source` is that slide.
    """
    if not as_paths(virtual):
        raise UsageError("There is no virtual slide to score.")
    sources = None if source is None else Path(source)
    found = cases_from_paths(
        Path(labels), as_paths(virtual), sources, options or EvalOptions(), truth="labels"
    )
    return _evaluate(*found, progress)


def evaluate_labels_table(
    table: StrPath, options: EvalOptions | None = None, *, progress: OnProgress | None = None
) -> LabelEvaluation:
    """Like `evaluate_labels`, for a CSV with the columns labels and virtual."""
    return _evaluate(*cases_from_table(Path(table), options or EvalOptions(), truth="labels"), progress)


def _evaluate(cases: list[Case], warnings: list[str], progress: OnProgress | None) -> LabelEvaluation:
    if cases[0].options.transform is not None:
        raise UsageError("Labels lie on the stained slide itself. Leave --transform out.")
    positive, notes = positive_for([case.real for case in cases], cases[0].options.positive)
    warnings += notes
    evaluation = LabelEvaluation(list(cases[0].virtuals), warnings=warnings)
    if cases[0].source is None:
        warnings.append(_WITHOUT_SOURCE)
    for case in cases:
        try:
            own = [_score(case, model, positive, evaluation, progress) for model in case.virtuals]
        except VirtstainError as error:
            if len(cases) == 1 or isinstance(error, UsageError):
                raise
            evaluation.failed[case.name] = str(error)
        else:
            evaluation.scores += own
            _keep_worst_pictures(evaluation.scores)
    if not evaluation.scores:
        raise SlideError("No case could be scored:\n" + "\n".join(list(evaluation.failed.values())[:5]))
    counts = reduce(add, (score.counts for score in evaluation.scores))
    if counts.positives in (0, counts.total):
        warnings.append(
            f"No tissue is labelled {'negative' if counts.positives else 'positive'}, so the scores that "
            "need it are not given. What is not labelled is unknown."
        )
    return evaluation


def _keep_worst_pictures(scores: list[LabelScore]) -> None:
    pictured = sorted(
        (score for score in scores if score.picture), key=lambda score: -score.counts.error_share
    )
    for score in pictured[MAX_PICTURED_SLIDES:]:
        score.picture = b""


def _score(
    case: Case,
    model: str,
    positive: Sequence[str],
    evaluation: LabelEvaluation,
    progress: OnProgress | None,
) -> LabelScore:
    options = case.options
    with ExitStack() as opened:
        virtual = opened.enter_context(
            open_among(case.virtuals[model], options.virtual_mpp, options.slide_mpp)
        )
        source = None
        if case.source is not None:
            source = opened.enter_context(open_among(case.source, options.source_mpp, options.slide_mpp))
        record = virtual.provenance
        if not virtual.is_colour:
            raise SlideError(
                f"{virtual.path} is a greyscale image. Give the virtual stain, and not its marker map."
            )
        evaluation.inputs += [case.real, *virtual.parts, *(source.parts if source else ())]
        if (
            record
            and record.source
            and record.model
            and record.source.fingerprint in record.model.training_slides
        ):
            evaluation.warnings.append(
                f"{case.name} was in the training data of {record.model.name}, so its scores flatter it."
            )
        if source is None and not (record and record.source) and is_geojson(case.real):
            evaluation.warnings.append(
                f"{virtual.path} does not record its source, so the outlines are taken to be in its own "
                "pixels. If they were drawn on the H&E at another scale, give --source."
            )
        scorer = _Scorer(virtual, source, case, positive)
        chunks, counts = list(scorer.grid.split(_CHUNK)), LabelCounts()
        # The picture takes every few squares.
        stride = 2 ** max(math.ceil(math.log2(max(scorer.grid.shape) / _PICTURE_SIDE)), 0)
        outcomes = np.full((*scorer.grid.cells(stride).shape, 2), UNKNOWN, np.uint8)
        drawn = 0
        with ahead(scorer.compare, chunks) as results:
            for done, (chunk, (own, positives, found)) in enumerate(zip(chunks, results, strict=True), 1):
                counts += own
                drawn += positives
                if chunk.x % stride == chunk.y % stride == 0:
                    outcomes[chunk.cells(stride).slices] = found[::stride, ::stride]
                if progress is not None:
                    progress(case.name, done * virtual.bounds.area // len(chunks), virtual.bounds.area)
        if not counts.total:
            raise misplaced(case.real, virtual.path)
        require_on_tissue(counts.positives, drawn, case.real, virtual.path)
        shown = virtual.picture(virtual.bounds, _PICTURE_SIDE)
        picture = picture_bytes(draw_label_errors(shown, outcomes[..., 0], outcomes[..., 1] == 1), "JPEG")
    return LabelScore(case.name, case.patient or case.name, model, counts, picture)


class _Scorer:
    """Compares in squares of `GRAIN` pixels, at the virtual slide's scale or at 1 µm if that is coarser."""

    def __init__(self, virtual: Slide, source: Slide | None, case: Case, positive: Sequence[str]) -> None:
        record = virtual.provenance
        origin = record.source if record else None
        if source is not None:
            place = placed(virtual, source, same_scan=True)
            frame = Frame(source.width, source.height, place.scale, source.scanned)
        elif origin is not None:
            place = Scaling(origin.x, origin.y, origin.downsample)
            frame = Frame(origin.width, origin.height, origin.downsample)
        else:
            place, frame = Scaling(), Frame(virtual.width, virtual.height, 1)
        self._labels = read_labels(case.real, frame, positive)
        self._view = virtual.scaled(max(_FINEST_MPP / (virtual.mpp or _FINEST_MPP), 1))
        self.grid = self._view.bounds.cells(GRAIN)
        self._place = Scaling(place.x, place.y, place.scale * self._view.downsample)
        self._source = source.scaled(max(self._place.scale, 1)) if source else None
        # An image that shows no glass has it put at white, which would make tissue of every lumen.
        self._glass, self._source_glass = (
            min(glass_level(slide.thumbnail), USUAL_GLASS) for slide in (virtual, source or virtual)
        )
        chromogens = tuple(map(parse_chromogen, case.options.chromogens))
        recorded = record.model.chromogens if record and record.model else ()
        self._unmix = Unmixer(chromogens or recorded or [parse_chromogen("dab")])

    def compare(self, chunk: Box) -> tuple[LabelCounts, int, np.ndarray]:
        """Also the count of positive labels, and each scored square's label beside whether it is marked."""
        place = self._place
        codes = self._labels.read(chunk, GRAIN * place.scale, (place.x, place.y))
        if (codes == UNKNOWN).all():
            return LabelCounts(), 0, np.dstack((codes, codes))
        wide = chunk.grow(_OVERLAP)
        pixels = self._view.read(wide.scale(GRAIN), "edge")
        # Of a double stain, either chromogen counts.
        amounts = over_whole_cells(self._unmix(pixels, self._glass).max(2))[chunk.within(wide)]
        if self._source is not None:
            pixels = resample(self._source, place, wide.scale(GRAIN))
        means = cv2.resize(pixels, wide.shape[::-1], interpolation=cv2.INTER_AREA)[chunk.within(wide)]
        scored = (codes != UNKNOWN) & stained_tissue(means, self._source_glass)
        outcomes = np.dstack((np.where(scored, codes, UNKNOWN), amounts > THRESHOLD))
        return (
            LabelCounts.of(amounts[scored], codes[scored] == POSITIVE),
            int((codes == POSITIVE).sum()),
            outcomes,
        )
