"""Storing what a model's training tissue looks like to it, so that `infer` can point out other tissue."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from virtstain.errors import ModelError, OutputError, SlideError
from virtstain.files import Paths, StrPath, protect, write_whole
from virtstain.inference.arrays import ArrayStainer
from virtstain.inference.probes import SQUARE
from virtstain.metrics.familiarity import FOLDS, LEAST_SQUARES, fit_cloud
from virtstain.modelstore.card import (
    CARD_FILE,
    FORMAT_VERSION,
    WEIGHTS_FILE,
    Card,
    builtin_models,
    card_bytes,
)
from virtstain.modelstore.familiarity import Familiarity
from virtstain.modelstore.model import Model, check_destination, load_model, save_model
from virtstain.nets.devices import choose_target
from virtstain.nets.kernels import Target
from virtstain.threads import ahead
from virtstain.training.crops import Place, unreadable
from virtstain.training.export import Calibrate
from virtstain.training.fields import CONTEXT, grid_fields, spread
from virtstain.training.listing import list_slides
from virtstain.training.options import CalibrateOptions, OnEvent, Reporter
from virtstain.training.sections import Section, read_headers, survey, without_copies
from virtstain.training.shelf import Shelf

TOO_LITTLE = f"Familiarity needs at least {LEAST_SQUARES} squares of {SQUARE} px of tissue."
_CPU_PIXELS, _GPU_PIXELS = 20 << 20, 160 << 20


def calibrate(
    model: StrPath,
    slides: Paths,
    out: StrPath | None = None,
    options: CalibrateOptions | None = None,
    *,
    progress: OnEvent | None = None,
) -> Card:
    """Measure the slides that `model` was trained on, and store that in its card or in a copy, `out`."""
    options, reporter, loaded = options or CalibrateOptions(), Reporter(progress), load_model(model)
    if out is not None:
        protect(Path(out), [loaded.folder / CARD_FILE])
        check_destination(Path(out), options.overwrite)
    elif loaded.folder.resolve() in [folder.resolve() for folder in builtin_models().values()]:
        raise ModelError(f"{loaded.card.name} is built in, and is not changed. Pass --out DIR for a copy.")
    elif loaded.card.familiarity is not None and not options.overwrite:
        raise OutputError(f"{loaded.folder} has familiarity statistics. Pass --overwrite to replace them.")
    target = choose_target(options.device, options.precision)
    scans = read_headers(list_slides(slides), options.slide_mpp, reporter)
    with Shelf() as shelf:
        found = familiarity_of(
            loaded, without_copies(survey(scans, loaded.card.mpp, reporter)), shelf, target, reporter
        )
    if found is None:
        raise SlideError(f"{TOO_LITTLE} Give more slides.")
    card = loaded.card.model_copy(update={"format_version": FORMAT_VERSION, "familiarity": found})
    if out is None:
        write_whole(loaded.folder / CARD_FILE, card_bytes(card))
    else:
        save_model(Path(out), card, (loaded.folder / WEIGHTS_FILE).read_bytes(), options.overwrite)
    return card


def calibrating(
    sections: Sequence[Section],
    shelf: Shelf,
    target: Target,
    reporter: Reporter,
    teacher: Model | None = None,
) -> Calibrate:
    """For a model that was just trained, and is saved either way."""

    def measure(model: Model) -> Familiarity | None:
        if (found := familiarity_of(model, sections, shelf, target, reporter, teacher)) is None:
            whose = " Only what the teacher finds familiar counts." * bool(
                teacher and teacher.card.familiarity
            )
            reporter.warn(
                f"{TOO_LITTLE}{whose} infer cannot point out unfamiliar tissue for {model.card.name}."
            )
        return found

    return measure


def familiarity_of(
    model: Model,
    sections: Sequence[Section],
    shelf: Shelf,
    target: Target,
    reporter: Reporter,
    teacher: Model | None = None,
) -> Familiarity | None:
    """From the tissue that is not held out. None if there is too little of it.

    A student is no better than its `teacher`, so tissue that the teacher finds unfamiliar is left out.
    """
    cloud = teacher.card.familiarity.cloud() if teacher and teacher.card.familiarity else None
    judge = ArrayStainer(teacher, target) if teacher and cloud else None
    stainer, fields = ArrayStainer(model, target), []
    for size in (2 * SQUARE, SQUARE):
        fields = [field for section in sections for field in grid_fields(section, ~section.held, size)]
        if len(fields) >= LEAST_SQUARES:
            break
    fields = spread(fields, (_CPU_PIXELS if target.device.type == "cpu" else _GPU_PIXELS) // size**2)

    def read(field: Place) -> np.ndarray | None:
        try:
            return shelf.read(field.section, field.box.grow(CONTEXT))
        except SlideError:
            reporter.warn(unreadable(field.section))
            return None

    features, folds = [], []
    with ahead(read, fields) as results:
        for number, (field, fold, pixels) in enumerate(zip(fields, _folds(fields), results, strict=True), 1):
            if pixels is not None:
                seen = pixels, CONTEXT, field.section.glass
                familiar = cloud.ratios(judge.features(*seen)) <= 1 if cloud and judge else slice(None)
                features.append(stainer.features(*seen)[familiar])
                folds += [fold] * len(features[-1])
            reporter.advance("Measuring the training tissue", number, len(fields))
    if len(folds) < LEAST_SQUARES or len(set(folds)) < 2:
        return None
    return Familiarity.of(fit_cloud(np.concatenate(features), np.array(folds)), len(folds))


def _folds(fields: Sequence[Place]) -> list[int]:
    """By patient or slide if there are enough of them, else by bands of each."""
    groups: dict[str, list[int]] = {}
    for number, field in enumerate(fields):
        groups.setdefault(field.section.scan.group, []).append(number)
    folds = [0] * len(fields)
    for order, members in enumerate(groups.values()):
        for rank, number in enumerate(members):
            folds[number] = order % FOLDS if len(groups) >= FOLDS else rank * FOLDS // len(members)
    return folds
