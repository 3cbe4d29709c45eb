import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest
import torch

import virtstain
from tests.helpers import (
    COMMAND,
    GLASS,
    identity_generator,
    plain,
    run,
    save_generator,
    stain,
    tissue,
    worst,
    write_tiff,
)
from tests.training.runs import FLAGS, GENTLE, assert_identical, interrupt_after, state, train
from virtstain.errors import DeviceError, ModelError, OutputError, TrainingError, UsageError
from virtstain.training import health
from virtstain.training.cyclegan import CycleGan
from virtstain.training.validation import score


def torchrun(module, *arguments):
    """Two processes, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", module
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_result_is_two_models_that_infer_takes(trained, pair, tmp_path):
    forward, reverse = (virtstain.load_model(folder).card for folder in (trained.model, trained.reverse))
    assert (forward.statistics, forward.mpp, forward.cell_px) == ("model", 2, 32)
    assert (forward.source_stain, forward.target_stain) == (reverse.target_stain, reverse.source_stain)
    assert set(forward.training_data.slides) == {
        virtstain.open_slide(p).fingerprint for p in (pair.he, pair.ihc)
    }
    assert f"DAB correlation {trained.scores['DAB_correlation']:.2f}" in forward.limits[0]
    assert "he.tif" not in (trained.model / "model.json").read_text()
    a, b = (stain(pair.he, tmp_path / f"{n}.png", trained.model, tile_size=n) for n in (300, 512))
    assert worst(a, b) <= 1
    assert stain(pair.ihc, tmp_path / "back.png", trained.reverse).shape == a.shape
    for name in ("curves.png", "metrics.csv", "scores.csv", "samples/step-0000020.jpg"):
        assert (trained.model / "training" / name).stat().st_size


def test_a_resumed_run_equals_an_uninterrupted_one(trained, pairs, tmp_path):
    out = tmp_path / "m"
    for step, number in ((3, signal.SIGINT), (6, signal.SIGTERM), (8, signal.SIGINT), (16, signal.SIGINT)):
        with pytest.raises(KeyboardInterrupt):
            train(pairs, out, interrupt_after(step, number), overwrite=step == 8)
        assert len(state(out)["losses"]) == step
    with pytest.raises(ModelError, match="has not finished"):
        virtstain.load_model(out)
    assert train(pairs, out).resumed_steps == 16
    assert_identical(out, trained.model)


def test_a_killed_command_resumes_exactly_in_its_default_precision(pairs, tmp_path):
    def arguments(out):
        return (
            "train",
            "--pairs",
            pairs,
            *FLAGS,
            "--steps",
            24,
            "--check-every",
            8,
            "--name",
            "m",
            "--out",
            out,
        )

    with subprocess.Popen(
        [*COMMAND, *map(str, arguments(tmp_path / "a"))], stderr=subprocess.DEVNULL
    ) as process:
        while not (tmp_path / "a/training/checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    resumed, whole = (json.loads(run(*arguments(tmp_path / out), "--json").stdout) for out in "ab")
    assert 0 == whole["resumed_steps"] < resumed["resumed_steps"] < 24
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_two_processes_stay_in_step_and_match_one(tmp_path):
    # Without glass: on a perfectly flat crop, instance norm blows rounding up.
    specimen = virtstain.Specimen(384, 256, dense=True, rotation=0, bend=0)
    for name in ("he", "ihc"):
        write_tiff(tmp_path / f"{name}.tif", specimen.render(specimen.bounds, name))
    (pairs := tmp_path / "pairs.csv").write_text("source,target\nhe.tif,ihc.tif\n")
    torchrun("tests.training.worker", pairs, tmp_path)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert any(name.endswith("norm.variance") for name in first)
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
    together, alone = state(tmp_path / "m"), state(train(pairs, tmp_path / "one", **GENTLE).model)
    assert torch.allclose(together["losses"], alone["losses"], rtol=2e-3)
    for name in alone:  # weights, Adam's moments of the gradients, frozen statistics and the image pools
        assert (together[name] - alone[name]).float().norm() <= 0.03 * alone[name].float().norm() + 1e-4, name


def test_the_command_under_torchrun_resumes_one_processs_run_in_another_precision(pairs, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(pairs, tmp_path / "m", interrupt_after(2), steps=9, batch_size=None)
    options = "--steps", 9, "--precision", "bf16", "--out", tmp_path / "m", "--json"
    done = torchrun("virtstain", "train", "--pairs", pairs, *FLAGS, *options)
    assert (json.loads(done.stdout)["resumed_steps"], done.stderr.count("Resuming")) == (2, 1)
    assert virtstain.load_model(tmp_path / "m").card.statistics == "model"


def test_nothing_is_replaced_unasked(trained, pairs, tiny, tmp_path):
    out = shutil.copytree(trained.model, tmp_path / "m")
    assert train(pairs, out, check_every=5).status == "up-to-date"
    train(pairs, out, licence="MIT")
    assert virtstain.load_model(out).card.licence == "MIT"
    train(pairs, out, licence="not stated")
    with pytest.raises(OutputError, match=r"started with --seed 0, --steps 20\."):
        train(pairs, out, steps=30, seed=1)
    with pytest.raises(KeyboardInterrupt):
        train(pairs, out, interrupt_after(2), steps=3, overwrite=True)
    assert virtstain.load_model(out).card == virtstain.load_model(trained.model).card
    assert len(list(out.glob("training/replaced-*"))) == 1
    assert train(pairs, out, steps=3).status == "done"
    assert virtstain.load_model(out).card != virtstain.load_model(trained.model).card

    checkpoint = out / "training/checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    with pytest.raises(ModelError, match="damaged"):
        train(pairs, out, steps=3)
    with pytest.raises(OutputError, match="already exists"):
        train(pairs, shutil.copytree(tiny["fixed"], tmp_path / "other"))
    with pytest.raises(OutputError, match="other files"):
        train(pairs, tmp_path, overwrite=True)
    with pytest.raises(OutputError, match="would change the input"):
        train(pairs, out, init=out, width=None, blocks=None, overwrite=True)


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(pairs, tmp_path, monkeypatch):
    step = CycleGan.step

    def spoil(gan, number, batch):
        if number == 6:
            gan.critics[0].layers[0].weight.data.fill_(torch.nan)
        return step(gan, number, batch)

    monkeypatch.setattr(CycleGan, "step", spoil)
    with pytest.raises(TrainingError, match="adversarial loss is not finite at step 7"):
        train(pairs, tmp_path / "m", check_every=4)
    assert len(state(tmp_path / "m")["losses"]) == 4
    assert not (tmp_path / "m/model.json").exists()


@pytest.mark.parametrize("method", ["__init__", "restore"])
def test_a_full_device_is_not_taken_for_a_damaged_checkpoint(trained, pairs, tmp_path, monkeypatch, method):
    def fail(*_):
        raise torch.OutOfMemoryError

    out = shutil.copytree(trained.model, tmp_path / "m")
    (out / "weights.safetensors").unlink()
    monkeypatch.setattr(CycleGan, method, fail)
    with pytest.raises(DeviceError, match="--batch-size"):
        train(pairs, out)


@pytest.mark.parametrize(("gain", "fault"), [(-1, "inverted"), (0, "collapsed")])
def test_inversion_and_collapse_stop_the_run(pairs, tmp_path, monkeypatch, gain, fault):
    generator = identity_generator()
    generator.head.weight *= gain
    generator.head.bias *= gain
    monkeypatch.setattr(health, "SETTLED", 1)
    start = save_generator(tmp_path / "start", generator, mpp=2)
    options = {
        "init": start,
        "width": None,
        "blocks": None,
        "steps": 4,
        "check_every": 1,
        "learning_rate": 1e-8,
    }
    with pytest.raises(TrainingError, match=f"{fault}.* steps 1 and 2"):
        train(pairs, tmp_path / "m", **options)
    result = train(pairs, tmp_path / "m", keep_going=True, **options)
    assert result.resumed_steps == 2
    assert health.FAULTS[fault] in result.warnings
    assert health.FAULTS[fault] in virtstain.load_model(result.model).card.limits


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda image: image, ("unchanged",)),
        (lambda image: cv2.GaussianBlur(image, (0, 0), 5), ("blurred",)),
        (lambda image: image[..., (1, 0, 2)].copy(), ()),
    ],
)
def test_an_unchanged_or_blurred_output_is_noticed(change, expected):
    fields = SimpleNamespace(sources=[tissue(256, 256)], real=[])
    assert health.faults(score(fields, [change(tissue(256, 256))], (), GLASS)) == expected


def test_training_starts_from_both_directions_of_a_model(trained, pairs, tmp_path):
    result = train(
        pairs, tmp_path / "m", init=trained.model, width=None, blocks=None, steps=2, learning_rate=1e-8
    )
    for old, new in ((trained.model, result.model), (trained.reverse, result.reverse)):
        assert worst(*(plain(virtstain.load_model(m).generator, tissue(64, 64)) for m in (old, new))) <= 1
    assert health.SEEN_BEFORE in virtstain.load_model(result.model).card.limits
    with pytest.raises(ModelError, match="student"):
        train(pairs, tmp_path / "n", init="he-ck7-fast")


def test_unpaired_training_says_that_placement_is_unchecked(pair, tmp_path):
    sides = "--source", pair.he, "--target", pair.ihc
    done = run("train", *sides, "--out", tmp_path / "m", "--preset", "Paper", "--steps", 2, *FLAGS)
    assert done.exit_code == 0
    assert "Marker placement is unchecked" in done.stderr
    card = virtstain.load_model(tmp_path / "m").card
    assert (card.statistics, card.caveat) == ("local", "Placement unchecked")
    assert health.UNCHECKED in card.limits


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 0},
        {"crop_size": 50},
        {"preset": "best"},
        {"guide_pool": 5},
        {"chromogens": ("blue",)},
        {"name": "a\n"},
    ],
)
def test_wrong_options_are_refused_before_training(pairs, tmp_path, options):
    with pytest.raises(UsageError):
        train(pairs, tmp_path / "m", **options)
    assert not (tmp_path / "m/training/checkpoint.safetensors").exists()
