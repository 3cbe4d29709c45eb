"""Each way for a virtual stain to be wrong is caught by some score."""

from functools import cache

import cv2
import numpy as np
import pytest

import virtstain
from benchmarks.registration import turned
from tests.helpers import run_infer, write_tiff
from virtstain import Box, EvalOptions, Specimen
from virtstain.errors import RegistrationError, SlideError
from virtstain.evaluation.cases import CONTROL
from virtstain.registration.storage import save_transform
from virtstain.registration.transform import Transform
from virtstain.registration.warp import Scaling, Warp, lattice

ALIGNED = EvalOptions(register=False, chromogens=("red",))
SPECIMEN = Specimen(2048, 1024, rotation=0, bend=0)
section = cache(lambda stain="ihc": SPECIMEN.render(SPECIMEN.bounds, stain))


def score(tmp_path, virtual, real=None, source=None, options=ALIGNED):
    images = {"real": section() if real is None else real, "virtual": virtual, "source": source}
    paths = [None if p is None else write_tiff(tmp_path / f"{name}.tif", p) for name, p in images.items()]
    return virtstain.evaluate(*paths, options).summary


def without_marker(pixels):
    """The same brightness, in the counterstain's hue."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None] / 242
    return (242 * grey ** np.array((1.05, 1.05, 0.6))).clip(0, 255).astype(np.uint8)


def test_a_perfect_stain_has_perfect_scores_and_no_findings(tmp_path):
    summary = score(tmp_path, section())
    assert (summary["fields"], summary["findings"]) == (2, {})
    assert summary["cwssim"] == pytest.approx({"mean": 1, "median": 1, "std": 0})
    assert 0.2 < summary["chance"]["mean"] < 0.5
    red = summary["markers"]["red"]
    assert (red["dice"], red["correlation"], summary["detail_2px"]) == pytest.approx((1, 1, 1))
    truth = SPECIMEN.marker(SPECIMEN.bounds).sum() / (section().min(2) < 238).sum()
    assert red["real_area"] == pytest.approx(truth, rel=0.15)


@pytest.mark.parametrize(
    ("spoil", "finding"),
    [
        (np.invert, "inverted"),
        (np.invert, "glass"),
        (without_marker, "red missing"),
        (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 3), "blurred"),
    ],
)
def test_faults_that_cw_ssim_misses_are_caught(tmp_path, spoil, finding):
    summary = score(tmp_path, spoil(section()))
    assert summary["cwssim"]["mean"] > 0.95
    assert finding in summary["findings"]


def test_tile_statistics_are_caught_by_the_seam_score(tmp_path):
    slide = write_tiff(tmp_path / "he.tif", section("he")[:, :1024])
    modes = [
        run_infer(slide, tmp_path / f"{s}.tif", "he-ck7", statistics=s, compression="jpeg")
        for s in ("tile", "model")
    ]
    real = write_tiff(tmp_path / "real.tif", section()[:, :1024])
    models = virtstain.evaluate(real, [mode.output for mode in modes], slide, ALIGNED).summary["models"]
    assert "seams" in models["tile"]["findings"]
    assert "seams" not in models["model"]["findings"]
    assert models["model"]["nuclei_kept"] > 0.9
    assert models["model"]["markers"]["red"]["correlation"] > 0.7


def test_a_misplaced_marker_and_other_nuclei_are_caught(tmp_path):
    other = Specimen(2048, 1024, seed=5, rotation=0, bend=0).render(SPECIMEN.bounds, "ihc")
    summary = score(tmp_path, other, source=section("he"))
    assert {"red misplaced", "control", "nuclei lost", "nuclei invented"} <= summary["findings"].keys()


def test_a_blank_virtual_field_over_tissue_scores_zero(tmp_path):
    assert score(tmp_path, np.full_like(section(), 242))["cwssim"]["mean"] < 1e-6


def test_a_small_image_is_scored_with_the_parameters_that_fit(tmp_path):
    real, virtual = section()[400:500, 900:1033], section()[402:502, 901:1034]
    summary = score(tmp_path, virtual, real)
    assert (summary["parameters"]["levels"], summary["parameters"]["field_px"]) == ([5], [[133, 100]])
    assert summary["cwssim"]["mean"] == pytest.approx(virtstain.cw_ssim(real, virtual, levels=5))
    assert summary["chance"]["mean"] < 0.7


def test_fields_are_chosen_by_the_real_tissue(tmp_path):
    real = section().copy()
    real[:, 1100:] = 242
    assert score(tmp_path, section(), real)["fields"] == 1
    with pytest.raises(SlideError, match="nothing to score"):
        score(tmp_path, section(), np.full_like(real, 242))
    with pytest.raises(SlideError, match="same area"):
        score(tmp_path, section()[:700])


@pytest.fixture(scope="module")
def virtual(pair, tmp_path_factory):
    """A flawless stain of the H&E section's own cut, at half the resolution, with no pixel size."""
    pixels = Specimen(1400, 1100, mpp=2, rotation=0, bend=0).render(Box(0, 0, 1400, 1100), "ihc")
    return write_tiff(
        tmp_path_factory.mktemp("v") / "v.tif",
        cv2.resize(pixels, (700, 550), interpolation=cv2.INTER_AREA),
        None,
    )


