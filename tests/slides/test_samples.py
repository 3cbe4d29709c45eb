import cv2
import numpy as np

from tests.helpers import psnr, read_all
from virtstain import Box, Specimen, write_sample


def test_a_sample_is_the_same_however_it_is_cut_and_differs_by_seed(tmp_path):
    specimen = Specimen(701, 555, seed=3)
    written = read_all(write_sample(tmp_path / "a.png", specimen))
    assert psnr(written, specimen.render(specimen.bounds)) > 50
    assert psnr(written, Specimen(701, 555, seed=4).render(specimen.bounds)) < 30


def test_the_ihc_section_shows_the_marker_where_the_deformation_says():
    specimen = Specimen(1200, 900, rotation=40, bend=0.03)
    box = specimen.bounds
    red, green, _ = np.moveaxis(specimen.render(box, "ihc").astype(int), 2, 0)
    where = specimen.to_he(np.dstack(np.meshgrid(np.arange(1200), np.arange(900))) + 0.5) - 0.5
    expected = cv2.remap(
        specimen.marker(box).astype(np.uint8), where.astype(np.float32), None, cv2.INTER_NEAREST
    )
    shown = red - green > 25
    assert 2 * (shown & (expected > 0)).sum() / (shown.sum() + expected.sum()) > 0.93


def test_far_corners_of_a_huge_sample_are_tissue_too():
    pixels = Specimen(1_000_000, 100_000, dense=True).render(Box(999_000, 99_000, 300, 300))
    assert pixels[..., 1].mean() < 220
    assert np.abs(np.diff(pixels.astype(int), axis=0)).mean() > 2
