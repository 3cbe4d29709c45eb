from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.helpers import (
    load,
    psnr,
    random_generator,
    run_infer,
    save_generator,
    stain,
    tissue,
    worst,
    write_tiff,
)
from virtstain import Box
from virtstain.errors import UsageError
from virtstain.inference import eight_bits
from virtstain.nets import integers
from virtstain.nets.fast import FastGenerator
from virtstain.nets.int8 import IntegerBuilder
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import CACHED, Builder
from virtstain.nets.pixels import to_input, to_pixels
from virtstain.nets.ranges import measure_ranges

pytestmark = pytest.mark.skipif(not integers.cpu_has_int8(), reason="needs a CPU with AVX-512 VNNI")
CPU = Target(torch.device("cpu"), torch.float32)
built_in = pytest.mark.parametrize("model", ["he-ck7", "he-ck7-fast"])


@given(st.integers(0, 999), st.sampled_from([1, 2]), st.booleans(), st.sampled_from([1, 40]), st.booleans())
def test_a_convolution_clips_neither_its_input_nor_its_output(seed, stride, relu, gain, overflows):
    rng = torch.Generator().manual_seed(seed)
    weight = torch.randint(-126, 127, (5, 6, 3, 3), generator=rng).float()
    weight[:, 0, 0, 0] = 127  # so that rounding leaves the weights as they are
    weight, bias = weight * gain / 4096, torch.randn(5, generator=rng)
    x = torch.rand(1, 6, 9, 11, generator=rng) * 256
    if overflows:
        x[0, 2, 4, 5], x[0, 4, 0, 0] = 3000.5, -700.5
    x = x.contiguous(memory_format=torch.channels_last)
    y = integers.convolution(weight, bias, stride, relu, torch.zeros(6))(integers.narrowed(x)).float()
    expected = F.conv2d(x.floor(), weight, bias, stride)
    torch.testing.assert_close(y, expected.relu() if relu else expected, atol=0.51 if relu else 0.01, rtol=0)


@pytest.mark.parametrize("up", ["transpose", "blur"])
@pytest.mark.parametrize("layout", [CACHED, replace(CACHED, band_pixels=2)], ids=["whole", "thin bands"])
@pytest.mark.parametrize("contrast", [1, 0.1], ids=["usual", "far beyond the ranges"])
def test_int8_follows_the_plain_form(up, layout, contrast):
    generator, core = random_generator(width=8, norm="fixed", up=up), Box(-16, 16, 64, 48)
    margin = FastGenerator(Builder(generator, CPU, layout)).margin
    pixels = torch.from_numpy(tissue(core.width + 2 * margin, core.height + 2 * margin))
    x = to_input(pixels[None])
    fast = FastGenerator(IntegerBuilder(generator, measure_ranges(generator, x * contrast)[0], layout))
    (head, probes), (_, exact) = (
        fast(pixels, core),
        FastGenerator(Builder(generator, CPU, layout))(pixels, core),
    )
    expected = to_pixels(generator(x)[:, :, margin:-margin, margin:-margin])
    assert psnr(to_pixels(head.tanh()).numpy(), expected.numpy()) > 42
    assert (probes - exact).norm() < 0.02 * exact.norm()


@pytest.fixture(scope="module")
def inked(tmp_path_factory):
    """Tissue under pen marks and a black speck, which no trial has seen."""
    pixels = tissue(330, 210)
    pixels[40:60, 20:200], pixels[120:150, 100:180], pixels[170:176, 250:256] = (0, 160, 30), (10, 10, 220), 0
    return write_tiff(tmp_path_factory.mktemp("inked") / "a.tif", pixels, mpp=1.05)


@built_in
def test_the_default_is_int8_and_close_to_fp32_whatever_the_windows(model, inked, tmp_path):
    assert run_infer(inked, tmp_path / "a.tif", model, precision=None).precision == "int8"
    whole, tiled = (
        stain(inked, tmp_path / f"{size}.png", model, precision="int8", tile_size=size)
        for size in (None, 228)
    )
    assert psnr(whole, stain(inked, tmp_path / "exact.png", model)) > 45
    assert worst(whole, tiled) == 0


def test_a_model_that_loses_too_much_keeps_floating_point(inked, tmp_path):
    generator = random_generator(norm="fixed")
    generator.head.weight *= 30  # it magnifies every rounding error
    model = save_generator(tmp_path / "touchy", generator)
    assert run_infer(inked, tmp_path / "a.tif", model, precision=None).precision != "int8"
    with pytest.raises(UsageError, match=r"50 dB .* touchy reaches [1-4]\d"):
        run_infer(inked, tmp_path / "b.tif", model, precision="int8")


@pytest.mark.parametrize(
    ("architecture", "card", "cause"),
    [
        ({"norm": "instance"}, {}, "stored statistics"),
        ({"norm": "fixed", "down": "blur"}, {}, "anti-aliased"),
        ({"norm": "fixed"}, {"source_stain": "PAS"}, "from H&E"),
    ],
)
def test_models_that_the_trial_does_not_cover(inked, tmp_path, architecture, card, cause):
    model = save_generator(tmp_path / "model", random_generator(**architecture), **card)
    assert run_infer(inked, tmp_path / "a.tif", model, precision=None).precision != "int8"
    with pytest.raises(UsageError, match=cause):
        run_infer(inked, tmp_path / "b.tif", model, precision="int8")


def test_a_cpu_without_vnni_keeps_floating_point(inked, tmp_path, monkeypatch):
    monkeypatch.setattr(eight_bits, "cpu_has_int8", lambda: False)
    assert run_infer(inked, tmp_path / "a.tif", "he-ck7-fast", precision=None).precision != "int8"
    with pytest.raises(UsageError, match="VNNI"):
        run_infer(inked, tmp_path / "b.tif", "he-ck7-fast", precision="int8")


def test_a_block_to_a_core_resumes_and_does_not_depend_on_the_cores(tmp_path):
    slide, cores = (
        write_tiff(tmp_path / "a.tif", np.tile(tissue(700, 90), (1, 9, 1)), 1.05),
        torch.get_num_threads(),
    )

    def interrupt(state):
        if state.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_infer(slide, tmp_path / "b.tif", "he-ck7-fast", interrupt, precision="int8")
    resumed = run_infer(slide, tmp_path / "b.tif", "he-ck7-fast", precision="int8")
    assert resumed.resumed_pixels == 2048 * 90
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            again = stain(slide, tmp_path / f"{threads}.tif", "he-ck7-fast", precision="int8")
            assert worst(again, load(resumed.output)) == 0
    finally:
        torch.set_num_threads(cores)
