"""A run's checkpoint: one safetensors file, which holds no code."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from virtstain.errors import ModelError
from virtstain.files import write_whole
from virtstain.slides.provenance import Record
from virtstain.training.options import Scores
from virtstain.training.state import State

R = TypeVar("R", bound=Record)

FORMAT_VERSION = 1
_REMEDY = "Restore it, or pass --overwrite to start again."


class Check(Record):
    """The held-out scores after `step` steps."""

    step: int
    scores: Scores
    faults: tuple[str, ...] = ()


class Run(Record):
    format_version: Literal[1] = 1
    command: Literal["train", "distill"]
    asked: dict[str, Any]
    """The options and data that decide the result. Only the same ones resume it."""
    recipe: dict[str, Any]
    checks: tuple[Check, ...] = ()


@dataclass
class Checkpoint:
    run: Run
    state: State = field(default_factory=dict)
    losses: Tensor = field(default_factory=lambda: torch.zeros(0))
    """A row for each step so far."""

    @property
    def step(self) -> int:
        return len(self.losses)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = checkpoint.state | {"losses": checkpoint.losses}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_whole(path, safetensors.torch.save(tensors, {"virtstain": checkpoint.run.model_dump_json()}))


def load_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            record = json.loads(file.metadata()["virtstain"])
            if record["format_version"] > FORMAT_VERSION:
                raise ModelError(f"{path} comes from a newer virtstain. Upgrade virtstain.")
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        checkpoint = Checkpoint(Run.model_validate(record), state, state.pop("losses"))
        steps = checkpoint.run.recipe["steps"]
        if not (isinstance(steps, int) and checkpoint.step <= steps):
            raise ValueError("it has more steps than its recipe")
        return checkpoint
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path) from error


def stored_recipe(kind: type[R], checkpoint: Checkpoint, path: Path) -> R:
    try:
        return kind.model_validate(checkpoint.run.recipe)
    except ValueError as error:
        raise damaged(path) from error


def damaged(path: Path) -> ModelError:
    return ModelError(f"{path} is damaged, or is no virtstain checkpoint. {_REMEDY}")
