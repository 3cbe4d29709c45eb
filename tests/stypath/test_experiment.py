import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import lxml.html
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score

import virtstain
from tests.helpers import load, run
from tests.stypath.tiles import contents, put, rows_of, stop_at, write_cohort, write_images
from virtstain import ExperimentOptions, VirtstainError
from virtstain.stypath import experiment as running
from virtstain.stypath.folds import plan_folds
from virtstain.stypath.samples import Sample


@pytest.fixture(scope="module")
def options(vgg_file, densenet_file):
    return ExperimentOptions(
        backbone=vgg_file,
        classifier_weights=densenet_file,
        counts=(1, 4),
        folds=3,
        iterations=3,
        size=32,
        epochs=12,
        train_batch_size=8,
        learning_rate=0.01,
        passes=4,
        device="cpu",
        precision="fp32",
    )


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="module")
def done(cohort, options, tmp_path_factory):
    return virtstain.stypath_eval(cohort, tmp_path_factory.mktemp("done") / "out", options)


def test_nothing_from_a_test_fold_reaches_training(cohort, done, options, tmp_path):
    """Other pixels in a fold's test images leave its classifiers the same to the bit, and no others."""
    changed = shutil.copytree(cohort, tmp_path / "changed")
    for sample in done.folds[0].test:
        put(changed / sample.name, 255 - load(sample.path))
    again = virtstain.stypath_eval(changed, tmp_path / "out", options)
    before, after = contents(done.folder), contents(again.folder)
    weights = [name for name in before if name.endswith(".safetensors")]
    assert len({before[name] for name in weights}) == 12
    assert all((before[name] == after[name]) == name.startswith("fold-1/") for name in weights)
    # A test image did lend its style in other folds, so a leak by that way would have shown.
    tested = {sample.name for sample in done.folds[0].test}
    lent = [
        r
        for r in rows_of(done.folder / "manifest.csv")
        if r["style"] in tested and r["content"] not in tested
    ]
    assert lent
    assert all(before[r["image"]] != after[r["image"]] and "1" not in r["trained_in_folds"] for r in lent)


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9), st.integers(0, 60)), max_size=40),
    st.integers(0, 99),
)
def test_folds_share_no_patient_and_no_copy_and_test_every_image_once(members, seed):
    members = [(label, group, f"{label}{group}") for label in "ab" for group in range(5)] + members
    samples = [Sample(Path(), f"{n}.png", a, f"P{b}", digest=str(c)) for n, (a, b, c) in enumerate(members)]
    folds = plan_folds(samples, ExperimentOptions(folds=3, counts=(7,), seed=seed))
    assert sorted(s.name for fold in folds for s in fold.test) == sorted(s.name for s in samples)
    for fold in folds:
        seen = fold.training + [
            s for pairs in fold.pairs.values() for p in pairs for s in (p.content, p.style)
        ]
        assert not {s.group for s in seen} & {s.group for s in fold.test}
        assert not {s.digest for s in seen} & {s.digest for s in fold.test}


def test_default_arms_are_capped_by_the_classes_and_steps_follow_the_images():
    samples = [Sample(Path(), f"{n}.png", "ab"[n < 50], digest=str(n)) for n in range(200)]
    fold = plan_folds(samples, ExperimentOptions())[0]
    added = {arm.name: len(pairs) for arm, pairs in fold.pairs.items()}
    assert added == {"none": 0, "stain-jitter": 0, "stypath-100": 140, "stypath-200": 160}
    assert [fold.steps(arm, ExperimentOptions()) for arm in fold.pairs] == [3200, 3200, 6000, 6400]
    assert {fold.steps(arm, ExperimentOptions(equal_steps=True)) for arm in fold.pairs} == {3200}


def test_classifiers_learn_and_the_scores_follow_from_the_predictions(done):
    predictions = rows_of(done.folder / "predictions.csv")
    assert done.summary["arms"]["none"]["accuracy"]["mean"] > 0.75
    assert json.loads((done.folder / "summary.json").read_text()) == done.summary
    for row in rows_of(done.folder / "scores.csv"):
        own = [
            (p["label"], p["predicted"])
            for p in predictions
            if (p["arm"], p["fold"]) == (row["arm"], row["fold"])
        ]
        assert float(row["weighted_accuracy"]) == pytest.approx(
            balanced_accuracy_score(*zip(*own, strict=True))
        )
    assert len(predictions) == 24 * 4
    assert all(0 < float(p["mutual_information"]) <= float(p["entropy"]) <= 1 for p in predictions)


