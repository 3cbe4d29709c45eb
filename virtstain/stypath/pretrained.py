"""The ImageNet DenseNet that every classifier starts from."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from virtstain.errors import ModelError
from virtstain.nets import imagenet
from virtstain.nets.densenet import DenseNet
from virtstain.stypath.classifier import ClassifierCard
from virtstain.stypath.options import ExperimentOptions
from virtstain.stypath.records import Weights

HUB = "timm/densenet121.tv_in1k"


@dataclass(frozen=True)
class Pretrained:
    weights: Weights
    card: ClassifierCard
    features: dict[str, Tensor]

    def network(self) -> DenseNet:
        """With a new last layer."""
        network = self.card.network()
        network.features.load_state_dict(self.features)
        return network


def load_pretrained(options: ExperimentOptions, classes: tuple[str, ...]) -> Pretrained:
    """DenseNet-121 from the hub, or a DenseNet of any depth from `classifier_weights`."""
    if options.classifier_weights is None:
        name, path = "densenet121", imagenet.download(HUB, "Pass --classifier-weights FILE with its weights.")
    else:
        path = Path(options.classifier_weights).expanduser()
        name = path.name
    state = imagenet.read_weights(path, lambda key: key.startswith("features."))
    # torchvision's own files spell norm1 as norm.1.
    state = {re.sub(r"\.([12])\.", r"\1.", key.removeprefix("features.")): t for key, t in state.items()}
    depths = Counter(key.split(".")[0] for key in sorted(state) if key.endswith(".conv2.weight"))
    try:
        card = ClassifierCard(
            blocks=tuple(depths.values()),
            growth=len(state["conv0.weight"]) // 2,
            dropout=options.dropout,
            classes=classes,
            size=options.size,
        )
        pretrained = Pretrained(Weights(name=name, sha256=imagenet.weights_hash(state)), card, state)
        with torch.random.fork_rng([]):
            pretrained.network()
    except (KeyError, ValueError, RuntimeError) as error:
        raise ModelError(f"{path} is not the state dict of torchvision's or timm's DenseNet.") from error
    return pretrained
