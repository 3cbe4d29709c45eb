"""What he-panck makes of generated tissue, and of real slides where the test data is there."""

import cv2
import numpy as np
import pytest
from scipy import ndimage

import virtstain
from benchmarks.marker import CMU, OUTLINES
from tests.helpers import load, run_infer, tissue, write_png, write_tiff
from virtstain import Box
from virtstain.metrics.markers import Unmixer
from virtstain.modelstore.card import builtin_models
from virtstain.slides.provenance import CHROMOGENS

UNMIX = Unmixer([CHROMOGENS["dab"]])


def stained(pixels, folder, mpp=1.05, **options):
    folder.mkdir(exist_ok=True)
    result = run_infer(
        write_tiff(folder / "he.tif", pixels, mpp), folder / "v.tif", None, precision=None, **options
    )
    return result, load(result.output)


def test_the_model_is_small_and_says_what_it_learnt_from():
    folder, card = builtin_models()["he-panck"], virtstain.load_model().card
    assert (card.name, card.mpp, card.architecture.family) == ("he-panck", 1, "marker")
    assert (folder / "weights.safetensors").stat().st_size < 15e6
    assert "never saw a real pan-cytokeratin pair" in card.training_data.description
    assert "single cells" in " ".join(card.limits)
    assert "Pathology Atlas" in (folder / "NOTICE").read_text()


def test_the_quick_starts_nests_are_brown_and_the_rest_is_clear(tmp_path):
    specimen = virtstain.Specimen()
    pixels, nests = specimen.render(specimen.bounds), specimen.marker(specimen.bounds)
    result, virtual = stained(pixels, tmp_path)
    assert (result.quality.verdict, result.quality.flags) == ("passed", ())
    scores = virtstain.evaluate_labels(
        write_png(tmp_path / "m.png", nests), result.output, tmp_path / "he.tif"
    ).summary
    assert scores["sensitivity"] > 0.93
    assert scores["specificity"] > 0.97
    far_from_nests = ndimage.distance_transform_edt(~nests[::4, ::4]) > 5
    lymphoid = far_from_nests & (cv2.blur(pixels[..., 0], (25, 25))[::4, ::4] < 216)
    assert lymphoid.sum() > 1000
    assert (UNMIX(virtual, 243)[..., 0][lymphoid] > 0.2).mean() < 0.03


def test_nuclei_stay_blue_in_a_nest_and_no_grid_shows(tmp_path):
    specimen, box = virtstain.Specimen(dense=True), Box(0, 0, 1024, 1024)
    pixels = specimen.render(box)
    virtual = stained(pixels, tmp_path)[1].astype(float)
    inside = ndimage.binary_erosion(specimen.marker(box), iterations=8)
    red = pixels[..., 0]
    nuclei, cytoplasm = (
        (inside & (red < np.quantile(red[inside], 0.1))),
        inside & (np.abs(red - np.quantile(red[inside], 0.7)) < 3),
    )
    blue_over_red = virtual[..., 2] - virtual[..., 0]
    assert np.median(blue_over_red[nuclei]) > 15
    assert np.median(blue_over_red[cytoplasm]) < -40
    # A checkerboard would make the mean colour, or the size of the steps, depend on the place in a square.
    for image in (virtual, np.abs(virtual - np.roll(virtual, 1, 1))):
        assert np.ptp(image.reshape(256, 4, 256, 4, 3).mean((0, 2, 4))) < 0.6


@pytest.mark.parametrize("gain", [0.65, 1.6])
def test_a_pale_or_dark_section_gives_the_same_stain(tmp_path, gain):
    pixels = tissue(640, 640)
    changed = (250 * (pixels / 250) ** gain).astype(np.uint8)
    usual, found = (stained(image, tmp_path / name)[1] for name, image in (("a", pixels), ("b", changed)))
    assert abs(found.mean() - usual.mean()) < 0.3 * abs(changed.mean() - pixels.mean())
    a, b = (UNMIX(image, 243) > 0.2 for image in (usual, found))
    assert 2 * (a & b).sum() / (a.sum() + b.sum()) > 0.93


@pytest.mark.parametrize("colour", [(10, 10, 10), (25, 125, 85), (30, 60, 160), (95, 60, 30)])
def test_ink_and_pigment_become_neither_marker_nor_nuclei(tmp_path, colour):
    pixels, ink = tissue(512, 512), np.zeros((512, 512), np.uint8)
    cv2.line(ink, (40, 60), (470, 420), 1, 40)
    virtual = stained(np.where(ink[..., None], np.uint8(colour), pixels), tmp_path)[1]
    assert np.quantile(virtual[ndimage.binary_erosion(ink, iterations=6)].min(1), 0.1) > 205


def test_the_cut_edge_of_stroma_is_not_taken_for_a_lining(tmp_path):
    specimen = virtstain.Specimen(1024, 1024, dense=True)
    pixels, is_glass = specimen.render(specimen.bounds), np.zeros((1024, 1024), np.uint8)
    for x, y in np.ndindex(4, 4):
        cv2.circle(is_glass, (128 + 256 * x, 128 + 256 * y), 70, 1, -1)
    virtual = stained(np.where(is_glass[..., None], np.uint8(250), pixels), tmp_path)[1]
    depth, from_nests = (
        ndimage.distance_transform_edt(~m)[2::4, 2::4]
        for m in (is_glass > 0, specimen.marker(specimen.bounds))
    )
    rim = (depth > 0) & (depth < 12) & (from_nests > 16)
    assert (UNMIX(virtual, 243)[..., 0][rim] > 0.2).mean() < 0.05


def test_what_the_model_cannot_do_is_flagged_by_its_cause(tmp_path):
    specimen, box = virtstain.Specimen(dense=True, chromogen="dab"), Box(0, 0, 1536, 1536)
    pixels = specimen.render(box)
    for name, image, mpp, flags in (
        ("ihc", specimen.render(box, "ihc")[:640, :640], 1, {"other-stain"}),
        ("blur", cv2.GaussianBlur(pixels[:640, :640], (0, 0), 4), 1, {"blurred", "wrong-scale"}),
        ("large", pixels[:160, :160], 4, {"blurred", "wrong-scale"}),
        ("small", pixels, 0.25, {"wrong-scale"}),
    ):
        quality = stained(np.ascontiguousarray(image), tmp_path / name, mpp)[0].quality
        assert (quality.verdict, bool(flags & set(quality.flags))) == ("flagged", True), name
        assert np.nanmean(quality.map.ratios() > 1) > 0.25


def test_another_laboratorys_skin(shared, tmp_path):
    result = virtstain.infer(shared / "data" / CMU, tmp_path / "v.ome.tiff")
    scores = virtstain.evaluate_labels(OUTLINES, result.output, shared / "data" / CMU).summary
    assert result.quality.verdict == "passed"
    assert (
        scores["sensitivity"] >= 0.75
    )  # it misses flattened epidermis; the benchmark holds the target of 0.9
    assert scores["specificity"] >= 0.97


def test_real_lymph_nodes_stay_clear_and_their_ihc_is_flagged(shared, tmp_path):
    options = virtstain.InferOptions(slide_mpp=1, preview=False)
    (nodes,) = virtstain.infer_cohort([shared / "data/sections/node-he.jpg"], tmp_path / "he", options).slides
    assert nodes.areas.share("DAB") < 0.02
    assert nodes.quality.flags == ()
    assert (
        "other-stain"
        in virtstain.infer(shared / "data/slides/OS-2-ndpi.ome.tif", tmp_path / "a.tif").quality.flags
    )
