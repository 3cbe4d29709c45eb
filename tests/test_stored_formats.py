"""Files that earlier releases wrote. They are never regenerated: a new format version adds a folder."""

from pathlib import Path

import numpy as np
import pytest

import virtstain
from tests.helpers import read_all, stain, worst

V1 = Path(__file__).parent / "stored/v1"


@pytest.mark.parametrize("name", ["virtual.ome.tiff", "virtual.png"])
def test_a_version_1_model_still_makes_its_version_1_slide(tmp_path, name):
    assert worst(stain(V1 / "source.png", tmp_path / "a.png", V1 / "model"), read_all(V1 / name)) <= 1
    record = virtstain.open_slide(V1 / name).provenance
    assert (record.mpp, record.model.name) == (1, "model")
    assert record.source.fingerprint == virtstain.open_slide(V1 / "source.png").fingerprint


def test_a_version_1_transform():
    moved = virtstain.load_transform(V1 / "transform.json").to_fixed([[150, 120], [100, 90]])
    assert moved == pytest.approx(np.array([[146.981, 118.673], [95.936, 95.108]]), abs=0.01)
