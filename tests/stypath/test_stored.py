"""Files that an earlier release wrote. They are never regenerated: a new format version adds a folder."""

import json
import shutil
from pathlib import Path

import pytest

import virtstain
from tests.stypath.tiles import rows_of
from virtstain.errors import ModelError, OutputError
from virtstain.files import write_whole
from virtstain.nets import imagenet
from virtstain.stypath import job
from virtstain.stypath.records import RunRecord, read_record
from virtstain.stypath.results import Outcome

V1 = Path(__file__).parent.parent / "stored/stypath-v1"


def test_a_version_1_classifier_still_predicts():
    images = V1 / "augmented/pale/0.png", V1 / "augmented/dark/1.png"
    said = virtstain.load_classifier(V1 / "classifier", "cpu", "fp32").predict(images, passes=200)
    assert [p.probabilities["pale"] for p in said] == pytest.approx([0.884, 0.019], abs=0.004)
    first = read_record(Outcome, V1 / "classifier/predictions.json", OutputError).predictions[0]
    assert (first.label, first.entropy) == ("dark", pytest.approx(0.02102, abs=1e-5))


def test_a_version_1_dataset_is_read_and_recognised_and_its_columns_remain(tmp_path, vgg_file):
    assert read_record(RunRecord, V1 / "augmented/stypath.json", OutputError).settings["iterations"] == 3
    out = shutil.copytree(V1 / "augmented", tmp_path / "out")
    options = virtstain.AugmentOptions(backbone=vgg_file, iterations=2, overwrite=True)
    assert virtstain.stypath_augment(V1 / "augmented", out, options).originals == {"dark": 1, "pale": 1}
    for name in "manifest.csv", "labels.csv":
        assert rows_of(V1 / "augmented" / name)[0].keys() <= rows_of(out / name)[0].keys()


@pytest.fixture
def repeat(tmp_path, vgg_file, monkeypatch):
    """The call that made the stored dataset, by plain L-BFGS in 3 iterations."""
    for name in "pale/0.png", "dark/1.png":
        write_whole(tmp_path / "data" / name, (V1 / "augmented" / name).read_bytes())
    (tmp_path / "data/labels.csv").write_text("path,label,patient\npale/0.png,pale,P0\ndark/1.png,dark,P0\n")
    sha256 = read_record(RunRecord, V1 / "augmented/stypath.json", OutputError).backbone.sha256
    monkeypatch.setattr(
        imagenet, "weights_hash", lambda _: sha256
    )  # random weights differ between processors

    def call(**changes):
        options = virtstain.AugmentOptions(backbone=vgg_file, device="cpu", precision="bf16", **changes)
        return virtstain.stypath_augment(tmp_path / "data", tmp_path / "out", options)

    return call


def test_a_dataset_that_plain_lbfgs_finished_is_up_to_date_for_the_same_request(
    tmp_path, repeat, monkeypatch
):
    shutil.copytree(V1 / "augmented", tmp_path / "out")
    assert repeat(iterations=3).status == "up-to-date"
    with pytest.raises(OutputError, match=r"made with iterations 3\."):
        repeat()
    monkeypatch.setattr(job, "PAPER_ITERATIONS", 3)
    assert repeat().status == "up-to-date"


def test_work_that_plain_lbfgs_began_is_not_mixed_with_new_images(tmp_path, repeat):
    begun = shutil.copytree(V1 / "augmented", tmp_path / "out.virtstain-partial/output")
    (begun / "dark/1.stypath-00001.png").unlink()
    with pytest.raises(OutputError, match="unfinished work, made with an earlier optimiser"):
        repeat(iterations=3)
    assert repeat(iterations=3, overwrite=True).made_now == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"growth": 10**6}, "damaged: growth"),
        ({"blocks": [1, 2]}, "does not match"),
        ({"weights_sha256": "0"}, "does not match"),
    ],
)
def test_a_newer_or_damaged_classifier_is_refused(tmp_path, change, words):
    card = shutil.copytree(V1 / "classifier", tmp_path / "copy") / "classifier.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | change))
    with pytest.raises(ModelError, match=words):
        virtstain.load_classifier(card.parent)
