import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import plain, psnr, random_marker_network, tissue, worst
from virtstain import Box
from virtstain.metrics.markers import Unmixer
from virtstain.nets.integers import cpu_has_int8
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import MATRIX_UNITS
from virtstain.nets.marker import fast_pyramid, painting
from virtstain.nets.marker.fast import FastMarkerNetwork
from virtstain.nets.marker.painting import Shares
from virtstain.nets.pixels import to_input, to_pixels
from virtstain.slides.provenance import CHROMOGENS

FP32 = Target(torch.device("cpu"), torch.float32)
PIXELS = tissue(530, 470)
CORE = Box(128, 132, 268, 204)
needs_int8 = pytest.mark.skipif(not cpu_has_int8(), reason="this CPU has no VNNI")
cores = st.builds(Box, *(st.integers(*span) for span in ((0, 30), (0, 20), (1, 36), (1, 30))))


@pytest.fixture(scope="module")
def network():
    return random_marker_network()


@torch.inference_mode()
def fast(form, core, pixels=PIXELS, device="cpu"):
    """(H, W, 4): the stain and the marker map."""
    around = torch.from_numpy(pixels[core.grow(form.margin).slices].copy()).to(device)
    bands = form.bands(around, core, None, lambda: None)
    return torch.cat([form.to_pixels(band)[0] for band, _ in bands]).cpu().numpy()


@pytest.mark.parametrize("for_gpu", [False, True])
@pytest.mark.parametrize("is_nuclear", [False, True])
def test_the_fast_form_equals_the_plain_one(monkeypatch, for_gpu, is_nuclear):
    if for_gpu:
        monkeypatch.setattr(fast_pyramid, "layout_for", lambda _: MATRIX_UNITS)
    network = random_marker_network(1)
    network.choose_chromogen(CHROMOGENS["red"].rgb, is_nuclear)
    found = fast(FastMarkerNetwork(network, FP32), CORE)
    assert worst(found[..., :3], plain(network, PIXELS)[CORE.slices]) <= 1
    probability = network.logits(to_input(torch.from_numpy(PIXELS)[None]))[0].sigmoid().numpy()[CORE.slices]
    assert np.abs(found[..., 3] - 255 * probability).max() < 0.51
    assert probability.std() > 0.2


def test_the_margin_is_the_networks_reach(network):
    x = to_input(torch.from_numpy(PIXELS)[None]).requires_grad_()
    reach = 0
    for start in range(240, 256, 4):
        (gradient,) = torch.autograd.grad(network(x)[..., start : start + 4, start : start + 4].sum(), x)
        rows = gradient[0].abs().sum((0, 2)).nonzero()
        reach = max(reach, start - int(rows.min()), int(rows.max()) + 1 - (start + 4))
    assert reach <= FastMarkerNetwork(network, FP32).margin < reach + 8


@pytest.mark.parametrize("int8", [False, pytest.param(True, marks=needs_int8)])
def test_a_core_does_not_depend_on_its_window_or_on_bands(network, monkeypatch, int8):
    form = FastMarkerNetwork(network, FP32, int8)
    whole = fast(form, CORE)
    monkeypatch.setattr(fast_pyramid, "_BAND_PIXELS", 9000)
    monkeypatch.setattr("virtstain.nets.marker.fast._DECODED_PIXELS", 3000)

    @settings(max_examples=12)
    @given(cores)
    def check(cells):
        core = cells.scale(4).shift(CORE.x, CORE.y)
        assert worst(fast(form, core), whole[core.within(CORE)]) <= (0 if int8 else 1)

    check()


@needs_int8
def test_int8_is_close_to_fp32(network):
    assert psnr(*(fast(FastMarkerNetwork(network, FP32, int8), CORE)[..., :3] for int8 in (True, False))) > 36


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_cuda_in_fp16_is_close_to_the_cpu(network):
    on_gpu = FastMarkerNetwork(network, Target(torch.device("cuda"), torch.float16))
    assert psnr(fast(on_gpu, CORE, device="cuda"), fast(FastMarkerNetwork(network, FP32), CORE)) > 45


def test_a_strength_leads_back_to_its_probability():
    probability = torch.linspace(0, 1, 11)
    assert painting.probability_for(painting.marker_strength(probability)) == pytest.approx(
        probability, abs=1e-4
    )


@given(nucleus=st.floats(0, 1), protein=st.floats(0, 1))
def test_no_painter_can_add_marker_or_take_it_away(network, nucleus, protein):
    x = to_input(torch.full((1, 8, 8, 3), 150, dtype=torch.uint8))
    shares, unmix = (
        Shares(torch.full((1, 8, 8), nucleus), torch.full((1, 8, 8), protein)),
        Unmixer([CHROMOGENS["dab"]]),
    )
    absent, present = (
        unmix(
            to_pixels(network.paint(x, shares, torch.full((1, 8, 8), probability)))[0].numpy().copy(),
            painting.GLASS,
        )
        for probability in (0.02, 0.98)
    )
    assert absent.max() < 0.03
    assert present.min() > absent.max() + 0.07
