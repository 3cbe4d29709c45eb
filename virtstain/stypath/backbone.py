"""The five VGG convolutions that StyPath reads, from the model hub or a file."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from virtstain.errors import ModelError
from virtstain.files import StrPath
from virtstain.nets import imagenet

HUB = {"vgg19": "timm/vgg19.tv_in1k", "vgg16": "timm/vgg16.tv_in1k"}
LAYERS = {0: (64, 3), 2: (64, 64), 5: (128, 64), 7: (128, 128), 10: (256, 128)}
"""Output and input channels of conv1_1 to conv3_1, by their place in `features`."""

Notify = Callable[[str], None]


@dataclass(frozen=True)
class Backbone:
    name: str
    """`vgg19`, `vgg16`, or the name of a file."""
    sha256: str
    convolutions: list[tuple[Tensor, Tensor]]


def load_backbone(backbone: StrPath | None = None, notify: Notify = warnings.warn) -> Backbone:
    """Only the default is ever swapped for another, and `notify` is told."""
    if backbone is None:
        try:
            return load_backbone("vgg19")
        except imagenet.NotServed as refusal:
            second = load_backbone("vgg16")
            notify(f"The model hub did not give VGG19 ({refusal.reason}), so the backbone is VGG16.")
            return second
    for name, repository in HUB.items():
        if str(backbone).lower() in (name, repository):
            return _read(name, imagenet.download(repository, "Pass --backbone FILE with its weights."))
    path = Path(backbone).expanduser()
    if not path.is_file():
        raise ModelError(f"There is no backbone {str(path)!r}. Give {', '.join(HUB)} or a weights file.")
    return _read(path.name, path)


def _read(name: str, path: Path) -> Backbone:
    shapes: dict[str, tuple[int, ...]] = {}
    for index, channels in LAYERS.items():
        shapes |= {f"features.{index}.weight": (*channels, 3, 3), f"features.{index}.bias": channels[:1]}
    state = imagenet.read_weights(path, lambda key: key in shapes)
    for key, shape in shapes.items():
        if key not in state or state[key].shape != shape:
            raise ModelError(
                f"{path} has no {key} of shape {shape}. "
                "Give the state dict of torchvision's or timm's VGG19 or VGG16, without batch norm."
            )
    convolutions = [(state[f"features.{i}.weight"], state[f"features.{i}.bias"]) for i in LAYERS]
    return Backbone(name, imagenet.weights_hash(state), convolutions)
