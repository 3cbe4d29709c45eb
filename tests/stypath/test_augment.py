import json
import signal
import subprocess
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import virtstain
from tests.helpers import COMMAND, load, run, worst
from tests.stypath.tiles import contents, put, rows_of, stop_at, tile, write_cohort, write_images
from virtstain.errors import OutputError
from virtstain.stypath import augment as augmenting


@pytest.fixture
def augment(vgg_file):
    def call(dataset, out=None, progress=lambda *_: None, **changes):
        options = virtstain.AugmentOptions(backbone=vgg_file, iterations=4, device="cpu")
        return virtstain.stypath_augment(dataset, out, replace(options, **changes), progress=progress)

    return call


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data", [f"{label}/{n}.png" for label in ("x", "-y") for n in range(3)])


def test_a_messy_folder_becomes_a_dataset_and_is_not_changed(tmp_path, vgg_file):
    data = tmp_path / "é data"
    put(data / "x/rgb.jpg", tile(0, 31, 17))
    put(data / "x/grey.tif", tile(1), "L")
    put(data / "x/palette.gif", tile(2), "P")
    put(data / "=y/large.bmp", tile(3, 90, 70))
    put(data / "=y/tiny.png", tile(4, 8, 8))
    Image.fromarray(np.dstack((tile(5), np.tri(20, 24, dtype=np.uint8) * 255))).save(data / "=y/alpha.PNG")
    Image.fromarray(np.zeros((20, 20), np.uint16)).save(data / "=y/deep.png")
    (data / "x/cut.png").write_bytes((data / "=y/alpha.PNG").read_bytes()[:200])
    (data / "x/empty.jpg").touch()
    Image.new("1", (9000, 9000)).save(data / "x/huge.png")
    (data / "x/notes.txt").write_text("hello")
    before, out = contents(data), tmp_path / "é data-stypath"

    options = "--backbone", vgg_file, "--iterations", 4, "--style-size", 32
    result = run("stypath-augment", f"{data}/", *options, "--json")
    assert (result.exit_code, json.loads(result.stdout)["added"]) == (3, {"x": 3, "=y": 2})
    assert contents(data) == before
    assert sorted(tmp_path.iterdir()) == [data, out]
    unreadable = "x/cut.png", "x/empty.jpg", "x/huge.png", "=y/deep.png", "=y/tiny.png"
    assert all(name in result.stderr for name in unreadable)
    skipped = {out / row["path"] for row in rows_of(out / "skipped.csv")}
    assert skipped == {out / name for name in (*unreadable, "x/notes.txt")}
    labels = rows_of(out / "labels.csv")
    assert {out / row["path"] for row in labels} == set(out.glob("*/*"))
    assert {row["label"] for row in labels} == {"x", "'=y"}
    assert (out / "x/rgb.jpg").read_bytes() == before["x/rgb.jpg"]
    for row in rows_of(out / "manifest.csv"):
        with Image.open(out / row["image"]) as made, Image.open(data / row["content"]) as content:
            assert (made.size, made.mode, "SYNTHETIC" in made.text["Title"]) == (content.size, "RGB", True)
            assert (out / row["image"]).parent.name == (data / row["content"]).parent.name
    assert load(out / "contact-sheet.jpg").std() > 20


def test_the_manifest_says_how_to_make_each_image_again(tmp_path, augment, backbone):
    data = write_cohort(tmp_path / "data", 2)
    out = augment(data / "labels.csv", per_class=5).output
    originals = {row["path"]: row for row in rows_of(data / "labels.csv")}
    labels, manifest = {r["path"]: r for r in rows_of(out / "labels.csv")}, rows_of(out / "manifest.csv")
    assert (len(manifest), len(labels)) == (10, 18)
    for row in manifest:
        content, made = originals[row["content"]], labels[row["image"]]
        assert (row["label"], row["group"]) == (made["label"], made["patient"])
        assert (row["label"], row["group"], made["synthetic"]) == (content["label"], content["patient"], "1")
        assert row["style_group"] == originals[row["style"]]["patient"]
        options = virtstain.StyleOptions(
            iterations=int(row["iterations"]), alpha=float(row["alpha"]), device="cpu"
        )
        again = virtstain.style_transfer(
            *(load(data / row[k]) for k in ("content", "style")), options, backbone=backbone
        )
        assert worst(again, load(out / row["image"])) <= 2
    assert any(row["label"] != row["style_label"] for row in manifest)


def test_the_default_count_is_300_but_at_most_the_class(tmp_path, augment, monkeypatch):
    assert augmenting.PER_CLASS == 300
    monkeypatch.setattr(augmenting, "PER_CLASS", 3)
    data = write_images(tmp_path / "data", ["a/1.png", *(f"b/{n}.png" for n in range(5))])
    assert augment(data).added == {"a": 1, "b": 3}


def test_a_flat_folder_keeps_the_contact_sheet_apart_from_its_images(tmp_path, augment):
    out = augment(write_images(tmp_path / "flat", ["a.png", "a.bmp", "b.png"])).output
    assert {out / row["path"] for row in rows_of(out / "labels.csv")} == set((out / "images").iterdir())
    assert len(list((out / "images").iterdir())) == 6
    assert augment(out).originals == {"": 3}