def test_the_source_is_registered_and_is_the_control(pair, virtual):
    options = EvalOptions(field_size=256, chromogens=("red",))
    evaluation = virtstain.evaluate(pair.ihc, virtual, pair.he, options)
    summary = evaluation.summary
    assert evaluation.models == ["v", CONTROL]
    assert evaluation.slides[0].transform.moving.frame.width == 1400
    assert summary["parameters"]["mpp"] == [4]
    assert summary["cwssim"]["mean"] > 0.95 > summary["source"]["cwssim"]["mean"] > summary["chance"]["mean"]
    assert summary["markers"]["red"]["dice"] > 0.9


def test_unrelated_slides_are_not_scored(pair, tmp_path):
    with pytest.raises(RegistrationError, match="do not match"):
        virtstain.evaluate(
            pair.ihc, write_tiff(tmp_path / "a.tif", Specimen(seed=7).render(Box(900, 500, 900, 900)), mpp=2)
        )


def test_distorted_fields_are_left_out_and_counted(pair, tmp_path):
    warp = pair.transform.warps[0]
    nodes = lattice((0, 0), 50, (23, 29))
    stretched = nodes + np.stack((0.6 * (nodes[..., 0].clip(700, 1100) - 700), 0 * nodes[..., 1]), -1)
    bent = Warp.through(warp.affine, Scaling(scale=50), warp(stretched))
    save_transform(tmp_path / "t.json", Transform(pair.transform.fixed, pair.transform.moving, (bent,), (9,)))
    summaries = [
        virtstain.evaluate(pair.ihc, pair.he, options=EvalOptions(transform=file, field_size=256)).summary
        for file in (pair.file, tmp_path / "t.json")
    ]
    assert summaries[0]["fields_left_out"] == {}
    assert summaries[1]["fields_left_out"]["distorted"] >= 3
    assert summaries[1]["fields"] < summaries[0]["fields"]


def test_a_virtual_slide_of_another_source_is_refused(pair, tiny, small_slide, tmp_path):
    virtual = run_infer(small_slide, tmp_path / "v.tif", tiny["fixed"]).output
    with pytest.raises(SlideError, match="same scan"):
        virtstain.evaluate(pair.ihc, virtual, pair.he)


def test_infer_then_eval_on_the_pancreas_says_that_it_was_trained_on(shared, tmp_path):
    folder, options = shared / "data/sections", virtstain.InferOptions(region=Box(9728, 7680, 3584, 3584))
    virtual = virtstain.infer(
        folder / "pancreas-he.svs", tmp_path / "v.ome.tiff", options, model="he-ck7"
    ).output
    for source in (None, folder / "pancreas-he.svs"):
        summary = virtstain.evaluate(folder / "pancreas-ck7-p40.tif", virtual, source).summary
        assert summary["cwssim"]["mean"] > summary["chance"]["mean"] + 0.1
        assert (list(summary["markers"]), summary["trained_on"]) == (["red", "DAB"], ["pancreas-ck7-p40"])
        assert "training data" in summary["warnings"][0]


@pytest.mark.parametrize("degrees", [0, 35])
def test_a_real_section_that_covers_only_part_is_scored_on_that_part(tmp_path, degrees):
    real = turned(section()[250:750, 700:1300], degrees, mirror=False)[0]
    summary = score(tmp_path, section(), real, options=EvalOptions())
    assert summary["cwssim"]["mean"] > 0.95
    assert summary["registration"]["real"]["moving_matched_share"] < 0.45


def test_eosin_is_not_taken_for_dab(tmp_path):
    summary = score(tmp_path, section("he"), options=EvalOptions(register=False))
    assert summary["markers"]["DAB"]["virtual_area"] < 0.01


def test_tiles_of_two_sizes_need_their_pixel_sizes(tmp_path):
    paths = [
        write_tiff(tmp_path / f"{n}.tif", section()[400 : 400 + n, 900 : 900 + n], None) for n in (256, 128)
    ]
    with pytest.raises(SlideError, match="pixel sizes"):
        virtstain.evaluate(*paths, options=ALIGNED)
