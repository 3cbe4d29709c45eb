"""The hub is replaced by a function that refuses as its client does."""

import pickle
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file

import virtstain
from benchmarks.stypath_reference import write_random_vgg
from tests.helpers import run
from tests.stypath.tiles import rows_of, stop_at, write_images
from virtstain.errors import ModelError, OutputError
from virtstain.stypath.backbone import HUB
from virtstain.stypath.pretrained import load_pretrained

QUICK = virtstain.AugmentOptions(iterations=2, device="cpu")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The set of backbones that it serves."""
    served = set(HUB)
    files = {
        repo: (n, write_random_vgg(tmp_path / f"{n}.safetensors", int(n[3:]))) for n, repo in HUB.items()
    }

    def download(repository, _):
        name, path = files[repository]
        if name not in served:
            cause = OSError()
            cause.response = SimpleNamespace(status_code=403)
            raise LocalEntryNotFoundError("not in the cache") from cause
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return served


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data", ["a.png", "b.png", "c.png"])


@pytest.mark.parametrize("expected", ["vgg19", "vgg16"])
def test_the_default_is_vgg19_or_else_vgg16_said_in_one_line(hub, data, expected):
    hub &= {expected, "vgg16"}
    result = run("stypath-augment", data, "--iterations", 2)
    lines = [line for line in result.stderr.splitlines() if "VGG" in line]
    assert len(lines) == (expected == "vgg16")
    assert all("HTTP 403" in line and "VGG16" in line for line in lines)
    assert {row["backbone"] for row in rows_of(data.with_name("data-stypath") / "manifest.csv")} == {expected}


def test_a_named_backbone_is_never_swapped(hub, data):
    hub.remove("vgg19")
    for name, words in ("VGG19", "HTTP 403"), ("missing.pth", "no backbone"):
        result = run("stypath-augment", data, "--backbone", name)
        assert (result.exit_code, words in result.stderr) == (1, True)
    assert not list(data.parent.glob("data-*"))


@pytest.mark.parametrize("first", ["vgg19", "vgg16"])
def test_a_resumed_run_keeps_its_backbone(hub, data, first):
    hub &= {first}
    with pytest.raises(KeyboardInterrupt):
        virtstain.stypath_augment(data, options=QUICK, progress=stop_at("Styling", 0.3), notify=print)
    hub ^= set(HUB)
    with pytest.raises(ModelError, match=first):
        virtstain.stypath_augment(data, options=QUICK)
    hub |= set(HUB)
    assert virtstain.stypath_augment(data, options=QUICK).backbone == first


@pytest.mark.usefixtures("hub")
def test_a_run_from_a_file_is_not_resumed_from_the_hub(data, vgg_file):
    options = virtstain.AugmentOptions(iterations=2, backbone=vgg_file)
    with pytest.raises(KeyboardInterrupt):
        virtstain.stypath_augment(data, options=options, progress=stop_at("Styling", 0.3))
    with pytest.raises(OutputError, match=r"begun with the backbone vgg\.safetensors"):
        virtstain.stypath_augment(data, options=QUICK)


def test_torchvisions_files_are_read(tmp_path, vgg_file, backbone, densenet_file):
    torch.save(load_file(vgg_file), tmp_path / "vgg.pth")
    assert virtstain.load_backbone(tmp_path / "vgg.pth").sha256 == backbone.sha256
    state = load_file(densenet_file)
    old = {k.replace("1.norm1", "1.norm.1").replace("1.conv2", "1.conv.2"): v for k, v in state.items()}
    torch.save({key: value for key, value in old.items() if "num_batches" not in key}, tmp_path / "dense.pth")
    start = load_pretrained(
        virtstain.ExperimentOptions(classifier_weights=tmp_path / "dense.pth"), ("a", "b")
    )
    loaded, key = start.network().state_dict(), "features.denseblock2.denselayer1.conv2.weight"
    assert torch.equal(loaded[key], state[key])


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_files_are_refused_and_run_no_code(tmp_path, vgg_file, densenet_file):
    (tmp_path / "code.pth").write_bytes(pickle.dumps(Touches(tmp_path / "ran"), 2))
    (tmp_path / "cut.safetensors").write_bytes(vgg_file.read_bytes()[:5000])
    for name in "code.pth", "cut.safetensors":
        with pytest.raises(ModelError, match="plain weights"):
            virtstain.load_backbone(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    torch.save(load_file(vgg_file), flipped := tmp_path / "flipped.pth")
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    with pytest.raises(ModelError, match="checksum"):
        virtstain.load_backbone(flipped)
    with pytest.raises(ModelError, match=r"no features\.0\.weight"):
        virtstain.load_backbone(densenet_file)
    with pytest.raises(ModelError, match="DenseNet"):
        load_pretrained(virtstain.ExperimentOptions(classifier_weights=vgg_file), ("a", "b"))
