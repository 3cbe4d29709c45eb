import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.plain_step import PlainStep
from tests.helpers import random_generator, tissue
from virtstain.nets.colours import draw_stains, jitter_stains, restain
from virtstain.nets.critic import Critic
from virtstain.nets.devices import choose_training_target
from virtstain.nets.pixels import to_input
from virtstain.nets.trainable import trainable
from virtstain.training import losses
from virtstain.training.batches import Batch, pool_slots
from virtstain.training.cyclegan import CycleGan
from virtstain.training.freezing import freeze, pooled_statistics
from virtstain.training.muon import orthogonalised
from virtstain.training.objective import TERMS, through_pool
from virtstain.training.options import TrainOptions
from virtstain.training.ranks import Ranks
from virtstain.training.recipes import PRESETS, choose_recipe

A, B = np.random.default_rng(0).uniform(-1, 1, (2, 3, 3, 16, 16))
CPU = Ranks(choose_training_target("cpu", "fp32"))
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def of(loss, *arrays):
    return float(loss(*map(torch.from_numpy, arrays)))


def test_adversarial_losses_are_least_squares():
    assert of(losses.fooling, A) == pytest.approx(np.mean((A - 1) ** 2))
    assert of(losses.judging, A, B) == pytest.approx(0.5 * np.mean((A - 1) ** 2) + 0.5 * np.mean(B**2))


def test_cycle_and_identity_are_l1():
    assert of(losses.distance, A, B) == pytest.approx(np.abs(A - B).mean())


def test_embedding_is_the_expected_l2_norm_over_the_root_of_its_size():
    b = B * np.array((0.1, 1, 5))[:, None, None, None]
    norms = [np.linalg.norm(p - q) for p, q in zip(A, b, strict=True)]
    assert of(losses.embedding, A, b) == pytest.approx(np.mean(norms) / np.sqrt(A[0].size))


def test_guiding_compares_averages_and_only_where_trusted():
    guide, trusted = B[..., :4, :4], A[:, :1, :4, :4] > 0
    errors = np.abs(A.reshape(3, 3, 4, 4, 4, 4).mean((3, 5)) - guide)
    assert of(losses.guiding, A, guide, trusted) == pytest.approx((errors * trusted).mean())


def test_inversion_is_one_minus_the_correlation_of_luminance():
    grey = [np.einsum("nchw,c->nhw", x, (0.299, 0.587, 0.114)).reshape(3, -1) for x in (A, A + B)]
    correlations = [np.corrcoef(p, q)[0, 1] for p, q in zip(*grey, strict=True)]
    assert of(losses.inversion, A, A + B) == pytest.approx(1 - np.mean(correlations), abs=0.003)
    assert of(losses.inversion, A, -A) == pytest.approx(2, abs=0.005)


def test_blank_images_give_finite_gradients():
    blank = torch.ones(2, 3, 8, 8, requires_grad=True)
    (losses.inversion(blank, blank) + losses.embedding(blank, blank)).backward()
    assert blank.grad.isfinite().all()


def small(preset, **changes):
    sizes = {"width": 8, "blocks": 2, "crop_size": 48, "batch_size": 2, "steps": 100, "guide_pool": 8}
    return PRESETS[preset].model_copy(update=sizes | changes)


