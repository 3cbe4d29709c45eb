import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.reference import pyrtools_cw_ssim
from tests.helpers import load, tissue
from virtstain import cw_ssim
from virtstain.errors import UsageError

PIXELS = tissue(420, 300)


def test_every_golden_value(shared):
    folder = shared / "golden/cwssim"
    for case in json.loads((folder / "values.json").read_text())["cases"].values():
        for key, expected in case["values"].items():
            parameters = [int(word[1:]) for word in key.split("_")[1:]]
            score = cw_ssim(load(folder / case["a"]), load(folder / case["b"]), *parameters)
            assert score == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("levels", "orientations"), [(2, 4), (4, 8), (5, 16)])
def test_a_full_steerable_pyramid_gives_the_same(levels, orientations):
    a, b = PIXELS[:256, :384, 1], PIXELS[9:265, 14:398, 0]
    assert cw_ssim(a, b, levels, orientations) == pytest.approx(
        pyrtools_cw_ssim(a, b, levels, orientations), abs=1e-5
    )


@given(st.integers(28, 200), st.integers(28, 200), st.integers(1, 3), st.integers(1, 16), st.floats(0.1, 3))
def test_it_is_symmetric_bounded_and_follows_gain(height, width, levels, orientations, gain):
    a, b = PIXELS[:height, :width, 1], PIXELS[-height:, -width:, 1]
    assert 0 < cw_ssim(a, b, levels, orientations) == pytest.approx(cw_ssim(b, a, levels, orientations))
    assert cw_ssim(a, a * gain, levels, orientations) == pytest.approx(2 * gain / (1 + gain**2))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_batch_gives_each_pairs_score(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    a, b = (np.stack([PIXELS[y : y + 230, x : x + 250] for y in (0, 30, 60)]) for x in (0, 40))
    singly = [cw_ssim(*images) for images in zip(a, b, strict=True)]
    assert cw_ssim(torch.tensor(a), torch.tensor(b), device=device) == pytest.approx(singly)


def test_blank_scores_nothing_against_tissue_and_is_undefined_against_blank():
    blank = np.full_like(PIXELS, 240)
    assert cw_ssim(PIXELS, blank) < 1e-9
    assert np.isnan(cw_ssim(blank, blank))


def test_impossible_parameters_are_refused():
    with pytest.raises(UsageError, match="1 to 4 levels"):
        cw_ssim(PIXELS[:64], PIXELS[:64])
    with pytest.raises(UsageError, match="one shape"):
        cw_ssim(PIXELS, PIXELS[1:])
