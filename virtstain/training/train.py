"""From slides to a model: choosing the family, and running its job."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from virtstain.errors import ModelError, UsageError
from virtstain.files import Paths, StrPath
from virtstain.modelstore.card import CARD_FILE, DEFAULT_MODEL, REVERSE_FOLDER, builtin_models
from virtstain.modelstore.model import Model, load_model
from virtstain.training.cyclegan_job import CycleGanJob
from virtstain.training.folder import RunFolder
from virtstain.training.listing import Listing, list_both, with_holdout
from virtstain.training.marker.marker_job import MarkerJob
from virtstain.training.options import NEW_PAINTER, OnEvent, Preset, Reporter, TrainOptions, TrainResult, flag
from virtstain.training.ranks import joined
from virtstain.training.shelf import Shelf

_ONLY_FOR_MARKER = ("positive", "nuclear", "painter", "painter_steps", "encoder_weights")
_NOT_FOR_MARKER = ("width", "blocks", "guide_weight", "compile")


def train(
    source: Paths | None = None,
    target: Paths | None = None,
    *,
    out: StrPath,
    pairs: StrPath | None = None,
    options: TrainOptions | None = None,
    progress: OnEvent | None = None,
) -> TrainResult:
    """Train a model from `source` to `target` slides or tiles, from a table, or from both.

    The table `pairs` lists serial sections, or slides with labels.

    The same call goes on where an interrupted one stopped. Under `torchrun`, every process makes it.
    """
    started, options = time.perf_counter(), options or TrainOptions()
    listing = list_both(source, target, Path(pairs) if pairs else None, options.aligned)
    listing.sources = with_holdout(listing.sources, options.holdout)
    init = None if options.init is None else load_model(options.init)
    options = replace(options, preset=options.preset or _natural_preset(listing, init))
    is_marker, folder = options.preset == Preset.MARKER, RunFolder(Path(out), options)
    painter = _painter_to_start_from(listing, options, init) if is_marker else None
    given = [] if is_marker else _generators_to_start_from(listing, options, init)
    inputs = [*listing.inputs, *(model.folder / CARD_FILE for model in (init, painter, *given) if model)]
    with joined(options.device, options.precision) as ranks, ExitStack() as held, Shelf() as shelf:
        if is_marker and ranks.count > 1:
            raise UsageError("The marker preset runs in one process. Start it without torchrun.")
        ranks.from_leader(lambda: held.enter_context(folder.locked(inputs)))
        reporter = Reporter(progress if ranks.is_leader else None)
        common = folder, ranks, shelf, reporter, started, options
        job = MarkerJob(*common, init, painter) if is_marker else CycleGanJob(*common, given)
        result = job.run(*ranks.from_leader(partial(job.prepare, listing)))
        del job
    return result


def _natural_preset(listing: Listing, init: Model | None) -> Preset:
    is_marker = listing.labels or (init is not None and init.card.architecture.family == "marker")
    return Preset.MARKER if is_marker else Preset.DEFAULT


def _refuse_options(options: TrainOptions, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(options, name) != getattr(TrainOptions(), name):
            raise UsageError(f"{flag(name)} does not apply to --preset {options.preset}. Leave it out.")


def _painter_to_start_from(listing: Listing, options: TrainOptions, init: Model | None) -> Model | None:
    """For the marker preset, after checking that the options fit it. None is a new painter."""
    _refuse_options(options, _NOT_FOR_MARKER)
    if not (listing.labels or listing.pairs):
        raise UsageError(
            "The marker preset must be told where the marker is. Give --pairs a table with a labels "
            "column, or with serial sections under source and target."
        )
    if (options.source_stain or "H&E").upper() not in ("H&E", "HE"):
        raise UsageError("The marker preset starts from H&E. For another stain, use --preset default.")
    if init is not None and options.encoder_weights is not None:
        raise UsageError("--init sets the encoder. Leave --encoder-weights out.")
    painter = None
    if options.painter is None:
        painter = init or load_model(builtin_models()[DEFAULT_MODEL])
    elif options.painter != NEW_PAINTER:
        painter = load_model(options.painter)
    for model in (init, painter):
        if model is not None and model.card.architecture.family != "marker":
            raise ModelError(
                f"{model.card.name} is not of the marker family, so the marker preset cannot start from it. "
                f"Use {DEFAULT_MODEL}, or a model that was trained with labels."
            )
    return painter


def _generators_to_start_from(listing: Listing, options: TrainOptions, init: Model | None) -> list[Model]:
    """For the other presets, after checking that the options fit them."""
    _refuse_options(options, _ONLY_FOR_MARKER)
    if not listing.targets:
        raise UsageError(
            f"--preset {options.preset} needs IHC sections, and uses no labels. Use --preset marker."
        )
    if init is None:
        return []
    if init.card.architecture.family == "student":
        raise ModelError(f"{init.card.name} is a student, and cannot be trained on. Start from its teacher.")
    if init.card.architecture.family == "marker":
        raise ModelError(f"{init.card.name} is of the marker family. Train on it with --preset marker.")
    if options.width is not None or options.blocks is not None:
        raise UsageError("--init sets the network. Leave --width and --blocks out.")
    reverse = init.folder / REVERSE_FOLDER
    return [init, load_model(reverse)] if (reverse / CARD_FILE).exists() else [init]
