import pytest

import virtstain
from benchmarks.stypath_reference import write_random_vgg
from tests.stypath.tiles import write_densenet


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    return write_random_vgg(tmp_path_factory.mktemp("weights") / "vgg.safetensors")


@pytest.fixture(scope="session")
def backbone(vgg_file):
    return virtstain.load_backbone(vgg_file)


@pytest.fixture(scope="session")
def densenet_file(tmp_path_factory):
    return write_densenet(tmp_path_factory.mktemp("weights") / "densenet.safetensors")
