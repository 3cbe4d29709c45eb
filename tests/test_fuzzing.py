"""Damaged files give the right result or a clear error, in little memory."""

import base64
import json
import sys
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch

import virtstain
from tests import fuzzing
from tests.helpers import random_generator, read_all, save_generator
from virtstain.errors import ModelError, RegistrationError
from virtstain.slides.provenance import Provenance
from virtstain.slides.writers.container import Canvas
from virtstain.slides.writers.output import Output
from virtstain.training.checkpoints import load_checkpoint, stored_recipe
from virtstain.training.recipes import Recipe

SEEDS = range(60)
NAMES = (  # noqa: SIM905
    "tiled.tif strips.tif raw.tif jpeg2000.tif a.svs planes.ome.tif virtual.ome.tiff a.jpg a.jp2 a.webp "
    "a.bmp virtual.png ours.zarr sharded.zarr series.zarr a.scn dicom mirax mask.png mask.tif mask.geojson "
    "shapes.geojson points.csv transform.json student G.pth checkpoint.safetensors cohort"
).split()


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return fuzzing.targets(tmp_path_factory.mktemp("valid"))


@pytest.fixture(autouse=True)
def _little_memory():
    if sys.platform != "linux":
        yield
        return
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if limits[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 30), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_damage_gives_a_result_or_a_clear_error(targets, name):
    assert targets.keys() == set(NAMES)
    target = targets[name]
    target.use(target.path)
    for seed in SEEDS:
        target.attempt(seed)


@pytest.mark.parametrize(
    "change", [(b'"x":2048', b'"x":0000'), (b"[[0,1,0]", b"[[0,2,0]"), (b"[[0,", b"[[9,")]
)
def test_a_damaged_journal_costs_only_its_blocks(tmp_path, change):
    pixels = torch.randint(255, (20, 4100, 3), generator=torch.Generator().manual_seed(0)).byte().numpy()
    canvas = Canvas(4100, 20, (255, 255, 255), Provenance(kind="sample", name="a", mpp=1, job="j"))
    output = Output(tmp_path / "a.tiff", "deflate")

    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        output.write(canvas, lambda box: pixels[box.slices], stop)
    journal = next(tmp_path.rglob("journal"))
    assert change[0] in journal.read_bytes()
    journal.write_bytes(journal.read_bytes().replace(*change, 1))
    again = []
    output.write(canvas, lambda box: again.append(box) or pixels[box.slices])
    assert len(again) == 1
    assert (read_all(output.path) == pixels).all()


def test_a_small_transform_cannot_claim_gigabytes(tmp_path):
    fields = json.loads((fuzzing.STORED / "v1/transform.json").read_text())
    zeros = base64.b64encode(zlib.compress(bytes(8 << 20))).decode()
    fields["pieces"][0]["offsets"] |= {"rows": 1024, "columns": 1024, "data": zeros}
    (tmp_path / "a.json").write_text(json.dumps(fields | {"pieces": fields["pieces"][:1] * 254}))
    with pytest.raises(RegistrationError, match="too large"):
        virtstain.load_transform(tmp_path / "a.json")


def test_weights_that_are_not_finite_are_refused(tmp_path):
    generator = random_generator()
    generator.head.bias[0] = torch.nan
    with pytest.raises(ModelError, match="not finite"):
        virtstain.load_model(save_generator(tmp_path / "model", generator))


@pytest.mark.parametrize("change", [(r"\"steps\":", r"\"stepz\":"), (r"\"jitter\":", r"\"jutter\":")])
def test_a_damaged_recipe_is_a_damaged_checkpoint(tmp_path, change):
    whole, path = fuzzing.STORED / "v2/train-run/training/checkpoint.safetensors", tmp_path / "checkpoint"
    path.write_bytes(whole.read_bytes().replace(*map(str.encode, change)))
    assert safetensors.torch.load_file(path)
    with pytest.raises(ModelError, match="is damaged"):
        stored_recipe(Recipe, load_checkpoint(path), path)
