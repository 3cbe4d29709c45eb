"""Files that earlier releases wrote. They are never regenerated: a new format version adds a folder."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import virtstain
from tests.helpers import read_all, run_infer, stain, worst
from tests.training.runs import state
from virtstain.cohort.records import Records

V1 = Path(__file__).parent / "stored/v1"
V2 = V1.with_name("v2")
V3 = V1.with_name("v3")
NEXT_LOSSES = {
    "train": [1.6518, 9.1702, 4.5156, 2.9659, 16.553, 0.99412, 0.98201],
    "distill": [0.23816, 0.26773],
}
MARKER_LOSS = 0.86049
"""Those of the step after the stored checkpoint."""


@pytest.mark.parametrize("name", ["virtual.ome.tiff", "virtual.png"])
def test_a_version_1_model_still_makes_its_version_1_slide(tmp_path, name):
    assert worst(stain(V1 / "source.png", tmp_path / "a.png", V1 / "model"), read_all(V1 / name)) <= 1
    record = virtstain.open_slide(V1 / name).provenance
    assert (record.mpp, record.model.name) == (1, "model")
    assert record.source.fingerprint == virtstain.open_slide(V1 / "source.png").fingerprint


def test_a_version_1_transform():
    moved = virtstain.load_transform(V1 / "transform.json").to_fixed([[150, 120], [100, 90]])
    assert moved == pytest.approx(np.array([[146.981, 118.673], [95.936, 95.108]]), abs=0.01)


def test_a_version_2_student_still_makes_its_version_2_slide(tmp_path):
    result, stored = (
        run_infer(V2 / "he.png", tmp_path / "a.png", V2 / "student", slide_mpp=1),
        V2 / "virtual.png",
    )
    assert worst(read_all(result.output), read_all(stored)) <= 1
    quality = virtstain.open_slide(stored).provenance.quality
    assert (result.quality.verdict, result.quality.flags) == (quality.verdict, quality.flags)
    assert result.quality.map.ratios() == pytest.approx(quality.map.ratios(), abs=0.04)


@pytest.mark.parametrize("command", ["train", "distill"])
def test_a_version_1_checkpoint_resumes(tmp_path, command):
    out = shutil.copytree(V2 / f"{command}-run", tmp_path / "run")
    assert stored_run(command, out).resumed_steps == 4
    assert state(out)["losses"][4].tolist() == pytest.approx(NEXT_LOSSES[command], rel=1e-3)


def test_a_version_1_cohort_record():
    (record,) = Records(V2 / "cohort")
    assert (record.name, record.status, record.quality.verdict) == ("he", "done", "passed")
    assert record.areas.tissue_mm2 == pytest.approx(0.128**2)


def test_a_version_3_marker_model_still_makes_its_version_3_slide_and_map(tmp_path):
    result = run_infer(
        V2 / "he.png", tmp_path / "a.png", V3 / "marker", slide_mpp=1, marker_map=tmp_path / "b.png"
    )
    assert worst(read_all(result.output), read_all(V3 / "virtual.png")) <= 1
    assert worst(read_all(result.marker_map), read_all(V3 / "map.ome.tiff")) <= 1
    record = virtstain.open_slide(V3 / "map.ome.tiff").provenance
    assert (record.format_version, record.kind, record.quality.uncertain_share) == (
        3,
        "marker-map",
        result.quality.uncertain_share,
    )


def test_a_version_2_cohort_record():
    (record,) = Records(V3 / "cohort")
    assert (record.format_version, record.name, record.status) == (2, "he", "done")
    assert record.quality.uncertain_share is not None


def test_a_version_1_checkpoint_of_the_marker_preset_resumes(tmp_path):
    out = shutil.copytree(V3 / "marker-run", tmp_path / "run")
    assert stored_marker_run(out).resumed_steps == 2
    assert state(out)["losses"][2, 0] == pytest.approx(MARKER_LOSS, rel=1e-3)


def stored_marker_run(out, progress=None):
    options = virtstain.TrainOptions(
        init=V3 / "marker", steps=4, crop_size=32, batch_size=3, slide_mpp=1, device="cpu", precision="fp32"
    )
    return virtstain.train(pairs=V3 / "table.csv", out=out, options=options, progress=progress)


def stored_run(command, out, progress=None):
    size = {"width": 2, "blocks": 1, "crop_size": 32, "batch_size": 1, "steps": 6}
    options = size | {"slide_mpp": 1, "device": "cpu", "precision": "fp32"}
    if command == "distill":
        options = virtstain.DistillOptions(least_dice=0, **options)
        return virtstain.distill(V1 / "model", V2 / "he.png", out, options, progress=progress)
    options = virtstain.TrainOptions(aligned=True, **options)
    return virtstain.train(V2 / "he.png", V2 / "ihc.png", out=out, options=options, progress=progress)
