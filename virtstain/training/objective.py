"""The embedding-consistent CycleGAN (Lahiani et al. 2019, Eq. 2), as one differentiable function."""

import torch
from torch import Tensor, nn

from virtstain.nets.colours import restain
from virtstain.nets.critic import Critic
from virtstain.nets.generator import Generator
from virtstain.nets.pixels import to_input
from virtstain.nets.trainable import trainable
from virtstain.training import losses
from virtstain.training.batches import Batch
from virtstain.training.ranks import Ranks
from virtstain.training.recipes import Recipe

TERMS = ("adversarial", "cycle", "identity", "embedding", "guide", "inversion", "critic")


class Objective(nn.Module):
    """Index 0 is the source and 1 the target: `generators[n]` starts from stain n; `critics[n]` judges it.

    Each term reaches only the generators or only the critics. So one backward pass gives the gradients of
    CycleGAN's two alternating steps.
    """

    def __init__(
        self,
        generators: list[Generator],
        critics: list[Critic],
        pools: Tensor,
        recipe: Recipe,
        ranks: Ranks,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self._dtype, self._recipe, self._ranks, self._pools = ranks.target.dtype, recipe, ranks, pools
        self.to_target, self.to_source = (trainable(generator, self._dtype) for generator in generators)
        self.critics = nn.ModuleList(critics)
        self._generate, self._judge = self.generate, self.judge
        if compiled:
            # This mode records CUDA graphs, forward and backward. torch has open faults in those under DDP.
            mode = "reduce-overhead" if ranks.target.device.type == "cuda" and ranks.count == 1 else None
            self._generate = torch.compile(self.generate, dynamic=False, mode=mode)
            self._judge = torch.compile(self.judge, dynamic=False, mode=mode)

    def forward(self, batch: Batch) -> Tensor:
        """The weighted `TERMS`."""
        terms, generated = self._generate(batch.crops, batch.guides, batch.stains)
        pooled = torch.stack(list(map(self._pooled, generated, self._pools, batch.slots)))
        return torch.cat((terms, self._judge(batch.crops, pooled)[None]))

    def generate(self, crops: Tensor, guides: Tensor, stains: Tensor) -> tuple[Tensor, Tensor]:
        """The generators' terms, and the generated source and target images."""
        recipe, (source, target) = self._recipe, map(to_input, crops)
        # Only the input is jittered. A cycle that had to restore the jitter would hide it in the output.
        shown = restain(source, stains) if recipe.jitter else source
        there, fake_target = self._one_way(0, shown, source, target, guides[0])
        back, fake_source = self._one_way(1, target, target, source, guides[1])
        return there + back, torch.stack((fake_source, fake_target)).detach()

    def judge(self, crops: Tensor, generated: Tensor) -> Tensor:
        scores = (
            critic(torch.cat((to_input(real), fake)), self._dtype).chunk(2)
            for critic, real, fake in zip(self.critics, crops, generated, strict=True)
        )
        return torch.stack([losses.judging(*pair) for pair in scores]).sum()

    def _one_way(
        self, side: int, shown: Tensor, start: Tensor, other: Tensor, guide: Tensor
    ) -> tuple[Tensor, Tensor]:
        recipe = self._recipe
        there, back = (self.to_source, self.to_target) if side else (self.to_target, self.to_source)
        # The identity's images ride in the same batch.
        embeddings = there.encode(torch.cat((shown, other)))
        fake, same = there.decode(embeddings).chunk(2)
        again = back.encode(fake)
        guide = to_input(guide)
        terms = (
            losses.fooling(self.critics[1 - side](fake, self._dtype, learning=False)),
            recipe.cycle * losses.distance(back.decode(again), start),
            recipe.identity * losses.distance(same, other),
            recipe.embedding * losses.embedding(embeddings[: len(shown)], again),
            recipe.guide * losses.guiding(fake, guide[:, :3], guide[:, 3:] > 0),
            recipe.inversion * losses.inversion(start, fake),
        )
        return torch.stack(terms), fake

    def _pooled(self, images: Tensor, pool: Tensor, slots: Tensor) -> Tensor:
        """Every process keeps the same pool, of everyone's images."""
        share = self._ranks.share(self._recipe.batch_size)
        return through_pool(self._ranks.gather(images), pool, slots)[share.start : share.stop]


def through_pool(images: Tensor, pool: Tensor, slots: Tensor) -> Tensor:
    """Show the critic earlier images too (Shrivastava et al. 2017)."""
    earlier, (stored, swapped) = pool[slots[0]], slots[1:, :, None, None, None] > 0
    pool[slots[0]] = torch.where(stored, images.to(pool.dtype), earlier)
    return torch.where(swapped, earlier, images)
