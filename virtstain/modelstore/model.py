"""Loading and saving models. A model is data only: loading one runs no code from it."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from virtstain.errors import ModelError, OutputError
from virtstain.files import StrPath, Workspace, refuse_existing, write_whole, writing
from virtstain.modelstore.card import CARD_FILE, WEIGHTS_FILE, Card, card_bytes, find_model, read_card
from virtstain.nets.families import Network, build_network

_README = "README.md"
MODEL_FILES = frozenset((CARD_FILE, WEIGHTS_FILE, _README))


@dataclass(frozen=True)
class Model:
    card: Card
    generator: Network
    """In fp32, on the CPU."""
    folder: Path


def load_model(model: StrPath | None = None) -> Model:
    """Load a built-in model by name, or a model's folder; by default, the default model."""
    folder = find_model(model)
    card, path = read_card(folder), folder / WEIGHTS_FILE
    try:
        weights = path.read_bytes()
    except OSError as error:
        raise ModelError(
            f"{path} cannot be read: {error.strerror}. Copy the model's whole folder."
        ) from error
    if hashlib.sha256(weights).hexdigest() != card.weights_sha256:
        raise ModelError(f"{path} is damaged: it does not match the hash in its card. Copy the model again.")
    with torch.device("meta"):
        generator = build_network(card.architecture)
    try:
        state = {name: tensor.float() for name, tensor in safetensors.torch.load(weights).items()}
        generator.load_state_dict(state, assign=True)
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path} does not hold the {card.architecture} that its card names.") from error
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise ModelError(f"{path} holds weights that are not finite. Train or import the model again.")
    return Model(card, generator.eval().requires_grad_(False), folder)


def as_model(model: Model | StrPath | None) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def serialise(generator: Network) -> tuple[bytes, str]:
    """The weights file and its hash. A tensor is stored in fp16 where that loses nothing."""
    state = {name: tensor.cpu().contiguous() for name, tensor in generator.state_dict().items()}
    small = {name: t.half() if torch.equal(t.half().float(), t) else t for name, t in state.items()}
    weights = safetensors.torch.save(small)
    return weights, hashlib.sha256(weights).hexdigest()


def check_destination(folder: Path, overwrite: bool) -> None:
    """An empty folder is free. A model is replaced only on request, and anything else never."""
    with writing(folder, "Choose another folder."):
        names = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if names and not (CARD_FILE in names and names <= MODEL_FILES):
        raise OutputError(
            f"{folder} holds other files than a model's, and is never replaced. Choose a new folder."
        )
    if names:
        refuse_existing(folder, overwrite)


def save_model(folder: Path, card: Card, weights: bytes, overwrite: bool = False) -> None:
    folder = folder.resolve()
    with Workspace(folder) as workspace, writing(folder):
        check_destination(folder, overwrite)
        staged = workspace.folder / "model"
        shutil.rmtree(staged, ignore_errors=True)
        write_model(staged, card, weights)
        workspace.publish(staged)


def write_model(folder: Path, card: Card, weights: bytes) -> None:
    """The card comes last, and holds the weights' hash: an unfinished model does not load."""
    write_whole(folder / WEIGHTS_FILE, weights)
    write_whole(folder / _README, _readme(card).encode())
    write_whole(folder / CARD_FILE, card_bytes(card))


def _readme(card: Card) -> str:
    limits = "".join(f"- {limit}\n" for limit in card.limits)
    return (
        f"# {card.name}\n\n{card.source_stain} to virtual {card.target_stain} at {card.mpp:g} µm/px. "
        f"**{card.caveat}.**\n\n- Network: {card.architecture}\n- Licence: {card.licence}\n\n"
        f"## Training data\n\n{card.training_data.description}\n\n## Limits\n\n{limits}"
    )
