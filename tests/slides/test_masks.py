import json

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import tissue, write_tiff
from virtstain import Box, open_slide
from virtstain.errors import SlideError
from virtstain.slides.mask import CELL, TissueMask
from virtstain.slides.mask_files import read_mask, write_mask
from virtstain.slides.tissue import find_tissue

PATCH = Box(320, 256, 512, 384)


def found(tmp_path, pixels):
    with open_slide(write_tiff(tmp_path / "a.tif", pixels)) as slide:
        return find_tissue(slide, slide.at(1))


def on_glass(patch, glass=(243, 243, 243)):
    """`patch` is what would be seen on glass of 250."""
    pixels = np.full((1000, 1400, 3), 250.0)
    pixels[PATCH.slices] = patch
    noise = np.random.default_rng(0).normal(0, 1.5, pixels.shape)
    return (pixels * glass / 250 + noise).round().clip(0, 255).astype(np.uint8)


def fat():
    pixels = np.full((*PATCH.shape, 3), 250, np.uint8)
    for x, y in Box(0, 0, 7, 5).points():
        cv2.circle(pixels, (x * 85, y * 96), 55, (235, 205, 225), 2)
    return pixels


def faded(strength):
    return 250 - (250 - tissue(*PATCH.shape[::-1]).astype(float)) * strength


@pytest.mark.parametrize("glass", [(250, 250, 250), (228, 224, 210), (254, 255, 254)])
@pytest.mark.parametrize(
    "patch",
    [faded(1), faded(0.12), fat(), (236, 238, 246), (20, 110, 60)],
    ids=["H&E", "faded", "fat", "IHC", "pen"],
)
def test_tissue_is_kept_and_glass_is_not(tmp_path, patch, glass):
    mask = found(tmp_path, on_glass(patch, glass))
    assert mask.weights(PATCH.grow(-16)) is None
    assert mask.grid.sum() == mask.tissue(PATCH.grow(32)).sum()


@pytest.mark.parametrize("strength", [1, 0.15])
def test_a_crop_that_is_all_tissue_is_all_kept(tmp_path, strength):
    assert found(tmp_path, faded(strength).astype(np.uint8)).grid.all()


def test_white_padding_does_not_make_glass_tissue(tmp_path):
    pixels = on_glass(faded(1), (236, 236, 236))
    pixels[:, 1000:] = pixels[750:] = 255
    assert found(tmp_path, pixels).grid.sum() == PATCH.cells(CELL).area


def test_a_black_background_is_taken_for_fluorescence(tmp_path):
    pixels = np.zeros((500, 500, 3), np.uint8)
    pixels[100:200, 100:300, 0] = tissue(200, 100)[..., 1]
    with pytest.raises(SlideError, match="fluorescence"):
        found(tmp_path, pixels)


def test_real_fat_is_kept(shared):
    with open_slide(shared / "data/sections/node-he.jpg", mpp=1) as slide:
        assert find_tissue(slide, slide.at(1.05)).weights(Box(3100, 1000, 1200, 2000)) is None


@given(st.builds(Box, st.integers(0, 300), st.integers(0, 300), st.integers(1, 200), st.integers(1, 200)))
def test_weights_are_anchored_to_the_slide(box):
    mask = TissueMask((np.random.default_rng(0).random((32, 32)) < 0.004).astype(np.uint8))
    expected, weights = mask.weights(Box(0, 0, 512, 512))[box.slices], mask.weights(box)
    assert (expected == (255 if weights is None else weights)).all()
    reach = np.kron(mask.reach(box), np.ones((CELL, CELL), bool))[box.within(box.align(CELL))]
    assert not expected[~reach].any()


@pytest.fixture
def view(tmp_path):
    return open_slide(write_tiff(tmp_path / "slide.tif", np.zeros((1280, 1920, 3), np.uint8), mpp=0.5)).at(1)


@pytest.mark.parametrize(
    ("name", "mode", "value", "shrink"),
    [("a.png", "L", 255, 1), ("a.PNG", "1", 1, 64), ("a.tif", "I;16", 1, 8), ("a.png", "RGBA", "red", 4)],
)
def test_a_mask_image_may_have_any_scale_and_depth(tmp_path, view, name, mode, value, shrink):
    image = Image.new(mode, (1920 // shrink, 1280 // shrink))
    image.paste(Image.new(mode, (640 // shrink, 320 // shrink), value), (256 // shrink, 128 // shrink))
    image.save(tmp_path / name)
    mask = read_mask(tmp_path / name, view)
    assert mask.grid.sum() == mask.tissue(Box(128, 64, 320, 160)).sum() == 20 * 10
    write_mask(tmp_path / "again.png", mask)
    assert read_mask(tmp_path / "again.png", view).digest == mask.digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_geojson_is_in_level_0_pixels_and_keeps_holes(tmp_path, view, encoding):
    rings = [[[a, a], [b, a], [b, b], [a, b], [a, a]] for a, b in ((200, 1200), (500, 900))]
    geometries = [
        {"type": "Polygon", "coordinates": rings},
        {"type": "Point", "coordinates": [1800, 50]},
        None,
    ]
    features = [{"type": "Feature", "geometry": geometry} for geometry in geometries]
    (tmp_path / "a.GeoJSON").write_text(json.dumps({"features": features}), encoding)
    mask = read_mask(tmp_path / "a.GeoJSON", view)
    assert mask.tissue(Box(110, 110, 480, 120)).all()
    assert not mask.tissue(Box(280, 280, 140, 140)).any()
    assert not mask.tissue(Box(630, 0, 330, 640)).any()


def test_masks_that_cannot_be_meant_are_refused(tmp_path, view):
    Image.new("L", (100, 100), 255).save(tmp_path / "square.png")
    Image.new("L", (300, 200)).save(tmp_path / "empty.png")
    (tmp_path / "a.json").write_text('{"type": "Polygon", "coordinates": [[1, 2]]}')
    causes = {"square.png": "shape", "empty.png": "marks nothing", "a.json": "not valid", "no.png": "No such"}
    for name, cause in causes.items():
        with pytest.raises(SlideError, match=cause):
            read_mask(tmp_path / name, view)


def test_boolean_and_label_masks_mean_their_values(tmp_path, view):
    labels = np.zeros((40, 60), np.uint8)
    labels[5:15, 20:50] = 1
    tifffile.imwrite(tmp_path / "bool.tif", labels > 0)
    tifffile.imwrite(tmp_path / "wide.tif", labels.astype(np.int64))
    image = Image.fromarray(labels)
    image.putpalette([255, 255, 255, 255, 0, 0])
    image.save(tmp_path / "palette.png")
    for name in ("bool.tif", "wide.tif", "palette.png"):
        assert np.array_equal(read_mask(tmp_path / name, view).grid, labels)
