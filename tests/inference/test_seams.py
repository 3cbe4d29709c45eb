"""The output depends on the slide and the model alone."""

import cv2
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st

import virtstain
from tests.helpers import (
    GLASS,
    identity_generator,
    load,
    plain,
    run_infer,
    save_generator,
    stain,
    tissue,
    worst,
    write_tiff,
)
from virtstain import Box
from virtstain.errors import DeviceError, UsageError
from virtstain.inference import local, stainers
from virtstain.inference.windows import Planner, paper_spans
from virtstain.nets.fast import FastGenerator
from virtstain.nets.layouts import MATRIX_UNITS
from virtstain.slides.mask import CELL

norms = pytest.mark.parametrize("norm", ["fixed", "instance"])


@pytest.fixture(scope="module")
def whole(tiny, small_slide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return {
        (norm, mask): stain(small_slide, folder / f"{norm}{mask}.png", tiny[norm], mask=mask)
        for norm in tiny
        for mask in (True, False)
    }


def test_output_is_the_plain_network_on_the_reflected_slide(tiny, small_slide, whole):
    padded = np.pad(load(small_slide), ((64, 64), (64, 64), (0, 0)), "reflect")
    expected = plain(virtstain.load_model(tiny["fixed"]).generator, padded)[64 : 64 + 743, 64 : 64 + 901]
    assert expected.std() > 10
    assert worst(whole["fixed", False], expected) <= 1


@norms
@pytest.mark.parametrize("mask", [True, False])
@pytest.mark.parametrize("windows", [{"tile_size": 512, "overlap": 128}, {"tile_size": 201}])
def test_output_does_not_depend_on_tile_size(tiny, small_slide, whole, tmp_path, norm, mask, windows):
    assert (
        worst(stain(small_slide, tmp_path / "a.png", tiny[norm], mask=mask, **windows), whole[norm, mask])
        <= 1
    )


@norms
@pytest.mark.parametrize("mask", [True, False])
@pytest.mark.parametrize("region", [Box(301, 203, 333, 250), Box(770, 0, 500, 41), Box(2, 741, 1, 1)])
def test_a_region_is_a_crop_of_the_whole(tiny, small_slide, whole, tmp_path, norm, mask, region):
    part = stain(small_slide, tmp_path / "a.png", tiny[norm], mask=mask, region=region)
    assert worst(part, whole[norm, mask][region.slices]) <= 1
    source = virtstain.open_slide(tmp_path / "a.png").provenance.source
    assert (source.x, source.y) == (region.x, region.y)
    assert source.fingerprint == virtstain.open_slide(small_slide).fingerprint


@norms
def test_blocks_and_forgotten_cells_leave_no_seam(tiny, long_slide, tmp_path, monkeypatch, norm):
    region = Box(1001, 0, 5000, 203)
    expected = stain(long_slide, tmp_path / "a.tif", tiny[norm])[region.slices]
    monkeypatch.setattr(local, "_KEPT_CELLS", 3)
    assert worst(stain(long_slide, tmp_path / "b.tif", tiny[norm], region=region), expected) <= 1


def test_the_gpus_layout_and_windows_give_the_same_pixels(tiny, small_slide, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(stainers, "layout_for", lambda _: MATRIX_UNITS)
    monkeypatch.setattr(stainers, "Planner", lambda overhead, start: Planner(overhead, None))
    monkeypatch.setattr(stainers, "CellStatistics", lambda *given: local.CellStatistics(*given[:-1], batch=7))
    for norm, model in tiny.items():
        assert worst(stain(small_slide, tmp_path / f"{norm}.png", model), whole[norm, True]) <= 1


def test_tile_statistics_are_each_window_alone_and_do_have_seams(tiny, small_slide, tmp_path):
    options = {"statistics": "tile", "mask": False}
    output = stain(small_slide, tmp_path / "a.png", tiny["instance"], **options)
    corner = plain(virtstain.load_model(tiny["instance"]).generator, load(small_slide)[384:, 768:])
    assert worst(output[448:, 832:], corner[64:359, 64:133]) <= 1
    assert (
        worst(output, stain(small_slide, tmp_path / "b.png", tiny["instance"], tile_size=300, **options)) > 10
    )


@norms
def test_skipped_glass_leaves_no_edge(tiny, small_slide, whole, tmp_path, norm):
    masked, unmasked = whole[norm, True].astype(int), whole[norm, False].astype(int)
    is_tissue = load(small_slide).min(2) < 240
    assert worst(masked[is_tissue], unmasked[is_tissue]) <= 1
    assert tuple(masked[0, 0]) == GLASS
    # The random network's glass is far from the card's, and the way between them is still gradual.
    distance = GLASS - unmasked
    faded = np.take_along_axis((masked - unmasked) / distance.clip(1), distance.argmax(2)[..., None], 2)
    assert faded.max() == 1
    assert max(np.abs(np.diff(faded, axis=axis)).max() for axis in (0, 1)) < 0.06


@norms
@pytest.mark.parametrize("value", [0, 255])
def test_a_flat_tile_leaves_its_neighbours_unharmed(tiny, tmp_path, norm, value):
    pixels = np.tile(tissue(128, 128), (5, 5, 1))
    before = stain(write_tiff(tmp_path / "a.tif", pixels), tmp_path / "a.png", tiny[norm], mask=False)
    pixels[256:384, 256:384] = value
    after = stain(write_tiff(tmp_path / "b.tif", pixels), tmp_path / "b.png", tiny[norm], mask=False)
    after[216:424, 216:424] = before[216:424, 216:424]  # within sight of the tile itself
    assert worst(after, before) <= 1
    write_tiff(tmp_path / "c.tif", np.full((150, 150, 3), value, np.uint8))
    assert run_infer(tmp_path / "c.tif", tmp_path / "c.png", tiny[norm], mask=False).status == "done"


def test_an_identity_model_shows_no_shift_at_any_level(tmp_path):
    pixels = tissue(8448, 352)
    model = save_generator(tmp_path / "identity", identity_generator())
    run_infer(write_tiff(tmp_path / "a.tif", pixels, mpp=0.5), tmp_path / "a.ome.tiff", model)
    halved = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    expected = (np.tanh(halved / 127.5 - 1) + 1) * 127.5
    with tifffile.TiffFile(tmp_path / "a.ome.tiff") as file:
        assert len(file.series[0].levels) == 5
        for level in file.series[0].levels:
            assert worst(level.asarray(), expected) <= 2
            expected = cv2.resize(expected, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


@norms
def test_too_little_memory_means_smaller_windows(tiny, small_slide, whole, tmp_path, monkeypatch, norm):
    run, room = FastGenerator.bands, 200

    def limited(net, pixels, core, *rest):
        if max(core.shape) > room:
            raise torch.OutOfMemoryError
        return run(net, pixels, core, *rest)

    monkeypatch.setattr(FastGenerator, "bands", limited)
    assert worst(stain(small_slide, tmp_path / "a.png", tiny[norm]), whole[norm, True]) <= 1
    room = 0
    with pytest.raises(DeviceError, match="out of memory"):
        stain(small_slide, tmp_path / "b.png", tiny[norm])


def test_an_overlap_that_would_leave_seams_is_refused(tiny, small_slide, tmp_path):
    with pytest.raises(UsageError, match="would leave seams"):
        stain(small_slide, tmp_path / "a.png", tiny["fixed"], overlap=16)


def test_windows_follow_a_needle_core_unless_starting_one_is_dear():
    block, core = Box(0, 0, 2048, 2048), abs(np.subtract(*np.indices((128, 128)))) < 8
    assert sum(box.area for box in Planner(64, 0).cores(block, core)) < 2.5 * core.sum() * CELL**2
    assert Planner(64, block.area).cores(block, core) == [block]


starts = st.sampled_from([None, 0, 30_000])


@given(st.integers(0, 99), st.floats(0, 0.02), st.integers(1, 2048), st.integers(0, 40), starts)
def test_windows_cover_what_is_needed_once(seed, share, width, offset, start):
    block = Box(offset, 2048, width, 2048)
    needed = np.random.default_rng(seed).random(block.cells(CELL).shape) < share
    cores = Planner(64, start).cores(block, needed)
    counts = np.zeros(block.shape, np.uint8)
    for core in cores:
        counts[core.clip(block).within(block)] += 1
    wanted = needed.repeat(CELL, 0).repeat(CELL, 1)[block.within(block.align(CELL))]
    assert counts.max() <= 1
    assert counts[wanted].all()
    assert start is not None or {core.shape for core in cores} <= {(n, n) for n in (512, 1024, 2048)}


@given(st.integers(8, 3000), st.integers(16, 600), st.floats(0, 0.5))
def test_the_papers_windows_keep_each_pixel_once(length, size, share):
    spans = paper_spans(length, size, int(size * share), 8)
    assert [n for _, kept in spans for n in kept] == list(range(length))
    assert all(8 <= len(seen) <= size and kept[0] in seen and kept[-1] in seen for seen, kept in spans)
    assert length > size or len(spans) == 1
