import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

import virtstain
from tests.helpers import run, tissue, worst, write_tiff
from virtstain.errors import OutputError
from virtstain.nets.pixels import to_input, to_pixels
from virtstain.training.sensitivity import CHANGES

PILLOW = {
    "contrast": ImageEnhance.Contrast,
    "brightness": ImageEnhance.Brightness,
    "colour": ImageEnhance.Color,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("factor", [0.5, 1.25])
def test_changes_are_pillows(change, factor):
    pixels = tissue(70, 50)
    ours = to_pixels(CHANGES[change](to_input(torch.from_numpy(pixels)[None]), factor))[0].numpy()
    assert worst(ours, np.asarray(PILLOW[change](Image.fromarray(pixels)).enhance(factor))) <= 1


@pytest.mark.parametrize("norm", ["fixed", "instance"])
def test_the_error_is_the_mse_between_embeddings(tiny, tmp_path, norm):
    pixels = tissue(64, 64)
    options = virtstain.SensitivityOptions(tiles=2, factors=(0.6, 1), device="cpu")
    result = virtstain.sensitivity(tiny[norm], write_tiff(tmp_path / "a.tif", pixels), options=options)
    encode, x = virtstain.load_model(tiny[norm]).generator.encode, to_input(torch.from_numpy(pixels)[None])
    assert (len(result.responses), result.tile_size) == (6, 64)
    for response in result.responses:
        mse = float((encode(CHANGES[response.change](x, response.factor)) - encode(x)).square().mean())
        assert response.mse == pytest.approx(mse, rel=0.01, abs=1e-8)
        assert response.relative_mse == pytest.approx(
            mse / float(encode(x).var((2, 3)).mean()), rel=0.02, abs=1e-7
        )


def test_the_command_compares_models_in_a_table_and_plots(tiny, small_slide, tmp_path):
    models = "--model", tiny["fixed"], tiny["instance"], "--model", "he-ck7-fast"
    options = "--out", tmp_path, "--tiles", 3, "--tile-size", 64, "--json"
    done = run("sensitivity", *models, "--slides", small_slide, *options)
    rows = list(csv.DictReader((tmp_path / "sensitivity.csv").read_text().splitlines()))
    assert {row["model"] for row in rows} == {"fixed", "instance", "he-ck7-fast"}
    assert [float(row["mse"]) for row in rows] == pytest.approx(
        [r["mse"] for r in json.loads(done.stdout)["responses"]]
    )
    assert len(rows) == 3 * 3 * 6
    assert np.asarray(Image.open(tmp_path / "sensitivity.png")).std() > 10
    with pytest.raises(OutputError, match="already exists"):
        virtstain.sensitivity(tiny["fixed"], small_slide, tmp_path)
