import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import virtstain
from benchmarks.stypath_reference import PlainLoss, transfer_alone
from tests.helpers import worst
from tests.stypath.tiles import tile
from virtstain import StyleOptions
from virtstain.errors import DeviceError, UsageError
from virtstain.nets.kernels import Target
from virtstain.stypath import lbfgs, stylist
from virtstain.stypath.arrays import from_unit, to_unit
from virtstain.stypath.objective import Features, Objective
from virtstain.stypath.preconditioner import Preconditioner

CPU = torch.device("cpu")
QUICK = StyleOptions(iterations=6, device="cpu", precision="fp32")


def images(numbers, width, height):
    return torch.stack([to_unit(tile(number, width, height)) for number in numbers])


def errors(backbone, width, height, band_pixels, dtype):
    """Of the losses and the gradients, relative to the plain statement."""
    contents, styles = images((0, 1), width, height), images((2, 3), 19, 26)
    at = 0.8 * contents + 0.2 * torch.rand(contents.shape, generator=torch.Generator().manual_seed(0))
    features = Features(backbone.convolutions, Target(CPU, dtype), band_pixels)
    losses, gradients = Objective(features, contents, features.grams(styles), 0.01)(at)
    plain, x = PlainLoss(backbone, 0.01).double(), at.double().requires_grad_()
    pairs = zip(contents.double(), styles.double(), x, strict=True)
    expected = torch.stack([plain.of(content, style)(image) for content, style, image in pairs])
    expected.sum().backward()
    return (losses / expected - 1).abs().max(), (gradients - x.grad).norm() / x.grad.norm()


@given(st.integers(16, 29), st.integers(16, 29), st.sampled_from([0, 1, 200]))
def test_loss_and_gradient_match_the_plain_statement(backbone, width, height, band_pixels):
    loss, gradient = errors(backbone, width, height, band_pixels, torch.float32)
    assert loss < 1e-5
    assert gradient < 1e-3


def test_bf16_stays_close_to_the_plain_statement(backbone):
    loss, gradient = errors(backbone, 45, 38, 500, torch.bfloat16)
    assert loss < 0.02
    assert gradient < 0.15


def test_the_compact_form_is_the_bfgs_update_of_each_images_own_usable_pairs():
    torch.manual_seed(0)
    size, steps = 3 * 4 * 5, lbfgs.HISTORY + 7
    curvatures, s = 1 + torch.rand(2, size), torch.randn(steps, 2, size)
    y = s * curvatures
    y[-3, 1] *= -1
    history, gradient = lbfgs._History(s[0].view(2, 3, 4, 5)), torch.randn(2, size)
    for pair in zip(s, y, strict=True):
        history.add(*pair)
    guesses = torch.stack([history.guess(row.repeat(2, 1)) for row in torch.eye(size)], 2)
    for n, inverse in enumerate(guesses):
        for a, b in zip(s[-lbfgs.HISTORY :, n], y[-lbfgs.HISTORY :, n], strict=True):
            if a @ b > 0:
                turn = torch.eye(size) - a.outer(b) / (a @ b)
                inverse = turn @ inverse @ turn.T + a.outer(a) / (a @ b)
        torch.testing.assert_close(history.newton(gradient)[n], inverse @ gradient[n], atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [32, 37])
def test_the_preconditioner_learns_to_undo_a_curvature_that_varies_with_frequency(width):
    torch.manual_seed(0)
    radius = torch.hypot(torch.fft.fftfreq(29)[:, None], torch.fft.fftfreq(width))
    curvatures = torch.stack((1 + 300 * radius**2, 1 / (0.01 + radius**2)))[:, None]

    def step():
        s = torch.randn(2, 3, 29, width)
        return s.flatten(1), torch.fft.ifft2(torch.fft.fft2(s) * curvatures).real.flatten(1)

    guess = Preconditioner(torch.ones(2, 3, 29, width))
    for s, y in (step() for _ in range(3)):
        guess.learn(s, y, (s * y).sum(1, keepdim=True), torch.ones(2, 1, dtype=torch.bool))
    torch.testing.assert_close((y * guess(y)).sum(1), (s * y).sum(1), rtol=1e-4, atol=0)
    s, y = step()
    assert torch.cosine_similarity(y, s).max() < 0.9
    assert (guess(y) - s).norm() < 0.15 * s.norm()


def test_the_optimiser_finds_a_minimum_that_lies_on_the_bounds():
    torch.manual_seed(0)
    goal, weight = 2 * torch.rand(3, 3, 4, 4) - 0.5, 10 ** (2 * torch.rand(3, 3, 4, 4))

    def evaluate(x):
        return (weight * (x - goal) ** 2).sum((1, 2, 3)), 2 * weight * (x - goal)

    found, _ = lbfgs.minimise(evaluate, torch.full_like(goal, 0.5), 100)
    torch.testing.assert_close(found, goal.clamp(0, 1), atol=0.01, rtol=0)


