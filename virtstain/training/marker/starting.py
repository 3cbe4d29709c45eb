"""The network that a run starts from: ImageNet's encoder or a trained model, and a painter."""

from pathlib import Path

import torch

from virtstain.errors import ModelError
from virtstain.files import StrPath
from virtstain.modelstore.model import Model
from virtstain.nets import imagenet
from virtstain.nets.architecture import Architecture
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.nets.marker.pyramid import Encoder

HUB = "timm/resnet18.tv_in1k"
RESNET_18 = Architecture(family="marker", width=64, blocks=2, norm="fixed")


def starting_network(init: Model | None, painter: Model | None, encoder: StrPath | None) -> MarkerNetwork:
    """Without `init` the encoder is ImageNet's, from the file `encoder` or from the model hub."""
    network = MarkerNetwork(init.card.architecture if init else RESNET_18)
    if init is not None:
        network.marker.load_state_dict(init.generator.get_submodule("marker").state_dict())
    else:
        remedy = "Pass --encoder-weights FILE with ResNet-18's weights, or start from --init he-panck."
        _load_imagenet(network.marker.encoder, Path(encoder) if encoder else imagenet.download(HUB, remedy))
    if painter is not None:
        network.painter.load_state_dict(painter.generator.get_submodule("painter").state_dict())
    return network


@torch.no_grad()
def _load_imagenet(encoder: Encoder, path: Path) -> None:
    own = encoder.state_dict()
    weights = imagenet.read_weights(path, lambda name: name in own)
    needed = [name for name in own if not name.endswith(("input_peak", "input_mean", "num_batches_tracked"))]
    if any(name not in weights or weights[name].shape != own[name].shape for name in needed):
        raise ModelError(f"{path} is not the state dict of torchvision's or timm's ResNet-18.")
    encoder.load_state_dict(own | weights)
    # Our input spans [-1, 1]. Batch norm takes up the shift from ImageNet's mean.
    encoder.conv1.weight.mul_(0.5 / imagenet.statistics(torch.device("cpu"))[1])