def test_a_stored_classifier_repeats_its_predictions(done, cohort, tmp_path):
    folder, case = done.folder / "fold-1/stypath-4", done.cases[3]
    expected, state = case.predictions[done.arms[-1]], torch.get_rng_state()
    classifier = virtstain.load_classifier(folder, "cpu", "fp32")
    assert list(classifier.predict([case.sample.path, load(case.sample.path)], passes=4)) == [expected] * 2
    assert torch.equal(state, torch.get_rng_state())
    arguments = "--passes", 4, "--device", "cpu", "--precision", "fp32", "--out", tmp_path / "p.csv"
    assert run("stypath-predict", folder, cohort, tmp_path / "missing.png", *arguments).exit_code == 3
    found = {row["path"]: row for row in rows_of(tmp_path / "p.csv")}
    assert len(found) == 24
    assert float(found[str(case.sample.path)]["p_dark"]) == pytest.approx(expected.probabilities["dark"])
    assert "already exists" in run("stypath-predict", folder, cohort, *arguments).stderr


def test_an_interrupted_experiment_trains_only_what_is_left(cohort, done, options, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        virtstain.stypath_eval(cohort, tmp_path / "out", options, progress=stop_at("Training", 0.34))
    assert not (tmp_path / "out").exists()
    fit, fitted = running.fit, []
    monkeypatch.setattr(running, "fit", lambda *arguments: fitted.append(1) or fit(*arguments))
    for _ in range(2):
        assert virtstain.stypath_eval(cohort, tmp_path / "out", options).summary == done.summary
        assert len(fitted) == 8
    assert contents(tmp_path / "out") == contents(done.folder)


def test_the_command_reports_disagreements_and_keeps_names_as_text(tmp_path, vgg_file, densenet_file):
    labels = '<b id="x">é', "=1+1"
    data = write_images(tmp_path / "data", [f"{label}/<i>'{n}.png" for label in labels for n in range(10)])
    write_images(data, ["test/own.png"])
    arguments = (
        *("stypath-eval", data, "--out", tmp_path / "out", "--folds", 2, "--counts", "9; 2", "--size", 32),
        *("--epochs", 8, "--learning-rate", 0.02, "--iterations", 3, "--passes", 2),
        *("--backbone", vgg_file, "--classifier-weights", densenet_file),
    )
    refused = run(*arguments)
    assert (refused.exit_code, "--split-by-image" in refused.stderr) == (2, True)
    summary = json.loads(run(*arguments, "--split-by-image", "--json").stdout)
    assert (list(summary["arms"]), summary["images"]) == (
        ["none", "stain-jitter", "stypath-2", "stypath-9"],
        20,
    )
    assert "stypath-9" in run(*arguments, "--split-by-image").stdout
    page = lxml.html.fromstring((tmp_path / "out/report.html").read_text("utf-8"))
    assert not page.xpath("//b | //i")
    assert all(text in page.text_content() for text in (*labels, "Folds are by image", "were not used"))
    predictions = rows_of(tmp_path / "out/predictions.csv")
    right = {
        a: {p["path"] for p in predictions if p["arm"] == a and p["label"] == p["predicted"]}
        for a in summary["arms"]
    }
    shown = sum(min(len(right[a] - right[b]), 5) for a, b in (("none", "stypath-9"), ("stypath-9", "none")))
    assert len(page.xpath("//img[starts-with(@alt, 'Grad-CAM')]")) == 3 * shown > 0
    assert not any(cell.startswith("=") for row in predictions for cell in row.values())


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (["a,1", "a,2", "a,3"], "fewer than two classes"),
        (["a,1", "a,2", "b,1", "b,2"], "Lower --folds"),
        (["a,1", "a,2", "a,3", "b,3", "b,3"], "class b has only one patient"),
    ],
)
def test_a_design_that_cannot_work_is_refused_before_any_work(tmp_path, options, rows, words):
    table = tmp_path / "labels.csv"
    table.write_text("path,label,patient\n" + "\n".join(f"x/{n}.png,{row}" for n, row in enumerate(rows)))
    with pytest.raises(VirtstainError, match=words):
        virtstain.stypath_eval(table, tmp_path / "out", options)
    assert list(tmp_path.iterdir()) == [table]


def test_a_missing_extra_is_named_before_any_weights_are_sought(cohort, options, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(VirtstainError, match="classify"):
        virtstain.stypath_eval(cohort, tmp_path / "out", replace(options, backbone="missing.pth"))


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA"))],
)
def test_classifiers_learn_in_mixed_precision(cohort, options, tmp_path, device):
    mixed = replace(options, device=device, precision="bf16", folds=2, counts=(1,), epochs=20)
    arms = virtstain.stypath_eval(cohort, tmp_path / "out", mixed).summary["arms"]
    assert np.mean([arm["accuracy"]["mean"] for arm in arms.values()]) > 0.75
