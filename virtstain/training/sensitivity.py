"""How much a model's embedding moves when colours change (Lahiani et al. 2019, section 3.5)."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from virtstain.errors import UsageError
from virtstain.files import Paths, StrPath, check_output, protect, write_whole, writing
from virtstain.modelstore.card import CARD_FILE
from virtstain.modelstore.model import Model, as_model
from virtstain.nets import colours
from virtstain.nets.devices import choose_target, running_on
from virtstain.nets.kernels import Target
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.nets.pixels import to_input
from virtstain.nets.trainable import trainable
from virtstain.pictures.curves import draw_curves
from virtstain.tables import numbered, write_table
from virtstain.threads import ahead
from virtstain.training.crops import Cutter, find_places
from virtstain.training.listing import list_slides
from virtstain.training.options import OnEvent, Reporter, SensitivityOptions
from virtstain.training.sections import read_headers, survey
from virtstain.training.shelf import Shelf

CHANGES = {
    "contrast": colours.change_contrast,
    "brightness": colours.change_brightness,
    "colour": colours.change_saturation,
}
PAPER_TILE = 512
_TABLE, _PLOTS = "sensitivity.csv", "sensitivity.png"


@dataclass(frozen=True)
class Response:
    """One model under one change, as means over the tiles."""

    model: str
    change: str
    factor: float
    mse: float
    """The paper's figure: between the embeddings of a tile and of its changed copy."""
    mse_sem: float
    relative_mse: float
    """Divided by the embedding's own variance over positions. Shrinking the embedding does not lower it."""


@dataclass(frozen=True)
class Sensitivity:
    responses: tuple[Response, ...]
    tiles: int
    tile_size: int
    warnings: tuple[str, ...]


def sensitivity(
    models: Model | StrPath | Sequence[Model | StrPath],
    slides: Paths,
    out: StrPath | None = None,
    options: SensitivityOptions | None = None,
    *,
    progress: OnEvent | None = None,
) -> Sensitivity:
    """Probe each model on random tiles of `slides`: the same ones, for models of one pixel size.

    The folder `out` gets the table and the plots. It runs in fp32: small errors drown in bf16's rounding.
    """
    options, reporter = options or SensitivityOptions(), Reporter(progress)
    given = [models] if isinstance(models, Model | str | PathLike) else models
    loaded, entries = list(map(as_model, given)), list_slides(slides)
    if not loaded or not entries:
        raise UsageError("Give at least one --model and one of --slides.")
    if out is not None:
        _check_folder(Path(out), options.overwrite, [e.folder or e.path for e in entries], loaded)
    target, scans = (
        choose_target(options.device, options.precision or "fp32"),
        read_headers(entries, options.slide_mpp, reporter),
    )
    sections = {mpp: survey(scans, mpp, reporter) for mpp in dict.fromkeys(m.card.mpp for m in loaded)}
    everyone = [section for group in sections.values() for section in group]
    if is_marked := any(section.held.any() for section in everyone):
        reporter.say("Only the tissue that is marked as held out is probed.")
        for section in everyone:
            section.held = ~section.held
    places = dict(
        zip(sections, find_places(list(sections.values()), options.tile_size, PAPER_TILE), strict=True)
    )
    responses: list[Response] = []
    with Shelf() as shelf:
        for name, model in zip(numbered(model.card.name for model in loaded), loaded, strict=True):
            if not is_marked and {scan.fingerprint for scan in scans} & set(model.card.training_data.slides):
                reporter.warn(f"{name} was trained on some of these slides. The paper uses test slides.")
            cutter = Cutter(places[model.card.mpp], shelf, reporter)
            responses += _probe(name, model, cutter, target, options)
    result = Sensitivity(tuple(responses), options.tiles, cutter.places.size, tuple(reporter.warnings))
    if out is not None:
        _save(Path(out), result.responses)
    return result


def embedding_errors(
    model: Model, target: Target, changes: Sequence[tuple[str, float]]
) -> Callable[[Tensor], Tensor]:
    """A function from a uint8 tile to the error under each change, and last the embedding's variance."""
    network = copy.deepcopy(model.generator).to(target.device)
    if not isinstance(network, MarkerNetwork):
        network = trainable(network, target.dtype)  # type: ignore[type-var]

    def probe(tile: Tensor) -> Tensor:
        x = to_input(tile.to(target.device)[None])
        images = torch.cat([x, *(CHANGES[change](x, factor) for change, factor in changes)])
        # A CPU is fastest on one image, which stays in its cache.
        parts = images.split(1 if target.device.type == "cpu" else 8)
        embeddings = (embedding.float() for part in parts for embedding in network.encode(part))
        original = next(embeddings)
        errors = torch.stack([(embedding - original).square().mean() for embedding in embeddings])
        return torch.cat((errors, original.var((1, 2), correction=0).mean()[None]))

    return probe


def _probe(
    name: str, model: Model, cutter: Cutter, target: Target, options: SensitivityOptions
) -> list[Response]:
    changes = [(change, factor) for change in CHANGES for factor in sorted(set(options.factors))]
    probe, rows = embedding_errors(model, target, changes), []

    def tile(number: int) -> Tensor:
        return torch.from_numpy(cutter.cut(np.random.default_rng((options.seed, number)), 0)[0])

    with running_on(target), ahead(tile, range(options.tiles)) as tiles:
        for pixels in tiles:
            rows.append(probe(pixels))
            cutter.reporter.advance(f"Probing {name}", len(rows), options.tiles)
        *errors, variance = torch.stack(rows).T.cpu().double().numpy()
    return [
        Response(
            name,
            *change,
            float(mse.mean()),
            float(mse.std() / max(len(mse) - 1, 1) ** 0.5),
            float(mse.mean() / max(variance.mean(), 1e-30)),
        )
        for change, mse in zip(changes, errors, strict=True)
    ]


def _check_folder(out: Path, overwrite: bool, slides: list[Path], models: Sequence[Model]) -> None:
    for name in (_TABLE, _PLOTS):
        protect(out / name, [*slides, *(model.folder / CARD_FILE for model in models)])
        check_output(out / name, overwrite)
    with writing(out, "Choose a folder that you can write to."):
        out.mkdir(parents=True, exist_ok=True)


def _save(out: Path, responses: Sequence[Response]) -> None:
    def line(model: str, change: str) -> tuple[list[float], list[float]]:
        points = {1.0: 0.0} | {r.factor: r.mse for r in responses if (r.model, r.change) == (model, change)}
        return sorted(points), [points[factor] for factor in sorted(points)]

    panels = {change.capitalize(): {r.model: line(r.model, change) for r in responses} for change in CHANGES}
    write_whole(out / _PLOTS, draw_curves(panels, "Factor", "Embedding MSE"))
    write_table(out / _TABLE, [field.name for field in fields(Response)], map(astuple, responses))
