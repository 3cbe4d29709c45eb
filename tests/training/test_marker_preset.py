import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import virtstain
from tests.helpers import load, run, run_infer, tissue, write_outlines, write_png, write_tiff
from tests.training.runs import assert_identical, interrupt_after
from virtstain import Box
from virtstain.errors import ModelError, OutputError, SlideError, UsageError
from virtstain.nets.marker.pyramid import Encoder
from virtstain.training.marker.sampling import CropSampler

QUICK = virtstain.TrainOptions(steps=4, crop_size=64, batch_size=4, device="cpu", precision="fp32", name="m")
SPECIMEN = virtstain.Specimen(640, 512, mpp=1, seed=8, dense=True)
NESTS = SPECIMEN.marker(SPECIMEN.bounds)


@pytest.fixture(autouse=True)
def _little_doubt(monkeypatch):
    """Learning what to doubt takes most of a small run."""
    monkeypatch.setattr("virtstain.training.marker.marker_job._DOUBT_FIELDS", (2, 2))


@pytest.fixture
def labelled(tmp_path):
    write_tiff(tmp_path / "he.tif", SPECIMEN.render(SPECIMEN.bounds))
    write_png(tmp_path / "mask.png", NESTS)
    (tmp_path / "t.csv").write_text("source,labels\nhe.tif,mask.png\n")
    return tmp_path / "t.csv"


def train(table, out, progress=None, **options):
    return virtstain.train(pairs=table, out=out, options=replace(QUICK, **options), progress=progress)


def weights(model, part):
    return virtstain.load_model(model).generator.get_submodule(part).parameters()


def are_equal(a, b, part):
    return all(
        torch.equal(x.half(), y.half()) for x, y in zip(weights(a, part), weights(b, part), strict=True)
    )


