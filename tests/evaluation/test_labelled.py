import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, recall_score, roc_auc_score

import virtstain
from tests.cohort.cohorts import table
from tests.helpers import run, run_infer, write_outlines, write_png, write_tiff
from virtstain import Box
from virtstain.errors import SlideError
from virtstain.metrics.segmentation import LabelCounts

BROWN, BLUE = (170, 109, 79), (170, 175, 215)


@given(st.integers(0, 1000))
def test_the_scores_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random(500) < 0.3
    amounts = (rng.normal(0.1 + 0.2 * truth, 0.15).clip(0)).astype(np.float32)
    counts, marked = (
        LabelCounts.of(amounts[:200], truth[:200]) + LabelCounts.of(amounts[200:], truth[200:]),
        amounts > 0.2,
    )
    expected = (
        roc_auc_score(truth, amounts),
        f1_score(truth, marked),
        recall_score(truth, marked),
        recall_score(~truth, ~marked),
    )
    assert list(counts.scores().values()) == pytest.approx(expected, abs=2e-3)
    assert counts.marking_everything().scores() == pytest.approx(
        {"auc": 0.5, "dice": f1_score(truth, np.ones(500)), "sensitivity": 1, "specificity": 0}
    )


@pytest.fixture
def striped(tmp_path):
    """Brown up to column 160, blue up to 400, then glass. Labels are positive from 80 to 200."""
    pixels, codes = np.full((300, 520, 3), 243, np.uint8), np.zeros((300, 520), np.uint8)
    pixels[:, :160], pixels[:, 160:400] = BROWN, BLUE
    codes[:, 80:200], codes[:, 440:], codes[200:] = 1, 1, 255
    return write_png(tmp_path / "virtual.png", pixels), write_png(tmp_path / "labels.png", codes)


def test_a_mask_and_its_outlines_give_the_scores_worked_out_by_hand(striped, tmp_path):
    virtual, mask = striped
    drawn = write_outlines(
        tmp_path / "a.geojson", ("Stroma", Box(0, 0, 400, 200)), ("Tumor", Box(80, 0, 120, 200))
    )
    for labels in (mask, drawn):
        summary = json.loads(run("eval", "--virtual", virtual, "--labels", labels, "--json").stdout)
        found = [summary[name] for name in ("sensitivity", "specificity", "dice", "auc")]
        assert found == pytest.approx([2 / 3, 200 / 280, 160 / 280, (2 / 3 + 200 / 280) / 2], abs=0.025)
        assert summary["marking_everything"]["dice"] == pytest.approx(240 / 520, abs=0.015)


def test_with_the_source_blank_tissue_counts_as_missed(striped, tmp_path):
    blank = np.full((300, 520, 3), 243, np.uint8)
    blank[:, :160] = BROWN
    summary = virtstain.evaluate_labels(striped[1], write_png(tmp_path / "b.png", blank), striped[0]).summary
    assert summary["sensitivity"] == pytest.approx(2 / 3, abs=0.01)
    assert summary["warnings"] == []


def test_labels_are_in_the_sources_frame_whatever_the_region_and_scale(tmp_path):
    specimen = virtstain.Specimen(1800, 1400, mpp=0.5, dense=True)
    source = write_tiff(tmp_path / "he.tif", specimen.render(specimen.bounds), 0.5)
    virtual = run_infer(
        source, tmp_path / "v.tif", None, region=Box(500, 300, 1100, 900), precision=None
    ).output
    truth = specimen.marker(specimen.bounds)
    right, turned = (write_png(tmp_path / f"{n}.png", 255 * m) for n, m in enumerate((truth, truth[::-1])))
    for given_source in (None, source):
        assert virtstain.evaluate_labels(right, virtual, given_source).summary["dice"] > 0.92
    summary = virtstain.evaluate_labels(turned, virtual).summary
    assert summary["dice"] < 0.6
    assert "255 is taken as the marker" in summary["warnings"][0]


def test_a_table_pools_slides_and_reports_the_one_that_fails(striped, tmp_path):
    write_png(tmp_path / "none.png", np.zeros((300, 520)))
    write_png(tmp_path / "small.png", np.ones((30, 50)))
    rows = [
        "slide;Labels;Virtual;patient",
        "<b>;labels.png;virtual.png;P",
        "n;none.png;virtual.png;p",
        "s;small.png;virtual.png;Q",
    ]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    done = run("eval", "--pairs", tmp_path / "t.csv", "--out", tmp_path / "report")
    assert (done.exit_code, "marking everything" in done.stdout, "50 x 30 px" in done.stderr) == (
        3,
        True,
        True,
    )
    summary = json.loads((tmp_path / "report/summary.json").read_text())
    assert (list(summary["patients"]), list(summary["failed"])) == (["P"], ["s"])
    assert summary["specificity"] == pytest.approx(
        (200 * 200 + 240 * 300) / (280 * 200 + 400 * 300), abs=0.01
    )
    assert (table(tmp_path / "report/slides.csv")["n"]["dice"], summary["slides"]["n"]["virtual"]["auc"]) == (
        "",
        None,
    )
    assert "<h3>&lt;b&gt;</h3>" in (tmp_path / "report/report.html").read_text()
    assert run("eval", "--pairs", tmp_path / "t.csv", "--out", tmp_path / "report").exit_code == 1


def test_folders_pair_by_name(striped, tmp_path):
    for folder, path in zip(("v", "l"), striped, strict=True):
        (tmp_path / folder).mkdir()
        path.rename(tmp_path / folder / "A.png")
    (tmp_path / "v/b.png").write_bytes((tmp_path / "v/A.png").read_bytes())
    write_outlines(tmp_path / "l/B.geojson", ("Positive", Box(0, 0, 100, 100)))
    slides = virtstain.evaluate_labels(tmp_path / "l", tmp_path / "v").summary["slides"]
    assert [round(own["v"]["sensitivity"], 2) for own in slides.values()] == [0.67, 1]


def test_labels_on_glass_are_refused(striped, tmp_path):
    mostly = write_outlines(
        tmp_path / "b.json", ("Tumor", Box(390, 20, 120, 60)), ("Stroma", Box(0, 0, 99, 99))
    )
    with pytest.raises(SlideError, match="lies on glass"):
        virtstain.evaluate_labels(mostly, striped[0])
    with pytest.raises(SlideError, match="lies on glass"):
        virtstain.evaluate_labels(
            write_outlines(tmp_path / "a.json", ("Tumor", Box(430, 20, 60, 60))), striped[0]
        )
    assert run("eval", "--virtual", striped[0], "--labels", striped[1], "--real", striped[0]).exit_code == 2