def test_held_out_images_and_their_copies_give_neither_content_nor_style(tmp_path, augment):
    names = [
        f"{split}/{label}/{n}.png" for split in ("train", "val", "Test") for label in "xy" for n in (1, 2)
    ]
    data = write_images(tmp_path / "data", names)
    put(data / "train/x/copy.bmp", load(data / "Test/y/1.png"))
    result = augment(data, per_class=12, iterations=2)
    used = {row[key] for row in rows_of(result.output / "manifest.csv") for key in ("content", "style")}
    assert used == set(names[:4])
    assert all(contents(result.output / split) == contents(data / split) for split in ("val", "Test"))
    assert (result.held_out, ["copies" in text for text in result.warnings]) == (8, [True])


def test_metadata_never_reaches_the_output(tmp_path, augment):
    secret, data = "Patient 0042", tmp_path / "data"
    exif, text = Image.Exif(), PngInfo()
    exif[0x010E], exif[0x0112] = secret, 6
    text.add_text("Comment", secret)
    put(data / "x/exif.jpg", tile(0), exif=exif)
    put(data / "x/comment.jpg", tile(1), comment=secret)
    put(data / "x/text.png", tile(2), pnginfo=text)
    put(data / "x/tag.tif", tile(3), description=secret)
    put(data / "x/exif.webp", tile(4), exif=exif)
    assert all(secret.encode() in content for content in contents(data).values())
    out = augment(data).output
    assert not any(secret.encode() in content for content in contents(out).values())
    assert worst(load(out / "x/exif.jpg.png"), np.rot90(load(data / "x/exif.jpg"), -1)) == 0
    assert worst(np.array(Image.open(out / "x/tag.tif")), tile(3)) == 0


def test_the_seed_decides_the_output_and_the_batch_size_does_not(data, tmp_path, augment):
    first = contents(augment(data, tmp_path / "a", batch_size=1).output)
    assert contents(augment(data, tmp_path / "b", batch_size=4).output) == first
    other = rows_of(augment(data, tmp_path / "c", seed=1).output / "manifest.csv")
    assert [row["style"] for row in other] != [row["style"] for row in rows_of(tmp_path / "a/manifest.csv")]


def test_an_interrupted_run_resumes_to_the_same_bytes(data, tmp_path, augment):
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        augment(data, out, stop_at("Styling", 0.5), batch_size=1)
    assert not out.exists()
    with pytest.raises(OutputError, match="unfinished work, made with seed 0"):
        augment(data, out, seed=1)
    assert augment(data, out).made_now == 3
    assert contents(out) == contents(augment(data).output)
    assert (augment(data, out).status, len(list(tmp_path.iterdir()))) == ("up-to-date", 3)


def test_ctrl_c_stops_a_long_image_at_once(data, tmp_path, vgg_file):
    command = [*COMMAND, "stypath-augment", data, "--backbone", vgg_file, "--iterations", "100000"]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
        try:
            while process.poll() is None and len(list(tmp_path.glob("*-partial/*/*/*.png"))) < 6:
                time.sleep(0.05)
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert "Repeat the command" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130


def test_an_output_is_replaced_only_on_request_and_users_files_never(data, augment):
    out = augment(data).output
    put(data / "x/0.png", tile(99))
    with pytest.raises(OutputError, match="from other images"):
        augment(data)
    (out / "x/mine.txt").touch()
    with pytest.raises(OutputError, match=r"x/mine\.txt"):
        augment(data, overwrite=True)
    (out / "x/mine.txt").unlink()
    augment(data, overwrite=True, per_class=1)
    assert (worst(load(out / "x/0.png"), tile(99)), len(list(out.glob("*/*")))) == (0, 8)
    (out / "x/1.png").unlink()
    with pytest.raises(OutputError, match=r"has lost x/1\.png"):
        augment(data, per_class=1)


def test_augmenting_an_augmented_dataset_uses_only_its_originals(data, augment):
    assert sorted(augment(augment(data).output).originals.values()) == [3, 3]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["missing"], 1, "does not exist"),
        (["data/x/0.png"], 2, "one image"),
        (["empty"], 1, "no original images"),
        (["one"], 1, "two different training images"),
        (["data", "--out", "data/new"], 1, "would change the input"),
        (["data", "--out", "one", "--overwrite"], 1, "never replaced"),
        (["data", "--per-class", "0"], 2, "--per-class"),
        (["data", "--alpha", "nan"], 2, "--alpha"),
        (["data", "--precision", "fp16"], 2, "bf16"),
        (["data", "--group-column", "who"], 2, "no labels CSV"),
    ],
)
@pytest.mark.usefixtures("data")
def test_bad_input_gets_its_cause_and_leaves_nothing(
    tmp_path, monkeypatch, vgg_file, arguments, status, words
):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "one", ["a.png"])
    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    result = run("stypath-augment", *arguments, "--backbone", vgg_file)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr
    assert set(tmp_path.rglob("*")) == before
