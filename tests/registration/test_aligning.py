import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import virtstain
from benchmarks.registration import LANDMARK_TARGETS, landmark_error, turned, unrelated_lift
from tests.helpers import load, write_tiff
from virtstain import RegisterOptions, Specimen
from virtstain.errors import RegistrationError
from virtstain.registration.annotations import Shapes
from virtstain.registration.transform import LEFT_OUT
from virtstain.registration.warp import Scaling, Warp, apply, lattice

IN_TISSUE = lattice((420, 320), 70, (7, 9)).reshape(-1, 2)


def errors(transform, fixed_points, moving_points):
    return np.linalg.norm(transform.to_fixed(moving_points) - fixed_points, axis=1)


def test_a_known_deformation_is_recovered_without_folds(pair):
    assert np.median(errors(pair.transform, IN_TISSUE, pair.specimen.to_he(IN_TISSUE))) < 2
    assert all(warp.least_area() > 0.3 for warp in pair.transform.warps)
    summary = pair.transform.summary()
    assert (summary["mirrored"], summary["rotation_degrees"]) == (False, pytest.approx(-25, abs=3))
    assert summary["fixed_matched_share"] > 0.97


@pytest.mark.parametrize(("degrees", "mirror", "scale"), [(93, False, 1), (201, True, 0.6), (318, True, 1.7)])
def test_any_rotation_mirroring_and_pixel_size(pair, tmp_path, degrees, mirror, scale):
    pixels, matrix = turned(load(pair.he), degrees, mirror, scale)
    Image.fromarray(pixels).save(tmp_path / "he.jpg", quality=90)
    found = virtstain.register(pair.ihc, tmp_path / "he.jpg", options=RegisterOptions(moving_mpp=2 / scale))
    assert np.median(errors(found.transform, IN_TISSUE, apply(matrix, pair.specimen.to_he(IN_TISSUE)))) < 2.5
    assert found.transform.summary()["mirrored"] == mirror


def mounted(tmp_path, stain, places):
    """Fragments, by seed, each turned and put somewhere. Also returns each one's map onto the slide."""
    slide, maps = np.full((1500, 1500, 3), 255, np.uint8), {}
    for seed, (degrees, x, y) in places.items():
        specimen = Specimen(640, 520, mpp=4, seed=seed, rotation=0, bend=0)
        maps[seed] = cv2.getRotationMatrix2D((320, 260), degrees, 1) + np.array(((0, 0, x), (0, 0, y)))
        pixels = specimen.render(specimen.bounds, stain)
        slide = np.minimum(
            slide, cv2.warpAffine(pixels, maps[seed], (1500, 1500), borderMode=cv2.BORDER_REPLICATE)
        )
    return write_tiff(tmp_path / f"{stain}.tif", slide, mpp=4), maps


def test_fragments_are_matched_one_by_one_and_control_tissue_is_left_out(tmp_path):
    ihc, on_ihc = mounted(
        tmp_path, "ihc", {1: (0, 60, 100), 2: (10, 780, 130), 3: (0, 80, 850), 9: (0, 800, 850)}
    )
    he, on_he = mounted(tmp_path, "he", {1: (140, 800, 820), 2: (-70, 90, 130), 3: (25, 760, 120)})
    transform, inside = virtstain.register(ihc, he).transform, lattice((220, 180), 40, (5, 6)).reshape(-1, 2)
    for seed in on_he:
        assert np.median(errors(transform, apply(on_ihc[seed], inside), apply(on_he[seed], inside))) < 2.5
    assert (transform.fixed.label_at(apply(on_ihc[9], inside)) == LEFT_OUT).all()
    assert transform.fixed.matched_share == pytest.approx(0.75, abs=0.07)
    line = {"type": "LineString", "coordinates": [apply(on_he[seed], inside[0]).tolist() for seed in (2, 3)]}
    (tmp_path / "a.json").write_text(json.dumps(line))
    (warning,) = Shapes(tmp_path / "a.json").write(tmp_path / "b.json", transform.to_fixed)
    assert "moved apart" in warning