def test_the_optimiser_does_not_leap_where_the_loss_is_nearly_flat():
    seen = []

    def evaluate(x):
        seen.append(x.clone())
        return (x + 0.01 * x**2).sum((1, 2, 3)), 1 + 0.02 * x

    found, _ = lbfgs.minimise(evaluate, torch.full((1, 3, 4, 4), 0.5), 20)
    assert torch.stack(seen).diff(dim=0).square().mean((1, 2, 3, 4)).sqrt().max() == pytest.approx(8 / 255)
    assert found.max() == 0


@pytest.fixture(scope="module")
def alone(backbone):
    contents, styles = images((0, 1, 2), 28, 22), images((3, 4, 5), 24, 24)
    losses = [PlainLoss(backbone).of(*pair) for pair in zip(contents, styles, strict=True)]
    return contents, styles, losses, [f(transfer_alone(f, c)) for f, c in zip(losses, contents, strict=True)]


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "fp32"),
        ("cpu", "bf16"),
        pytest.param("cuda", None, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
    ],
)
def test_a_batch_ends_within_5_percent_of_torchs_lbfgs_alone(backbone, alone, device, precision):
    contents, styles, losses, reached = alone
    results = in_batches(backbone, StyleOptions(device=device, precision=precision), contents, styles)
    for loss, result, reference in zip(losses, results, reached, strict=True):
        assert loss(result) <= 1.05 * reference


def in_batches(backbone, options, contents, styles):
    """The way of a GPU: whole images, stacked."""
    worker, results = stylist.Stylist(backbone, options), {}
    shapes = [tuple(content.shape[1:]) for content in contents]
    worker._in_batches(shapes, lambda n: (contents[n], styles[n]), results.__setitem__)
    return [results[number] for number in range(len(contents))]


@pytest.mark.parametrize("batch_size", [2, 8])
def test_batches_of_mixed_sizes_give_what_each_image_gives_alone(backbone, batch_size):
    sizes = (24, 20), (17, 31), (24, 20), (90, 70), (24, 20)
    contents = [to_unit(tile(number, *size)) for number, size in enumerate(sizes)]
    options = StyleOptions(iterations=6, style_size=32, batch_size=batch_size, device="cpu", precision="fp32")
    for content, style, result in zip(
        contents, contents[::-1], in_batches(backbone, options, contents, contents[::-1]), strict=True
    ):
        single = virtstain.style_transfer(content, style, options, backbone=backbone)
        assert worst(from_unit(result), from_unit(single)) <= 1


def test_arrays_and_tensors_give_the_same_image_in_their_own_form(backbone):
    def transfer(content, style):
        return virtstain.style_transfer(content, style, QUICK, backbone=backbone)

    content, style = tile(0), tile(1, 30, 18)
    made = transfer(content, style)
    assert made.dtype == np.uint8
    assert worst(made, content) > 10
    assert worst(transfer(np.stack([tile(2), content]), style)[1], made) <= 1
    assert transfer(content / 255, style[::-1][::-1]) == pytest.approx(made / 255, abs=0.005)
    as_tensor = torch.tensor(content).permute(2, 0, 1)
    with torch.inference_mode():
        assert worst(transfer(as_tensor, style).permute(1, 2, 0).numpy(), made) <= 1
    floats = transfer((as_tensor / 255)[None].requires_grad_(), style)
    assert floats[0].permute(1, 2, 0).numpy() == pytest.approx(made / 255, abs=0.005)
    assert not floats.is_inference()


def test_a_large_image_keeps_its_size_and_its_finest_detail(backbone):
    content = tile(0, 120, 90) // 2 + 40
    content[::2] += 30
    options = StyleOptions(iterations=10, style_size=24, device="cpu")
    made = virtstain.style_transfer(content, tile(1), options, backbone=backbone).astype(int)
    assert np.abs(made - content).mean() > 5
    assert np.median(made[::2] - made[1::2]) == pytest.approx(30, abs=3)


@pytest.mark.parametrize("level", [0, 255])
def test_an_image_in_its_own_style_is_unchanged_even_if_blank(backbone, level):
    for image in (tile(level), np.full((16, 16, 3), level, np.uint8)):
        assert worst(virtstain.style_transfer(image, image, QUICK, backbone=backbone), image) == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (np.zeros((3, 20, 20), np.uint8), "has shape"),
        (np.zeros((8, 20, 3), np.uint8), "under 16 px"),
        (np.full((20, 20, 3), 200.0), "floats in"),
        (torch.full((3, 20, 20), torch.nan), "floats in"),
        (np.zeros((3, 20, 20, 3), np.uint8), "2 styles for 3"),
    ],
)
def test_wrong_arrays_are_refused(backbone, content, words):
    with pytest.raises(UsageError, match=words):
        virtstain.style_transfer(content, np.stack([tile(0)] * 2), QUICK, backbone=backbone)


def test_running_out_of_memory_names_the_remedy_and_restores_the_threads(backbone, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    threads = torch.get_num_threads()
    monkeypatch.setattr(stylist, "minimise", fail)
    with pytest.raises(DeviceError, match="--batch-size"):
        virtstain.style_transfer(np.stack([tile(0)] * 4), tile(1), QUICK, backbone=backbone)
    assert torch.get_num_threads() == threads
