"""Networks in training, as model folders with their cards filled in."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from virtstain.errors import UsageError
from virtstain.modelstore.card import FORMAT_VERSION, Card, problems
from virtstain.modelstore.familiarity import Familiarity
from virtstain.modelstore.glass import glass_response
from virtstain.modelstore.model import Model, serialise, write_model
from virtstain.nets.architecture import Architecture
from virtstain.nets.families import Network
from virtstain.slides.provenance import Colour
from virtstain.slides.readers.base import Pixels

Calibrate = Callable[[Model], Familiarity | None]


@dataclass(frozen=True)
class Exporter:
    """`facts` are the card's fields that do not depend on the weights."""

    facts: dict[str, Any]
    tissue: Sequence[Pixels]
    glass: Colour
    """Of the stain that the model takes."""

    def __post_init__(self) -> None:
        try:
            self._card(Architecture(), self.glass, "0" * 64, ())
        except ValidationError as error:
            raise UsageError(f"The model's card would not be valid: {problems(error)}.") from error

    def write(
        self, folder: Path, network: Network, limits: Sequence[str], calibrate: Calibrate | None = None
    ) -> Model:
        network = copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        network = network.eval().requires_grad_(False)
        weights, sha256 = serialise(network)
        card = self._card(
            network.architecture, glass_response(network, self.tissue, self.glass), sha256, limits
        )
        if calibrate is not None:
            card = card.model_copy(update={"familiarity": calibrate(Model(card, network, folder))})
        write_model(folder, card, weights)
        return Model(card, network, folder)

    def _card(self, architecture: Architecture, glass: Colour, sha256: str, limits: Sequence[str]) -> Card:
        own = {
            "format_version": FORMAT_VERSION,
            "architecture": architecture,
            "statistics": "local" if architecture.norm == "instance" else "model",
            "glass_rgb": glass,
            "weights_sha256": sha256,
            "limits": limits,
            "familiarity": None,
        }
        return Card.model_validate(self.facts | own)


def name_for(out: Path, given: str | None) -> str:
    return given or re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", "?", out.resolve().name)