def test_a_torn_off_part_is_found_where_it_went(tmp_path):
    specimen = Specimen(1500, 900, mpp=3, rotation=0, bend=0, dense=True)
    he = specimen.render(specimen.bounds)
    he[:, 900:] = he[::-1, :899:-1].copy()
    ihc = write_tiff(tmp_path / "ihc.tif", specimen.render(specimen.bounds, "ihc"), mpp=3)
    transform = virtstain.register(ihc, write_tiff(tmp_path / "he.tif", he, mpp=3)).transform
    left, right = (lattice((x, 200), 60, (8, 5)).reshape(-1, 2) for x in (200, 1100))
    assert np.median(errors(transform, left, left)) < 2.5
    assert np.median(errors(transform, right, (2400, 900) - right)) < 2.5


@pytest.mark.parametrize("seed", [1, 2])
def test_unrelated_slides_are_refused_and_nothing_is_written(pair, tmp_path, seed):
    other = Specimen(1400, 1100, mpp=2, seed=seed)
    slide = write_tiff(tmp_path / "other.tif", other.render(other.bounds), mpp=2)
    with pytest.raises(RegistrationError, match="do not match"):
        virtstain.register(pair.ihc, slide, tmp_path / "t.json")
    assert list(tmp_path.iterdir()) == [slide]


def test_a_blank_slide_is_refused(pair, tmp_path):
    with pytest.raises(RegistrationError, match="no tissue"):
        virtstain.register(pair.ihc, write_tiff(tmp_path / "a.tif", np.full((300, 300, 3), 240, np.uint8)))


def test_the_warp_does_not_forge_scores(tmp_path):
    assert unrelated_lift(tmp_path, side=3072, pairs=2) <= 0.01


@given(st.integers(0, 999), st.floats(0, 7), st.sampled_from([1, -1]), st.floats(0.3, 4))
def test_a_warp_inverts_and_keeps_its_meaning_in_other_coordinates(seed, angle, mirror, scale):
    rng = np.random.default_rng(seed)
    affine = np.array(
        ((mirror * np.cos(angle), -np.sin(angle), 90), (mirror * np.sin(angle), np.cos(angle), -40))
    )
    warp, points = (
        Warp(affine, Scaling(5, -9, 30), rng.uniform(-5, 5, (6, 8, 2))),
        rng.uniform(-99, 400, (50, 2)),
    )
    assert warp.invert(warp(points)) == pytest.approx(points, abs=0.01)
    source, target = Scaling(3, 7, scale), Scaling(-20, 11, 0.5)
    assert warp.between(source, target)(source(points)) == pytest.approx(target(warp(points)))


@pytest.mark.parametrize("fixed", LANDMARK_TARGETS)
def test_experts_landmarks(shared, fixed):
    assert landmark_error(shared / "data/landmarks", fixed) <= LANDMARK_TARGETS[fixed]


def test_the_pancreas_sections(shared):
    folder = shared / "data/sections"
    transform = virtstain.register(folder / "pancreas-ck7-p40.tif", folder / "pancreas-he.svs").transform
    matches = np.loadtxt(folder / "pancreas-matches.csv", delimiter=",", skiprows=1, usecols=range(4))
    assert np.median(errors(transform, matches[:, 2:], matches[:, :2])) * 1.011 < 100


def test_the_biopsys_fragments_are_matched_and_the_node_is_not_its_partner(shared):
    folder, options = shared / "data/sections", RegisterOptions(slide_mpp=1.011)
    found = virtstain.register(folder / "biopsy-chromogranin.jpg", folder / "biopsy-he.jpg", options=options)
    assert len(found.transform.warps) > 2
    assert found.transform.fixed.matched_share > 0.95
    with pytest.raises(RegistrationError, match="do not match"):
        virtstain.register(folder / "biopsy-chromogranin.jpg", folder / "node-he.jpg", options=options)
