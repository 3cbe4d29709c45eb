import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import virtstain
from benchmarks.stypath_reference import write_random_vgg
from tests.browser import chromium, tab  # noqa: F401
from tests.helpers import random_generator, random_marker_network, save_generator, tissue, write_tiff
from tests.stypath.tiles import write_densenet
from virtstain.stypath import backbone, pretrained

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_default_model(monkeypatch):
    monkeypatch.delenv("VIRTSTAIN_MODEL", raising=False)


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("VIRTSTAIN_TEST_DATA")
    if not folder:
        pytest.skip("VIRTSTAIN_TEST_DATA is not set, so there are no real slides or reference outputs")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders of small random models, by their norm."""
    root = tmp_path_factory.mktemp("models")
    return {norm: save_generator(root / norm, random_generator(norm=norm)) for norm in ("fixed", "instance")}


@pytest.fixture(scope="session")
def tiny_marker(tmp_path_factory):
    """The folder of a small random model of the marker family."""
    return save_generator(
        tmp_path_factory.mktemp("models") / "marker", random_marker_network(), glass_rgb=(243,) * 3
    )


@pytest.fixture(scope="session")
def offline_hub(tmp_path_factory):
    """The environment of a process that finds small random networks in the model hub's cache."""
    cache, commit = tmp_path_factory.mktemp("hub"), "0" * 40
    for repository, write in ((backbone.HUB["vgg19"], write_random_vgg), (pretrained.HUB, write_densenet)):
        folder = cache / f"models--{repository.replace('/', '--')}"
        (folder / "snapshots" / commit).mkdir(parents=True)
        write(folder / "snapshots" / commit / "model.safetensors")
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text(commit)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="session")
def instance_model(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "instance"
    virtstain.import_model(shared / "models/instance_net_G_A.pth", folder, virtstain.ModelFacts(mpp=1.05))
    return folder


@pytest.fixture(scope="session")
def small_slide(tmp_path_factory):
    """Tissue and glass at 1 µm/px, in one block."""
    pixels = virtstain.Specimen(901, 743).render(virtstain.Box(0, 0, 901, 743))
    return write_tiff(tmp_path_factory.mktemp("slides") / "small.tiff", pixels)


@pytest.fixture(scope="session")
def long_slide(tmp_path_factory):
    """Dense tissue at 1 µm/px, in five blocks."""
    return write_tiff(tmp_path_factory.mktemp("slides") / "long.tiff", tissue(8301, 203))


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Two generated sections at 2 µm/px, as other programs would save them, and their transform."""
    folder = tmp_path_factory.mktemp("pair")
    specimen = virtstain.Specimen(1400, 1100, mpp=2, rotation=25, bend=0.015)
    he, ihc = (
        write_tiff(folder / f"{s}.tif", specimen.render(specimen.bounds, s), mpp=2) for s in ("he", "ihc")
    )
    transform = virtstain.register(ihc, he, folder / "transform.json").transform
    return SimpleNamespace(
        specimen=specimen, he=he, ihc=ihc, transform=transform, file=folder / "transform.json"
    )
