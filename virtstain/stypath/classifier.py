"""A trained classifier: storing it, predicting with uncertainty, and showing where it looked."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from virtstain.errors import ModelError, check_range
from virtstain.files import StrPath, write_whole
from virtstain.metrics.classification import Floats, uncertainty
from virtstain.nets import imagenet
from virtstain.nets.densenet import DenseNet
from virtstain.nets.devices import tuned_for
from virtstain.nets.kernels import Target
from virtstain.stypath.arrays import as_batch, to_unit
from virtstain.stypath.images import read_image
from virtstain.stypath.options import MOST_PASSES, PASSES
from virtstain.stypath.records import Stored, read_record, write_record
from virtstain.stypath.stylist import resized, style_target

CARD, WEIGHTS = "classifier.json", "weights.safetensors"
_PASSES_AT_ONCE = {"cpu": 10}

Image = StrPath | NDArray[Any] | Tensor


class ClassifierCard(Stored):
    family: Literal["densenet"] = "densenet"
    blocks: Annotated[tuple[Annotated[int, Field(ge=1, le=128)], ...], Field(min_length=1, max_length=4)]
    growth: Annotated[int, Field(ge=1, le=128)]
    dropout: Annotated[float, Field(ge=0, lt=1)]
    classes: Annotated[tuple[str, ...], Field(min_length=2)]
    size: Annotated[int, Field(ge=32, le=2048)]
    weights_sha256: str = ""

    def network(self) -> DenseNet:
        return DenseNet(len(self.classes), self.dropout, self.blocks, self.growth)


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]
    """The mean over the passes."""
    entropy: float
    mutual_information: float
    """The epistemic part of the entropy. Both run from 0 to 1."""

    def cells(self) -> tuple[object, ...]:
        return self.label, self.entropy, self.mutual_information, *self.probabilities.values()


def prediction_columns(classes: Iterable[str]) -> tuple[str, ...]:
    """The header over `Prediction.cells`."""
    return "predicted", "entropy", "mutual_information", *(f"p_{label}" for label in classes)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Dropout draws from torch's global generators. They are put back afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type != "cpu":
            torch.manual_seed(seed)
        yield


def mixed_precision(target: Target, cached: bool = True) -> torch.autocast:
    return torch.autocast(target.device.type, torch.bfloat16, target.dtype != torch.float32, cached)


class Classifier:
    def __init__(self, card: ClassifierCard, network: DenseNet, target: Target) -> None:
        self.card, self._target = card, target
        self.network = network.to(target.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def predict(self, images: Iterable[Image], passes: int = PASSES, seed: int = 0) -> Iterator[Prediction]:
        """One for each file, array or tensor. It does not depend on the other images."""
        check_range("--passes", passes, 2, MOST_PASSES)
        at_once = _PASSES_AT_ONCE.get(self._target.device.type, PASSES)
        for image in [images] if isinstance(images, str | Path) else images:
            copies = self._input(image).expand(passes, -1, -1, -1)
            with self._running(), seeded(seed, self._target.device):
                network = self.network.sample()
                logits = torch.cat([network(self._target.put(part)) for part in copies.split(at_once)])
            drawn = logits.cpu().double().softmax(1).numpy()
            probabilities = dict(zip(self.card.classes, drawn.mean(0).tolist(), strict=True))
            label = self.card.classes[drawn.mean(0).argmax()]
            yield Prediction(label, probabilities, *map(float, uncertainty(drawn)))

    def grad_cam(self, image: Image, label: str) -> Floats:
        """Where the evidence for `label` lies (Selvaraju et al. 2017): `size` square, from 0 to 1."""
        with self._running():
            maps = self.network.eval().features(self._target.put(self._input(image))).float()
        # The head is a mean and a linear layer, so the mean gradient of a map is its weight in that layer.
        weights = self.network.classifier.weight.detach()[self.card.classes.index(label)]
        heat = (maps * weights[:, None, None]).sum(1, keepdim=True).relu().cpu()
        heat = F.interpolate(heat, self.card.size, mode="bilinear")[0, 0]
        return (heat / heat.max().clamp_min(1e-12)).numpy().astype(np.float64)

    def save(self, folder: Path) -> None:
        state = {name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()}
        weights = safetensors.torch.save(state)
        write_whole(folder / WEIGHTS, weights)
        sha256 = hashlib.sha256(weights).hexdigest()
        write_record(folder / CARD, self.card.model_copy(update={"weights_sha256": sha256}))

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad(), tuned_for(self._target), mixed_precision(self._target):
            yield

    def _input(self, image: Image) -> Tensor:
        given = image if isinstance(image, np.ndarray | Tensor) else read_image(Path(image))
        (one,) = as_batch(given, "image")
        mean, std = imagenet.statistics(self._target.device)
        return (resized(to_unit(one), (self.card.size,) * 2).clamp(0, 1).to(mean.device)[None] - mean) / std


def load_classifier(folder: StrPath, device: str | None = None, precision: str | None = None) -> Classifier:
    """From a folder such as `fold-1/stypath-300` of `stypath-eval`. No code in it is run."""
    path, target = Path(folder), style_target(device, precision)
    if not (path / CARD).is_file():
        raise ModelError(f"{path} has no {CARD}. Give an arm's folder from stypath-eval, as in fold-1/none.")
    card = read_record(ClassifierCard, path / CARD, ModelError)
    with torch.device("meta"):
        network = card.network()
    try:
        weights = (path / WEIGHTS).read_bytes()
        if hashlib.sha256(weights).hexdigest() != card.weights_sha256:
            raise ValueError("its hash differs")
        network.load_state_dict(safetensors.torch.load(weights), assign=True)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path / WEIGHTS} is missing or does not match its card. Copy it again.") from error
    return Classifier(card, network, target)
