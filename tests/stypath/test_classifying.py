import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.stypath.tiles import tile
from virtstain.metrics.classification import gain_interval, retained_accuracy, uncertainty, weighted_accuracy
from virtstain.nets.kernels import Target
from virtstain.stypath.classifier import Classifier, ClassifierCard
from virtstain.stypath.fitting import draw_moves, move


def test_uncertainty_tells_doubt_within_passes_from_doubt_between_them():
    passes = np.array([[[1, 0], [1, 0]], [[0.5, 0.5], [0.5, 0.5]], [[1, 0], [0, 1]]])
    entropy, information = uncertainty(passes)
    assert (entropy, information) == (pytest.approx([0, 1, 1]), pytest.approx([0, 0, 1]))


@given(st.integers(1, 50), st.integers(1, 50))
def test_guessing_one_class_scores_a_half_whatever_its_size(first, second):
    labels = np.repeat([0, 2], (first, second))
    assert weighted_accuracy(labels, np.zeros_like(labels)) == 0.5


def test_the_most_doubtful_images_are_set_aside_first():
    labels, predicted, doubt = np.array([0, 1, 0, 1]), np.array([1, 1, 0, 1]), np.array([0.9, 0.1, 0.2, 0.3])
    assert retained_accuracy(labels, predicted, doubt, np.array([0.5, 0.75, 1])).tolist() == [1, 1, 0.75]


def test_a_gain_from_one_patient_is_not_significant_and_one_from_many_is():
    labels = np.arange(200) % 2
    before = np.where(np.arange(200) < 20, 1 - labels, labels)
    low, high = gain_interval(labels, before, labels, np.arange(200))
    assert (low, high) == pytest.approx((0.1 - 0.042, 0.1 + 0.042), abs=0.006)  # 1.96 binomial errors
    assert gain_interval(labels, before, labels, np.arange(200) // 20)[0] < 0


def test_equally_good_arms_are_seldom_told_apart_on_few_groups():
    rng, labels, groups, wrong = np.random.default_rng(0), np.arange(200) % 2, np.arange(200) // 40, 0
    for _ in range(200):
        base, *arms = (labels ^ (rng.random(200) < rng.uniform(0.1, 0.5, 5)[groups]) for _ in range(5))
        wrong += any(np.prod(gain_interval(labels, base, arm, groups, comparisons=4)) > 0 for arm in arms)
    assert wrong <= 0.08 * 200


def test_dropping_a_whole_class_is_no_gain():
    labels, doubt = np.array([0, 0, 1, 1]), np.array([0.1, 0.2, 0.8, 0.9])
    assert retained_accuracy(labels, np.zeros(4, int), doubt, np.array([0.5, 1])) == pytest.approx(
        [np.nan, 0.5], nan_ok=True
    )


def test_flips_crops_and_turns_have_the_papers_chances_and_ranges():
    moves = draw_moves(4000, torch.Generator().manual_seed(0))
    kept = moves[..., :2].norm(dim=2)
    flipped, turn = moves[:, (0, 1), (0, 1)] < 0, (moves[:, 1, 0] / moves[:, 1, 1]).atan().rad2deg()
    for happened in (*flipped.T, (kept < 0.9999).any(1), turn != 0):
        assert happened.float().mean() == pytest.approx(0.5, abs=0.03)
    assert [kept.min(), turn.min(), turn.max()] == pytest.approx([0.7, -90, 90], rel=0.01)
    assert (kept + moves[..., 2].abs()).max() <= 1.0001
    x = torch.rand(1, 3, 9, 9)
    torch.testing.assert_close(move(x, torch.tensor([[[-1.0, 0, 0], [0, 1, 0]]])), x.flip(3))


def test_grad_cam_is_its_definition():
    torch.manual_seed(1)
    card = ClassifierCard(blocks=(1, 1), growth=8, dropout=0.1, classes=("a", "b"), size=48)
    classifier, image = (
        Classifier(card, card.network(), Target(torch.device("cpu"), torch.float32)),
        tile(0, 48, 48),
    )
    torch.nn.init.uniform_(classifier.network.classifier.weight, -0.3, 1)
    maps = classifier.network.eval().features(classifier._input(image))
    for number, label in enumerate(card.classes):
        (gradient,) = torch.autograd.grad(classifier.network.head(maps)[0, number], maps)
        heat = (gradient.mean((2, 3), keepdim=True) * maps).sum(1, keepdim=True).relu()
        heat = F.interpolate(heat, 48, mode="bilinear")[0, 0].detach()
        assert classifier.grad_cam(image, label) == pytest.approx((heat / heat.max()).numpy(), abs=1e-4)
