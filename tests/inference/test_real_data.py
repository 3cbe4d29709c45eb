"""Trained models on real slides, against other implementations' answers."""

import pytest
import torch

import virtstain
from tests.helpers import load, psnr, stain, worst
from virtstain import Box
from virtstain.errors import SlideError
from virtstain.nets.integers import cpu_has_int8

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
NODE = Box(1050, 200, 650, 550)
TARGETS = [
    ("cpu", "fp32"),
    ("cpu", "bf16"),
    ("cpu", "fp16"),
    *(pytest.param("cuda", precision, marks=cuda) for precision in ("fp32", "fp16", "bf16")),
]


def assert_close(output, golden, precision):
    if precision == "fp32":
        assert worst(output, golden) <= 1
    assert psnr(output, golden) >= 48


@pytest.mark.parametrize(("device", "precision"), TARGETS)
@pytest.mark.parametrize(
    "name",
    ["generator/fixed", "generator/instance", "import/cut9", "import/asp6", "import/cyclegan9-dropout"],
)
def test_goldens(shared, instance_model, tmp_path, name, device, precision):
    golden = shared / "golden" / f"{name}.png"
    model = {"fixed": "he-ck7", "instance": instance_model}.get(golden.stem, tmp_path / "model")
    if name.startswith("import"):
        virtstain.import_model(golden.with_suffix(".pth"), model, virtstain.ModelFacts(mpp=1.05))
    statistics, inner = ("model", slice(64, -64)) if model == "he-ck7" else ("tile", slice(None))
    options = {
        "slide_mpp": 1.05,
        "mask": False,
        "statistics": statistics,
        "device": device,
        "precision": precision,
    }
    output = stain(golden.with_name("input.png"), tmp_path / "a.png", model, **options)
    assert_close(output[inner, inner], load(golden)[inner, inner], precision)


@pytest.mark.skipif(not cpu_has_int8(), reason="needs a CPU with AVX-512 VNNI")
def test_golden_in_int8(shared, tmp_path):
    golden, inner = shared / "golden/generator/fixed.png", (slice(64, -64),) * 2
    options = {"slide_mpp": 1.05, "mask": False, "precision": "int8"}
    output = stain(golden.with_name("input.png"), tmp_path / "a.png", "he-ck7", **options)
    assert_close(output[inner], load(golden)[inner], "int8")


@pytest.mark.parametrize(("device", "precision"), [TARGETS[0], TARGETS[1], *TARGETS[3:]])
def test_local_statistics_hold_in_every_precision_and_cut(
    shared, instance_model, tmp_path, device, precision
):
    slide, options = shared / "golden/generator/input.png", {"slide_mpp": 1.05, "device": device}
    expected = stain(slide, tmp_path / "a.png", instance_model, **options)
    output = stain(slide, tmp_path / "b.png", instance_model, tile_size=400, precision=precision, **options)
    assert_close(output, expected, precision)


@pytest.mark.parametrize("instance", [False, True])
def test_a_negative_lymph_node_beside_fat_stays_negative(shared, instance_model, tmp_path, instance):
    options = virtstain.InferOptions(slide_mpp=1.0, region=Box(5120, 1280, 1792, 1024))
    model = instance_model if instance else "he-ck7"
    result = virtstain.infer(shared / "data/sections/node-he.jpg", tmp_path / "a.png", options, model=model)
    interior = load(result.output)[NODE.slices]
    assert (interior[..., 1] < 110).mean() < 0.05


@pytest.mark.parametrize(
    ("name", "size"), [("OS-1-detail.ome.tif", 275), ("OS-2-ndpi.ome.tif", 550), ("sm_image.dcm", 25)]
)
def test_real_formats_stain_end_to_end(shared, tmp_path, name, size):
    options = virtstain.InferOptions(mask=size > 25)
    result = virtstain.infer(shared / "data/slides" / name, tmp_path, options)
    assert result.output.name == f"{name.split('.')[0]}.ome.tiff"
    assert (result.status, load(result.output).shape) == ("done", (size, size, 3))


@pytest.mark.parametrize(
    ("name", "cause"), [("test3-TRITC.ndpi", "fluorescence"), ("tcga-cr-7395-01a-01-ts1.svs", "--slide-mpp")]
)
def test_real_slides_that_cannot_be_stained_say_why(shared, tmp_path, name, cause):
    with pytest.raises(SlideError, match=cause):
        virtstain.infer(shared / "data/slides" / name, tmp_path, virtstain.InferOptions(mask=False))
    assert not list(tmp_path.iterdir())


def test_vendor_metadata_and_file_names_reach_no_output(shared, tiny, tmp_path):
    virtstain.infer(
        shared / "data/slides/CMU-1-Small-Region.svs", tmp_path / "a.ome.tiff", model=tiny["fixed"]
    )
    for path in tmp_path.iterdir():
        assert not any(word in path.read_bytes() for word in (b"Aperio", b"CMU-1", b"ScanScope"))
