import shutil

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import virtstain
from tests.helpers import (
    cli,
    identity_generator,
    random_generator,
    run_infer,
    save_generator,
    tissue,
    write_tiff,
)
from virtstain import Box
from virtstain.errors import ModelError, OutputError, SlideError
from virtstain.metrics.familiarity import fit_cloud
from virtstain.nets.devices import choose_target
from virtstain.nets.fast import FastGenerator
from virtstain.nets.layouts import CACHED, MATRIX_UNITS, Builder, Layout
from virtstain.nets.pixels import to_input

CPU = virtstain.CalibrateOptions(device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    slide = write_tiff(folder / "training.tif", tissue(2048, 1280))
    virtstain.calibrate(save_generator(folder / "model", identity_generator()), slide, options=CPU)
    return folder / "model"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Another specimen, in two blocks. From x = 1536 it is IHC."""
    specimen, box = virtstain.Specimen(dense=True, seed=4), Box(0, 0, 2560, 384)
    pixels = specimen.render(box)
    pixels[:, 1536:] = specimen.render(box, "ihc")[:, 1536:]
    return write_tiff(tmp_path_factory.mktemp("mixed") / "mixed.tif", pixels)


@given(st.integers(-50, 50), st.integers(0, 70), st.sampled_from([8, 16]))
def test_a_lattice_holds_the_centres_inside_a_box(start, length, size):
    points = Box(start, 0, length, 1).lattice(size)
    inside = [n for n in range(-20, 20) if start <= n * size + size // 2 < start + length]
    assert list(range(points.x, points.right)) == inside


@pytest.mark.parametrize("layout", [CACHED, Layout(1, 3, 2, True), MATRIX_UNITS])
@pytest.mark.parametrize("core", [Box(48, 32, 64, 80), Box(52, 44, 36, 20), Box(44, 44, 12, 12)])
def test_probes_are_the_plain_embedding(layout, core):
    generator, pixels = random_generator(norm="fixed"), torch.from_numpy(tissue(192, 176))
    fast = FastGenerator(Builder(generator, choose_target("cpu", "fp32"), layout))
    _, probes = fast(pixels[core.grow(fast.margin).slices], core)
    expected = generator.encode(to_input(pixels[None]))[0, :, 2::4, 2::4].permute(1, 2, 0)
    torch.testing.assert_close(probes, expected[core.lattice(16).slices], atol=1e-4, rtol=0)


def test_the_threshold_covers_new_draws_and_not_a_shift():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(6, 40))

    def draw(count):
        return (rng.normal(size=(count, 6)) @ mixing + 0.1 * rng.normal(size=(count, 40))).astype(np.float32)

    cloud = fit_cloud(draw(1000), np.arange(1000) // 200)
    assert 0.002 < (cloud.ratios(draw(5000)) > 1).mean() < 0.03
    # Far less than the spread of any one feature, but in a direction in which training never varied.
    assert (cloud.ratios(draw(500) + 0.3 * rng.normal(size=40)) > 1).mean() > 0.99


@pytest.mark.parametrize("name", ["a.ome.tiff", "a.tiff", "a.ome.zarr", "a.png"])
def test_unfamiliar_tissue_is_flagged_and_mapped_in_the_output(calibrated, mixed, tmp_path, name):
    result = run_infer(mixed, tmp_path / name, calibrated)
    quality = virtstain.open_slide(result.output).provenance.quality
    assert quality == result.quality == run_infer(mixed, tmp_path / name, calibrated).quality
    assert (quality.verdict, quality.flags, quality.map.cell_px) == ("flagged", ("unfamiliar",), 128)
    unfamiliar = quality.map.ratios() > 1
    assert unfamiliar.shape == (3, 20)
    assert unfamiliar[:, :12].mean() < 0.15
    assert unfamiliar[:, 12:].all()


def test_checks_do_not_depend_on_windows_or_resuming(calibrated, mixed, tmp_path):
    def stop(state):
        if state.done > 2048 * 384:
            raise KeyboardInterrupt

    region = Box(20, 12, 2500, 360)
    whole = run_infer(mixed, tmp_path / "a.tif", calibrated, region=region).quality
    with pytest.raises(KeyboardInterrupt):
        run_infer(mixed, tmp_path / "b.tif", calibrated, stop, region=region, tile_size=300)
    resumed = run_infer(mixed, tmp_path / "b.tif", calibrated, region=region, tile_size=300)
    assert resumed.resumed_pixels
    assert resumed.quality.map.ratios() == pytest.approx(whole.map.ratios(), abs=0.04, nan_ok=True)
    assert resumed.quality.structure_kept == pytest.approx(whole.structure_kept, abs=1e-3)


def test_familiar_tissue_passes_and_a_large_map_is_coarser(calibrated, tmp_path):
    quality = run_infer(
        write_tiff(tmp_path / "a.tif", np.tile(tissue(2048, 128), (1, 13, 1))), tmp_path / "b.tif", calibrated
    ).quality
    assert (quality.verdict, quality.map.cell_px, quality.map.columns) == ("passed", 256, 104)


@pytest.mark.parametrize(
    ("gain", "shift", "flags"),
    [
        (1, 0, ()),
        (-1, 0, ("stain-on-glass", "inverted")),
        (1, -1.2, ("stain-on-glass",)),
        (0, 1.5, ("lost-structure",)),
    ],
)
def test_faulty_outputs_are_flagged(small_slide, tmp_path, gain, shift, flags):
    generator = identity_generator()
    generator.head.weight *= 1.5 * gain
    generator.head.bias[:] = 1.5 * gain * generator.head.bias + shift
    quality = run_infer(small_slide, tmp_path / "a.tif", save_generator(tmp_path / "m", generator)).quality
    assert (quality.flags, quality.verdict) == (flags, "flagged" if flags else "incomplete")


def test_a_model_that_moves_the_cells_has_lost_the_structure(small_slide, tmp_path):
    generator = identity_generator()
    for channel in range(3):
        generator.stem.conv.weight[channel, channel] = generator.head.weight[channel, channel] = 0
        generator.stem.conv.weight[channel, channel, 0, 0] = generator.head.weight[channel, channel, 0, 0] = (
            1.2
        )
    slide = write_tiff(tmp_path / "s.tif", cv2.resize(tissue(1024, 1024), (512, 512)))
    assert run_infer(slide, tmp_path / "a.tif", save_generator(tmp_path / "m", generator)).quality.flags == (
        "lost-structure",
    )


def test_one_familiar_square_does_not_vouch_for_scattered_tissue(calibrated, tmp_path):
    pixels = virtstain.Specimen(dense=True).render(Box(0, 0, 1024, 512), "ihc")
    pixels[np.arange(512) % 128 >= 48] = 250
    pixels[:128, :128] = tissue(128, 128)
    quality = run_infer(write_tiff(tmp_path / "a.tif", pixels), tmp_path / "b.tif", calibrated).quality
    assert (quality.verdict, quality.unfamiliar_share) == ("incomplete", 0)


def test_calibrating_an_imported_model(tiny, mixed, small_slide, tmp_path):
    model, slide = (
        shutil.copytree(tiny["instance"], tmp_path / "m"),
        write_tiff(tmp_path / "s.tif", tissue(1024, 896)),
    )
    with pytest.raises(SlideError, match="at least 40 squares"):
        virtstain.calibrate(model, small_slide, options=CPU)
    assert "from 56 squares" in cli("models", "calibrate", model, "--slides", slide).stdout
    ratios = run_infer(mixed, tmp_path / "a.tif", model).quality.map.ratios()
    assert np.median(ratios[:, :12]) < 1 < np.median(ratios[:, 12:])
    assert run_infer(mixed, tmp_path / "b.tif", model, statistics="tile").quality.unfamiliar_share is None
    with pytest.raises(OutputError, match="--overwrite"):
        virtstain.calibrate(model, slide, options=CPU)
    with pytest.raises(ModelError, match="built in"):
        virtstain.calibrate("he-ck7", slide, options=CPU)


def test_a_student_does_not_vouch_for_what_its_teacher_finds_unfamiliar(calibrated, mixed, tmp_path):
    other = write_tiff(tmp_path / "he.tif", tissue(1536, 1024))
    (tmp_path / "s.csv").write_text(f"slide,holdout\n{mixed},\n{other},0 0 256 512\n")
    options = virtstain.DistillOptions(
        steps=20, crop_size=32, batch_size=2, blocks=1, least_dice=0, device="cpu"
    )
    student = virtstain.distill(calibrated, tmp_path / "s.csv", tmp_path / "student", options).model
    assert (run_infer(mixed, tmp_path / "a.tif", student).quality.map.ratios()[:, 12:] > 1).all()


@pytest.mark.parametrize("model", ["he-ck7", "he-ck7-fast"])
@pytest.mark.parametrize(
    ("slide", "region", "flags"),
    [
        ("sections/pancreas-he.svs", Box(9728, 7680, 3584, 3584), ()),
        ("slides/CMU-1-Small-Region.svs", None, ("unfamiliar",)),
        ("sections/pancreas-ck7-p40.tif", Box(5600, 5200, 1024, 1024), ("unfamiliar",)),
    ],
)
def test_the_built_in_models_know_their_own_tissue(shared, tmp_path, model, slide, region, flags):
    # The student needs the whole of the IHC section to flag it, and is quick enough for that.
    options = virtstain.InferOptions(region=region if model == "he-ck7" or not flags else None, preview=False)
    quality = virtstain.infer(shared / "data" / slide, tmp_path, options, model=model).quality
    assert (quality.flags, quality.verdict) == (flags, "flagged" if flags else "passed")
