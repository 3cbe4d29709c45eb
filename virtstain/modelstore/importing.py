"""Turning a research checkpoint into a model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError

from virtstain.errors import UsageError
from virtstain.files import StrPath
from virtstain.geometry import Box
from virtstain.modelstore.card import Card, TrainingData, problems
from virtstain.modelstore.checkpoints import find_checkpoint, read_checkpoint
from virtstain.modelstore.model import check_destination, save_model, serialise
from virtstain.nets.generator import Generator
from virtstain.nets.pixels import to_input, to_pixels
from virtstain.slides.provenance import CHROMOGENS, Colour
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
            glass_rgb=glass_colour(generator),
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


@torch.inference_mode()
def glass_colour(generator: Generator) -> Colour:
    """What the generator makes of glass that lies beside tissue."""
    specimen, glass = Specimen(dense=True), np.s_[:, 152:200]
    samples = []
    for box in Box(0, 0, 1024, 256).split(256):
        tile = specimen.render(box)
        tile[:, 128:] = GLASS["he"]
        samples.append(to_pixels(generator(to_input(torch.from_numpy(tile)[None])))[0].numpy()[glass])
    # With instance norm the colour depends on the tissue, which can only tint it.
    red, green, blue = max(np.median(samples, axis=(1, 2)).astype(int).tolist(), key=sum)
    return red, green, blue
