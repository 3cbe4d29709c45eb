"""The families of network that a model can be."""

from virtstain.nets.architecture import Architecture
from virtstain.nets.generator import Generator
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.nets.student import Student

Network = Generator | Student | MarkerNetwork

_FAMILIES: dict[str, type[Network]] = {"resnet": Generator, "student": Student, "marker": MarkerNetwork}


def build_network(architecture: Architecture) -> Network:
    return _FAMILIES[architecture.family](architecture)
