"""Registering each case, cutting its fields and scoring them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from virtstain.errors import SlideError, UsageError, VirtstainError
from virtstain.evaluation.cases import CONTROL, Case, cases_from_paths, cases_from_table
from virtstain.evaluation.fields import choose_fields
from virtstain.evaluation.options import EvalOptions, OnProgress
from virtstain.evaluation.results import Evaluation, Example, FieldScore, SlideResult
from virtstain.evaluation.scoring import FieldScorer, Measured
from virtstain.evaluation.stack import Stack, open_stack
from virtstain.evaluation.summary import summarise
from virtstain.files import StrPath, as_paths
from virtstain.metrics import cwssim
from virtstain.nets.devices import choose_target
from virtstain.registration.overlay import overlay_picture
from virtstain.slides.encoding import picture_bytes
from virtstain.threads import ahead

LEAST_TISSUE = 0.25
_ANY_TISSUE = 0.01
_EXAMPLES = 3
MAX_PICTURED_SLIDES = 100


def evaluate(
    real: StrPath,
    virtual: StrPath | Sequence[StrPath],
    source: StrPath | None = None,
    options: EvalOptions | None = None,
    *,
    progress: OnProgress | None = None,
) -> Evaluation:
    """Score one or more virtual slides against a real section, or folders of them paired by name.

    Of several cases, those that fail are listed in the result. A single one raises its error.
    """
    options = options or EvalOptions()
    virtuals = [Path(path) for path in virtual] if isinstance(virtual, list | tuple) else [Path(virtual)]  # type: ignore[arg-type]
    if not virtuals:
        raise UsageError("There is no virtual slide to score.")
    cases, warnings = cases_from_paths(
        Path(real), virtuals, None if source is None else Path(source), options
    )
    return _evaluate(cases, options, warnings, progress)


def evaluate_table(
    pairs: StrPath, options: EvalOptions | None = None, *, progress: OnProgress | None = None
) -> Evaluation:
    """Like `evaluate`, for the cases that a CSV lists."""
    options = options or EvalOptions()
    cases, warnings = cases_from_table(Path(pairs), options)
    return _evaluate(cases, options, warnings, progress)


def _evaluate(
    cases: list[Case], options: EvalOptions, warnings: list[str], progress: OnProgress | None
) -> Evaluation:
    models = [*cases[0].virtuals, *([CONTROL] if cases[0].source else [])]
    device = choose_target(options.device).device
    # Apple's GPU has no float64.
    device = device if device.type == "cuda" else torch.device("cpu")
    for least_tissue in (LEAST_TISSUE, _ANY_TISSUE):
        evaluation = Evaluation(
            options,
            models,
            least_tissue,
            "slide" if cases[0].patient is None else "patient",
            warnings=list(warnings),
        )
        run = _Run(evaluation, device, progress or (lambda *_: None))
        for case in cases:
            try:
                run.add(case)
            except VirtstainError as error:
                if len(cases) == 1 or isinstance(error, UsageError):
                    raise
                evaluation.failed[case.name] = str(error)
        if not evaluation.slides:
            raise SlideError("No case could be scored:\n" + "\n".join(list(evaluation.failed.values())[:5]))
        if evaluation.fields:
            evaluation.summary = summarise(evaluation)
            return evaluation
        left_out = sum(count for slide in evaluation.slides for count in slide.left_out.values())
        warnings = [*warnings, "No field is a quarter tissue, so fields with any tissue were scored."]
    raise SlideError(
        f"{cases[0].real} has no tissue that the virtual slide covers and matches, so there is nothing "
        "to score." + f" {left_out} fields were left out, as distorted or without a partner." * bool(left_out)
    )


@dataclass
class _Run:
    evaluation: Evaluation
    device: torch.device
    progress: OnProgress
    previous: Tensor | None = None
    """The bands of the field scored last."""

    def add(self, case: Case) -> None:
        evaluation = self.evaluation
        self.progress(case.name, 0, 0)
        with open_stack(case) as stack:
            scorer = FieldScorer(stack, case.options, self.device, evaluation.least_tissue)
            boxes, left_out = choose_fields(stack, case.options.field_size, evaluation.least_tissue)
            result = _describe(case, stack, scorer, dict(left_out))
            # In a shuffled order, the field before is an unrelated one: that gives the chance level.
            random.Random(0).shuffle(boxes)
            examples = list(evaluation.examples)
            with ahead(scorer.measure, boxes) as results:
                for done, measured in enumerate(results, 1):
                    if measured is not None:
                        result.fields += self._rows(case, stack, measured)
                        examples = _with_example(examples, case.name, measured)
                    self.progress(case.name, done * boxes[0].area, len(boxes) * boxes[0].area)
            result.fields.sort(key=lambda score: (score.box.y, score.box.x))
            if not result.fields:
                result.warnings.append("It has no field with enough matched tissue, and was not scored.")
            if (stack.transform or len(boxes) > 1) and len(evaluation.slides) < MAX_PICTURED_SLIDES:
                _add_pictures(result, stack)
        evaluation.slides.append(result)
        evaluation.examples = examples

    def _rows(self, case: Case, stack: Stack, measured: Measured) -> list[FieldScore]:
        bands, box = measured.bands, measured.box
        other = self.previous
        if other is None or other.shape != bands.shape:
            # With no other field, this one upside down: turning an image conjugates and flips its bands.
            other = bands.flip(-2, -1).conj()
        chances = cwssim.similarity(bands[:1], other[1:].resolve_conj()).tolist()
        self.previous = bands
        ((x, y),) = stack.to_real(np.array([[box.x + box.width / 2, box.y + box.height / 2]])).tolist()
        place = box, (x, y), measured.tissue, measured.levels
        rows = zip(stack.layers, measured.cwssim, chances, measured.seams, measured.scores, strict=True)
        return [FieldScore(case.name, case.patient or case.name, row[0], *place, *row[1:]) for row in rows]


def _describe(case: Case, stack: Stack, scorer: FieldScorer, left_out: dict[str, int]) -> SlideResult:
    slides = [layer.slide for layer in (stack.real, *stack.layers.values())]
    origins = [slide.provenance.source for slide in slides if slide.provenance and slide.provenance.source]
    scans = {item.fingerprint for item in (*slides, *origins)}  # type: ignore[attr-defined]
    used = {
        name: layer.slide.provenance.model for name, layer in stack.layers.items() if layer.slide.provenance
    }
    trained_on = [name for name, model in used.items() if model and scans & set(model.training_slides)]
    real_record = stack.real.slide.provenance
    cases = {
        **{
            f"It was in the training data of the model behind {name}, so its scores flatter it.": True
            for name in trained_on
        },
        "Without --source, the first virtual slide was the one registered, which favours it.": (
            stack.transform is not None
            and len(case.virtuals) > 1
            and not case.source
            and not case.options.transform
        ),
        "The real section's pixels are coarser than the virtual slide's, which inflates detail.": (
            stack.real.place.scale < 0.75
        ),
        "Its real slide is a virtual stain.": real_record is not None and real_record.model is not None,
    }
    warnings = [message for message, applies in cases.items() if applies]
    return SlideResult(
        name=case.name,
        patient=case.patient or case.name,
        inputs=[*(part for slide in slides for part in slide.parts), *as_paths(case.options.transform)],
        mpp=stack.mpp,
        chromogens=scorer.chromogens,
        left_out=left_out,
        transform=stack.transform,
        warnings=warnings + (stack.transform.warnings() if stack.transform else []),
        trained_on=trained_on,
    )


def _with_example(examples: list[Example], slide: str, measured: Measured) -> list[Example]:
    """The worst and the best few, with this field if it is one of them."""
    score, is_full = measured.cwssim[0], len(examples) == 2 * _EXAMPLES
    if np.isnan(score) or (
        is_full and examples[_EXAMPLES - 1].cwssim[0] <= score <= examples[_EXAMPLES].cwssim[0]
    ):
        return examples
    pictures = [picture_bytes(picture, "JPEG") for picture in measured.pictures]
    new = Example(slide, measured.box, measured.cwssim, pictures)
    ranked = sorted([*examples, new], key=lambda example: example.cwssim[0])
    return ranked[:_EXAMPLES] + ranked[-_EXAMPLES:] if is_full else ranked


def _add_pictures(result: SlideResult, stack: Stack) -> None:
    result.thumbnail, result.bounds = picture_bytes(stack.first.slide.thumbnail, "JPEG"), stack.first.bounds
    if stack.transform is not None:
        result.overlay = picture_bytes(
            overlay_picture(stack.transform, stack.real.slide, stack.registered.slide), "JPEG"
        )
