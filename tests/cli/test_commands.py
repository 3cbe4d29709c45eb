import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import virtstain
from tests.helpers import GLASS, commands, load
from virtstain.cli.app import app
from virtstain.geometry import whole_numbers


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_sample_then_infer_with_the_default_model(tmp_path):
    slide, out = tmp_path / "é [b]sample.ome.tiff", tmp_path / "virtual.ome.tiff"
    extras = "--ihc", tmp_path / "ihc.tif", "--matches", tmp_path / "matches.csv"
    assert run("sample", "--out", slide, "--size", "500x400", *extras).exit_code == 0
    matches = np.loadtxt(tmp_path / "matches.csv", delimiter=",", skiprows=1)
    assert virtstain.Specimen(500, 400).to_he(matches[:, 2:]) == pytest.approx(matches[:, :2], abs=0.02)
    result = run("infer", slide, "--out", out, "--json")
    report = json.loads(result.stdout)
    assert (report["status"], report["width"], report["height"], report["mpp"]) == ("done", 500, 400, 1.05)
    assert load(tmp_path / "virtual.ome.tiff.preview.png").shape[1] > 1000
    assert "misses single cells" in result.stderr
    described = json.loads(run("info", out, "--json").stdout)
    assert described["provenance"]["name"].startswith(
        "SYNTHETIC pan-cytokeratin by he-panck. Predicts epithelium"
    )
    assert "1.05 µm" in run("info", slide).stdout


def test_a_saved_mask_gives_the_same_result_and_can_be_replaced(tiny, small_slide, tmp_path):
    model = "--model", tiny["fixed"]
    assert run("mask", small_slide, "--out", tmp_path / "mask.png", *model).exit_code == 0
    area = tmp_path / "area.geojson"
    area.write_text(json.dumps({"type": "Polygon", "coordinates": [[[300, 300], [500, 300], [500, 450]]]}))
    cases = {"a": (), "b": ("--mask", tmp_path / "mask.png"), "c": ("--mask", area), "d": ("--region", area)}
    for name, options in cases.items():
        run("infer", small_slide, "--out", tmp_path / f"{name}.png", "--precision", "FP32", *model, *options)
    a, b, c, d = (load(tmp_path / f"{name}.png") for name in cases)
    assert np.array_equal(a, b)
    assert (c[:200] == GLASS).all()
    assert c[310:330, 400:490] == pytest.approx(a[310:330, 400:490], abs=1)
    assert d.astype(int) == pytest.approx(a[300:450, 300:500], abs=1)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--out", "a.jpg"], 2, "does not write .jpg"),
        (["--format", "png"], 2, "contradicts"),
        (["--region", "1,2,3"], 2, "X,Y,WIDTH,HEIGHT"),
        (["--region", "5000,0,10,10"], 2, "outside"),
        (["--region", "0,0,0,10"], 2, "empty"),
        (["--mask", "m.png", "--no-mask"], 2, "contradict"),
        (["--slide-mpp", "nan"], 2, "microns per pixel"),
        (["--slide-mpp", "40"], 1, "finer scan"),
        (["--tile-size", "100"], 2, "no room"),
        (["--device", "gpu9"], 2, "unknown"),
        (["--device", "cuda:99"], 1, "--device cpu"),
        (["--model", "nothing"], 1, "no model"),
        (["--mask", "missing.png"], 1, "missing.png"),
    ],
)
def test_bad_input_gets_its_cause_and_status(small_slide, tmp_path, monkeypatch, options, status, words):
    monkeypatch.chdir(tmp_path)
    result = run("infer", small_slide, "--out", "a.tif", *options)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr
    assert not list(tmp_path.iterdir())


def test_models_are_listed_and_shown():
    assert "One-patient demonstration" in run("models", "list").stdout
    assert "no clinical validity" in " ".join(run("models", "show", "he-ck7").stdout.split())
    assert json.loads(run("models", "show", "he-ck7", "--json").stdout)["format_version"] == 2


@pytest.mark.parametrize("text", ["1,2,3,4", "1, 2, 3, 4", "(1;2;3;4)", "1 2 3 4", "1.0,2.0,3x4"])
def test_regions_are_read_as_people_type_them(text):
    assert whole_numbers(text, 4) == [1, 2, 3, 4]


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["info", "SLIDE"], ["models", "list"]])
def test_light_commands_import_no_torch(small_slide, arguments):
    arguments = [small_slide if word == "SLIDE" else word for word in arguments]
    command = [sys.executable, "-X", "importtime", "-m", "virtstain", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imports
    assert "torch" not in imports


def test_every_public_name_loads():
    assert all(callable(getattr(virtstain, name)) for name in virtstain.__all__)


def test_help_explains_every_command_in_a_line_and_every_option():
    for group in ((), ("models",)):
        assert "..." not in run(*group, "--help").stdout.split("Commands:")[1]
    silent = [
        (name, option.name)
        for name, command in commands().items()
        for option in command.params
        if not (option.help or option.hidden)
    ]
    assert silent == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--out", "study", "--ihc", "b.tif"], "go with one slide"),
        (["--out", "a.tif", "--patients", "2"], "Give a folder"),
        (["--out", "study", "--patients", "0"], "outside 1 to"),
        (["--out", "a.tif", "--ihc", "a.tif"], "different files"),
        (["--out", "a.tif", "--ihc", "b.jpg"], "does not write .jpg"),
    ],
)
def test_sample_refuses_mixed_up_outputs_before_it_writes(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    result = run("sample", *arguments)
    assert (result.exit_code, words in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("command", "trial"),
    [
        (["train", "--pairs", "none.csv"], ["--preset", "tiny"]),
        (["stypath-augment", "none"], ["--per-class", "2"]),
        (["stypath-eval", "none"], ["--epochs", "2"]),
    ],
)
def test_defaults_that_are_sized_for_a_gpu_say_so_on_a_cpu(tmp_path, monkeypatch, command, trial):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    said = [
        run(*command, "--out", "out", "--device", *options).stderr
        for options in (["cpu"], ["cpu", *trial], ["cuda"])
    ]
    assert ["On a CPU" in text for text in said] == [True, False, False]
    assert trial[0] in said[0]