def batch_of(recipe, step=0):
    rng, side = np.random.default_rng(step), recipe.crop_size
    crops = torch.from_numpy(tissue(side, 4 * side).reshape(2, 2, side, side, 3))
    guides = torch.from_numpy(rng.integers(256, size=(2, 2, side // 8, side // 8, 4), dtype=np.uint8))
    slots = torch.tensor(np.array([pool_slots(rng, step, 2, recipe.pool)] * 2))
    return Batch(crops, guides, draw_stains(2, torch.Generator().manual_seed(0)), slots)


@pytest.mark.parametrize("preset", ["default", "paper", "cyclegan"])
def test_a_step_equals_the_plain_alternating_recipe(preset):
    recipe = small(preset)
    gan = CycleGan(recipe, CPU, list)
    plain = PlainStep(gan, recipe)
    expected = {name: float(value) for name, value in plain(batch_of(recipe)).items()}
    terms = dict(zip(TERMS, gan.step(0, batch_of(recipe)).tolist(), strict=True))
    assert terms == pytest.approx(expected, rel=1e-5)
    assert (terms["embedding"] > 0, terms["guide"] > 0) == (preset != "cyclegan", preset == "default")
    for networks, optimiser in zip((gan.generators, gan.critics), plain.optimisers, strict=True):
        weights = [p for network in networks for p in network.parameters()]
        for ours, theirs in zip(weights, optimiser.param_groups[0]["params"], strict=True):
            if ours.ndim == 4:
                # Adam's first moment is now half the gradient. Rounding can tip a ReLU.
                assert (
                    2 * gan._optimiser.state[ours]["exp_avg"] - theirs.grad
                ).norm() < 0.08 * theirs.grad.norm()
                assert (ours - theirs).abs().median() < 0.01 * recipe.learning_rate


@pytest.mark.parametrize(
    ("device", "precision", "compiled"),
    [
        ("cpu", "bf16", False),
        ("cpu", "fp16", False),
        *(pytest.param("cuda", p, c, marks=cuda) for p in ("bf16", "fp16") for c in (False, True)),
    ],
)
def test_low_precision_follows_fp32_through_the_freeze(device, precision, compiled):
    recipe, runs = small("default", steps=10, width=4, crop_size=32), []
    for ranks in (CPU, Ranks(choose_training_target(device, precision))):
        sample = [to_input(batch_of(recipe).crops[0]).to(ranks.target.device)]
        gan = CycleGan(recipe, ranks, lambda _, sample=sample: sample, compiled=compiled and ranks is not CPU)
        runs.append(torch.stack([gan.step(step, batch_of(recipe, step)).cpu() for step in range(10)]))
    assert gan.averaged[0].architecture.norm == "fixed"
    assert runs[1].sum(1).numpy() == pytest.approx(runs[0].sum(1).numpy(), rel=0.15)


def test_the_gpu_form_is_one_graph_with_the_same_losses():
    recipe = small("default", blocks=1)
    objective, batch = CycleGan(recipe, CPU, list)._objective, batch_of(recipe)
    traced = torch.compile(objective.generate, backend="eager", fullgraph=True)
    terms, generated = traced(*batch[:3])
    assert torch.allclose(terms, objective.generate(*batch[:3])[0], rtol=1e-4)
    judge = torch.compile(objective.judge, backend="eager", fullgraph=True)
    assert torch.allclose(judge(batch.crops, generated), objective.judge(batch.crops, generated), rtol=1e-4)


@pytest.mark.parametrize("norm", ["instance", "fixed", "none"])
@pytest.mark.parametrize("resampling", [{}, {"down": "blur", "up": "blur"}])
def test_the_training_form_has_the_plain_outputs_and_gradients(norm, resampling):
    generator = random_generator(norm=norm, **resampling).requires_grad_(True)
    x, weights = torch.rand(2, 3, 36, 52), [p for p in generator.parameters() if p.ndim == 4]
    outputs = generator(x), trainable(generator, torch.float32)(x)
    assert torch.allclose(*outputs, atol=1e-4)
    for a, b in zip(*(torch.autograd.grad(y.square().sum(), weights) for y in outputs), strict=True):
        assert (a - b).norm() < 5e-3 * a.norm()


def test_the_critic_sees_70_pixels():
    critic = Critic(2)
    side = 1
    for layer in reversed(critic.layers):
        side = (side - 1) * layer.stride[0] + layer.kernel_size[0]
    assert (side, critic(torch.rand(1, 3, 256, 256)).shape) == (70, (1, 1, 30, 30))


@given(st.integers(1, 70), st.integers(0, 100))
def test_the_pool_fills_and_then_swaps_half(count, seed):
    rng, size = np.random.default_rng(seed), max(50, count)
    pool, shown, numbers = torch.zeros(size, 1, 1, 1), [], torch.arange(1.0, 1 + 600 // count * count)
    for step, images in enumerate(numbers.view(-1, count, 1, 1, 1)):
        slots = torch.tensor(np.array(pool_slots(rng, step, count, 50)))
        shown += through_pool(images, pool, slots).flatten().tolist()
    shown = np.array(shown)
    assert (shown[:size] == numbers[:size].numpy()).all()
    assert (shown > 0).all()
    assert (shown <= numbers.numpy()).all()
    assert 0.35 < (shown < numbers.numpy())[size:].mean() < 0.65


def test_frozen_statistics_standardise_every_layer():
    generator, x, seen = random_generator(norm="instance"), to_input(batch_of(small("paper")).crops[0]), []
    freeze(generator, pooled_statistics(generator, [x]))
    for _, unit in generator.named_units():
        unit.register_forward_hook(lambda _, __, y: seen.append(torch.std_mean(y, (0, 2, 3))))
    generator(x)
    assert len(seen) == 9
    assert all((std - 1).abs().max() < 0.03 and mean.abs().max() < 0.02 for std, mean in seen)


def test_the_paper_preset_is_the_published_recipe():
    recipe = choose_recipe(TrainOptions(preset="paper"), 1, 512, 7592 * 384**2, processes=4)
    assert (recipe.steps, recipe.batch_size, recipe.blocks, recipe.width) == (20 * 7592 // 4, 4, 6, 64)
    assert (recipe.cycle, recipe.embedding, recipe.guide, recipe.jitter, recipe.freeze) == (
        10,
        10,
        0,
        0,
        False,
    )
    rates = [recipe.rate(recipe.steps * quarter // 4, None) for quarter in range(5)]
    assert rates == pytest.approx([2e-4, 2e-4, 2e-4, 1e-4, 0])


def test_jitter_changes_stains_and_hardly_glass():
    x = to_input(torch.from_numpy(tissue(64, 64))[None]).repeat(64, 1, 1, 1)
    x[..., :8] = 0.95
    change = (jitter_stains(x, torch.Generator().manual_seed(0)) - x).abs()
    assert change[x < 0.3].mean() > 1.5 * change[..., :8].mean()
    assert change[..., :8].max() < 10 / 127.5
    assert torch.allclose(restain(x, draw_stains(64, torch.Generator(), 0)), x, atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8), (1, 9)])
def test_muon_evens_out_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, shape[1])
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.allclose(u.T @ orthogonalised(matrix) @ v.T, torch.eye(min(shape)), atol=0.35)
