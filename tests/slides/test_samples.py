import csv

import cv2
import numpy as np
import pytest

from tests.helpers import load, psnr, read_all
from virtstain import Box, Specimen, write_sample, write_study
from virtstain.errors import OutputError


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


def rows(table):
    return list(csv.DictReader(table.read_text().splitlines()))


def test_a_study_pairs_each_patients_sections_and_labels_its_tiles(tmp_path):
    seen = []
    study = write_study(
        tmp_path, Specimen(300, 200, seed=5), 2, compression="deflate", progress=lambda *now: seen.append(now)
    )
    assert seen == sorted(seen)
    assert seen[-1] == (4 * 300 * 200, 4 * 300 * 200)
    first, second = rows(study.pairs)
    specimen = Specimen(300, 200, seed=6)
    assert psnr(load(tmp_path / second["source"]), specimen.render(specimen.bounds)) > 50
    assert psnr(load(tmp_path / second["target"]), specimen.render(specimen.bounds, "ihc")) > 50
    assert psnr(load(tmp_path / first["source"]), load(tmp_path / second["source"])) < 30
    labelled = rows(study.tiles / "labels.csv")
    assert {row["patient"] for row in labelled} == {first["patient"], second["patient"]}
    stroma, tumour = (
        [np.median(load(study.tiles / row["path"])[..., 1]) for row in labelled if row["label"] == label]
        for label in ("stroma", "tumour")
    )
    assert len(stroma) == len(tumour) == 8
    assert max(tumour) < min(stroma)  # nests are darker


def test_a_study_can_be_repeated_but_replaces_no_table_of_the_users(tmp_path):
    table, specimen = tmp_path / "pairs.csv", Specimen(64, 64)
    table.write_text("source,target\nmine.svs,too.svs\n")
    with pytest.raises(OutputError, match=r"pairs\.csv already exists"):
        write_study(tmp_path, specimen, 1)
    assert list(tmp_path.iterdir()) == [table]
    assert "mine.svs" in table.read_text()
    assert write_study(tmp_path, specimen, 1, overwrite=True) == write_study(tmp_path, specimen, 1)
    assert rows(table)[0]["source"] == "he/P1.ome.tiff"
