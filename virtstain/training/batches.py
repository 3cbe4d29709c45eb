"""A step's crops and random choices. They depend only on the seed, the step and the place in the batch, so
resuming, or another number of processes, changes nothing."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from virtstain.inference.transfer import Transfer
from virtstain.nets.colours import draw_stains
from virtstain.training.crops import Cutter, turned
from virtstain.training.recipes import Recipe


class Batch(NamedTuple):
    """The first axis of all but `stains` is the source, then the target."""

    crops: Tensor
    guides: Tensor
    stains: Tensor
    slots: Tensor
    """For every image of the whole batch: its place in the image pool, and whether it is stored there and
    whether it is swapped for what was there."""


@dataclass(frozen=True)
class Batches:
    cutters: tuple[Cutter, Cutter]
    recipe: Recipe
    share: range
    transfer: Transfer

    def __call__(self, step: int) -> Batch:
        """Safe from reader threads."""
        recipe, cut = self.recipe, []
        for side, cutter in enumerate(self.cutters):
            for index in self.share:
                rng = np.random.default_rng((recipe.seed, 0, step, side, index))
                pose = int(rng.integers(recipe.poses))
                images = cutter.cut(rng, pool=recipe.guide_pool if recipe.guide else None)
                cut.append([turned(image, pose) for image in images])
        crops, guides = (
            self.transfer.stage(np.stack(images)).unflatten(0, (2, -1)) for images in zip(*cut, strict=True)
        )
        rng = np.random.default_rng((recipe.seed, 1, step))
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        stains = draw_stains(recipe.batch_size, generator, recipe.jitter)[self.share.start : self.share.stop]
        slots = [pool_slots(rng, step, recipe.batch_size, recipe.pool) for _ in self.cutters]
        return Batch(crops, guides, stains, torch.tensor(np.array(slots)))


def pool_slots(rng: np.random.Generator, step: int, count: int, size: int) -> list[np.ndarray]:
    """The pool fills first. After that, each image has an even chance to be swapped."""
    size, numbers = max(size, count), step * count + np.arange(count)
    if numbers[0] < size:
        return [numbers % size, numbers < size, np.zeros(count, int)]
    swapped = rng.random(count) < 0.5
    return [rng.permutation(size)[:count], swapped, swapped]
