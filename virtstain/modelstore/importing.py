"""Turning a research checkpoint into a model."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from virtstain.errors import UsageError
from virtstain.files import StrPath
from virtstain.geometry import Box
from virtstain.modelstore.card import Card, TrainingData, problems
from virtstain.modelstore.checkpoints import find_checkpoint, read_checkpoint
from virtstain.modelstore.glass import glass_response
from virtstain.modelstore.model import check_destination, save_model, serialise
from virtstain.slides.provenance import CHROMOGENS
from virtstain.slides.readers.base import Pixels
from virtstain.slides.samples.specimen import GLASS, Specimen


@dataclass(frozen=True)
class ModelFacts:
    """What a checkpoint does not record."""

    mpp: float
    """Microns per pixel of the tiles that it was trained on."""
    name: str | None = None
    source_stain: str = "H&E"
    target_stain: str = "IHC"
    chromogens: tuple[str, ...] = ("dab",)
    cell_px: int = 256
    licence: str = "not stated"


def import_model(checkpoint: StrPath, out: StrPath, facts: ModelFacts, overwrite: bool = False) -> Card:
    """Import a CycleGAN, CUT or ASP generator, from its file or its run's folder, into the folder `out`."""
    folder = Path(out)
    if unknown := set(facts.chromogens) - set(CHROMOGENS):
        raise UsageError(f"The chromogen {unknown.pop()!r} is not one of {', '.join(CHROMOGENS)}.")
    check_destination(folder, overwrite)
    generator = read_checkpoint(find_checkpoint(Path(checkpoint)))
    weights, sha256 = serialise(generator)
    try:
        card = Card(
            name=facts.name or folder.resolve().name,
            architecture=generator.architecture,
            source_stain=facts.source_stain,
            target_stain=facts.target_stain,
            chromogens=tuple(CHROMOGENS[name] for name in facts.chromogens),
            mpp=facts.mpp,
            glass_rgb=glass_response(generator, _generated_tissue(), GLASS["he"]),
            statistics="local" if generator.architecture.norm == "instance" else "model",
            cell_px=facts.cell_px,
            training_data=TrainingData(description="Unknown: imported from a checkpoint."),
            licence=facts.licence,
            caveat="Imported model, not validated",
            limits=("Nothing is known of where its marker is right. Compare it with real sections first.",),
            weights_sha256=sha256,
        )
    except ValidationError as error:
        raise UsageError(f"The model's card would not be valid: {problems(error)}.") from error
    save_model(folder, card, weights, overwrite)
    return card


def _generated_tissue() -> list[Pixels]:
    specimen = Specimen(dense=True)
    return [specimen.render(box) for box in Box(0, 0, 1024, 256).split(256)]