def test_it_learns_another_marker_from_a_partial_mask(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr("virtstain.training.marker.marker_job._DOUBT_FIELDS", (48, 48))
    write_png(tmp_path / "mask.png", np.where(np.arange(512)[:, None] < 400, ~NESTS, 255))
    result = train(labelled, tmp_path / "m", init="he-panck", steps=100, target_stain="stroma")
    assert result.scores["dice"] > max(0.9, result.scores["everything_dice"])
    assert (result.reverse, result.warnings) == (None, ())
    other = replace(SPECIMEN, seed=9)
    stained = run_infer(
        write_tiff(tmp_path / "b.tif", other.render(other.bounds)),
        tmp_path / "v.tif",
        result.model,
        marker_map=tmp_path / "map.tif",
    )
    assert ((load(stained.marker_map) > 127) != other.marker(other.bounds)).mean() > 0.88
    assert stained.quality.verdict == "passed"


def test_serial_sections_give_the_labels(pairs, tmp_path):
    options = {"init": "he-panck", "steps": 60, "painter_steps": 0}
    result = train(pairs, tmp_path / "m", chromogens=("red",), target_stain="red", mpp=2, **options)
    assert result.scores["red_correlation"] > max(0.8, result.scores["red_darkness_correlation"])


def test_the_adversarial_stage_changes_the_painter_alone_and_resumes_exactly(labelled, tiny_marker, tmp_path):
    write_tiff(tmp_path / "ihc.tif", replace(SPECIMEN, chromogen="dab").render(SPECIMEN.bounds, "ihc"))
    labelled.write_text("source,labels,target\nhe.tif,mask.png,\n,,ihc.tif\n")
    options = {"init": tiny_marker, "painter_steps": 3, "check_every": 100}
    without = train(labelled, tmp_path / "a", **options | {"painter_steps": 0}).model
    whole = train(labelled, tmp_path / "b", **options).model
    assert are_equal(without, whole, "marker")
    assert are_equal(without, tiny_marker, "painter")
    assert not are_equal(without, whole, "painter")
    for step in (3, 6):
        with pytest.raises(KeyboardInterrupt):
            train(labelled, tmp_path / "c", interrupt_after(step), **options)
    assert train(labelled, tmp_path / "c", **options).resumed_steps == 6
    assert_identical(whole, tmp_path / "c")
    assert train(labelled, whole, **options).status == "up-to-date"
    write_png(tmp_path / "mask.png", ~NESTS)
    with pytest.raises(OutputError, match="other slides"):
        train(labelled, whole, **options)


def test_no_crop_shows_held_out_tissue_or_its_labels(labelled, tiny_marker, tmp_path, monkeypatch):
    pixels = SPECIMEN.render(SPECIMEN.bounds)
    pixels[:, 448:] = (0, 120, 0)
    write_tiff(tmp_path / "he.tif", pixels)
    crops, draw = [], CropSampler.draw
    monkeypatch.setattr(CropSampler, "draw", lambda *a, **k: crops.append(draw(*a, **k)) or crops[-1])
    train(labelled, tmp_path / "m", init=tiny_marker, holdout=Box(448, 0, 192, 512), steps=10, crop_size=160)
    assert min(crop.pixels[..., 0].min() for crop in crops) > 40
    hidden = [
        crop.targets[(crop.pixels == crop.pixels[..., :1]).all(2) & (crop.pixels[..., 0] > 250)]
        for crop in crops
    ]
    assert (np.concatenate(hidden) == 255).mean() > 0.9


def test_the_command_adapts_the_default_model_from_a_few_outlines(labelled, tmp_path):
    boxes = list(SPECIMEN.bounds.split(32))
    inside, outside = ([box for box in boxes if (NESTS[box.slices] == side).all()] for side in (True, False))
    areas = [("Tumor", box) for box in inside[::4]] + [("Stroma", box) for box in outside[::12]]
    write_outlines(tmp_path / "drawn.geojson", *areas)
    labelled.write_text("Source;Labels\nhe.tif;drawn.geojson\n")
    done = run(
        "train",
        "--pairs",
        labelled,
        "--init",
        "he-panck",
        "--steps",
        5,
        "--crop-size",
        96,
        "--out",
        tmp_path / "m",
        "--json",
    )
    assert json.loads(done.stdout)["scores"]["dice"] > 0.95
    card = virtstain.load_model(tmp_path / "m").card
    assert (card.target_stain, card.mpp) == ("pan-cytokeratin", 1)
    assert not are_equal(tmp_path / "m", "he-panck", "marker")


def test_a_new_model_starts_from_the_given_encoder(labelled, tmp_path):
    state = {name: t for name, t in Encoder((64, 128, 256), 2).state_dict().items() if "input_" not in name}
    save_file(state, path := tmp_path / "resnet.safetensors")
    options = {"steps": 1, "learning_rate": 1e-9, "painter": "new", "painter_steps": 2, "nuclear": True}
    network = virtstain.load_model(
        train(labelled, tmp_path / "m", encoder_weights=path, **options).model
    ).generator
    assert torch.allclose(
        network.marker.encoder.layer3[1].conv2.weight, state["layer3.1.conv2.weight"], atol=1e-4
    )
    assert network.is_nuclear == 1
    save_file({"conv1.weight": state["conv1.weight"]}, path)
    with pytest.raises(ModelError, match="ResNet-18"):
        train(labelled, tmp_path / "n", encoder_weights=path)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.full((512, 640), 255), "is empty"),
        (np.zeros((512, 640)), "no positive tissue"),
        (np.where(NESTS, 1, 255), "no negative tissue"),
        (NESTS[:500], "640 x 500 px, but its slide is 640 x 512"),
    ],
)
def test_bad_masks_are_refused_before_any_training(labelled, tmp_path, mask, cause):
    write_png(tmp_path / "mask.png", mask)
    with pytest.raises(SlideError, match=cause):
        train(labelled, tmp_path / "m")
    assert not (tmp_path / "m/training/checkpoint.safetensors").exists()


def test_outlines_on_glass_are_refused(labelled, tmp_path):
    pixels = np.full((512, 640, 3), 245, np.uint8)
    pixels[:, :300] = tissue(300, 512)
    write_tiff(tmp_path / "he.tif", pixels)
    write_outlines(
        tmp_path / "a.geojson", ("Tumor", Box(350, 50, 100, 100)), ("Stroma", Box(50, 50, 100, 100))
    )
    labelled.write_text("source,labels\nhe.tif,a.geojson\n")
    with pytest.raises(SlideError, match=r"a\.geojson lies on glass"):
        train(labelled, tmp_path / "m")


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"preset": "tiny"}, UsageError, "uses no labels"),
        ({"width": 8}, UsageError, "--width does not apply"),
        ({"init": "he-ck7-fast"}, ModelError, "not of the marker family"),
        ({"chromogens": ("dab", "red")}, UsageError, "one marker"),
        ({"source_stain": "PAS"}, UsageError, "starts from H&E"),
    ],
)
def test_options_that_do_not_fit_are_refused(labelled, tmp_path, options, error, cause):
    with pytest.raises(error, match=cause):
        train(labelled, tmp_path / "m", **options)


def test_the_family_needs_to_be_told_where_the_marker_is_and_has_no_students(pair, tmp_path):
    with pytest.raises(UsageError, match="must be told where"):
        virtstain.train(pair.he, pair.ihc, out=tmp_path / "m", options=replace(QUICK, preset="marker"))
    with pytest.raises(ModelError, match="as fast as a student"):
        virtstain.distill("he-panck", pair.he, tmp_path / "s")
