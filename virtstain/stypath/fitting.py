"""Training one classifier, with the paper's online augmentation."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.errors import DeviceError
from virtstain.nets import imagenet
from virtstain.nets.colours import jitter_stains
from virtstain.nets.densenet import DenseNet
from virtstain.nets.devices import tuned_for
from virtstain.nets.kernels import Target
from virtstain.nets.pixels import to_input
from virtstain.slides.readers.base import Pixels
from virtstain.stypath.classifier import Classifier, mixed_precision, seeded
from virtstain.stypath.options import ExperimentOptions
from virtstain.stypath.pretrained import Pretrained

_MOST_CROPPED, _MOST_TURNED = 0.3, math.pi / 2
_CHECK_EVERY = 50

Example = tuple[Pixels, int]
"""An image at the classifier's size, and the number of its class."""


def fit(
    start: Pretrained,
    examples: Sequence[Example],
    steps: int,
    jitter: bool,
    seed: int,
    options: ExperimentOptions,
    target: Target,
    stepped: Callable[[], None],
) -> Classifier:
    """`examples` are all that it sees. One seed gives every arm the same first weights."""
    size, device = options.train_batch_size, target.device
    chance, stains = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1)
    order, (mean, std) = _shuffled(len(examples), chance), imagenet.statistics(device)
    with seeded(seed, device), torch.enable_grad(), tuned_for(target):
        classifier = Classifier(start.card, start.network(), target)
        network = classifier.network.train()
        if device.type == "cuda":
            _capture(network, (size, 3, options.size, options.size), target)
        optimiser = torch.optim.Adam(network.parameters(), options.learning_rate, fused=True)
        for step in range(1, steps + 1):
            pixels, labels = zip(*(examples[index] for index in islice(order, size)), strict=True)
            x = move(to_input(torch.from_numpy(np.stack(pixels)).to(device)), draw_moves(size, chance))
            x = jitter_stains(x, stains) if jitter else x
            with mixed_precision(target, cached=False):
                logits = network(target.put(((x + 1) / 2 - mean) / std))
            loss = F.cross_entropy(logits, torch.tensor(labels, device=device))
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            if (step % _CHECK_EVERY == 0 or step == steps) and not loss.isfinite():
                raise DeviceError("Training diverged. Lower --learning-rate.")
            stepped()
    vars(network).pop("forward", None)  # the captured graphs, which fit only this batch size
    return classifier


def draw_moves(count: int, chance: torch.Generator) -> Tensor:
    """(count, 2, 3) affine maps. Each of two flips, a crop and a turn happens half of the time."""
    happens = (torch.rand(count, 4, generator=chance) < 0.5).float()
    amount = torch.rand(count, 5, generator=chance)
    kept = 1 - _MOST_CROPPED * amount[:, :2] * happens[:, 2:3]
    centre = (1 - kept) * (2 * amount[:, 2:4] - 1)
    angle = _MOST_TURNED * (2 * amount[:, 4] - 1) * happens[:, 3]
    turn = torch.stack((angle.cos(), -angle.sin(), angle.sin(), angle.cos()), 1).view(count, 2, 2)
    return torch.cat(((kept * (1 - 2 * happens[:, :2]))[..., None] * turn, centre[..., None]), 2)


def move(x: Tensor, moves: Tensor) -> Tensor:
    """In one resampling. The corners that a turn uncovers are filled by reflection."""
    grid = F.affine_grid(moves.to(x), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def _shuffled(count: int, chance: torch.Generator) -> Iterator[int]:
    while True:
        yield from torch.randperm(count, generator=chance).tolist()


def _capture(network: DenseNet, shape: tuple[int, ...], target: Target) -> None:
    """Replay both passes as CUDA graphs: at a batch of 10, launching the kernels costs more than they do."""
    gc.collect()  # the last classifier's graphs hold their memory until then
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    with torch.cuda.device(target.device), mixed_precision(target, cached=False):
        torch.cuda.make_graphed_callables(network, (target.put(torch.randn(shape)),))
    network.load_state_dict(before)  # the warm-up passes moved the norms' statistics
