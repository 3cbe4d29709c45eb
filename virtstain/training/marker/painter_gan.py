"""The painter's losses: those of an embedding-consistent CycleGAN (Lahiani et al. 2019), and an anchor.

Both generators find nuclei and protein. The painter draws them as IHC, and the reverse one as H&E in standard
colours, so the cycle need not carry a laboratory's colours through the IHC image. The marker map is an input
to the drawing and to the IHC discriminator, and gets no gradient.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets.colours import DYES
from virtstain.nets.critic import Critic
from virtstain.nets.marker.network import MarkerNetwork, Painter
from virtstain.nets.marker.painting import Shares, transmitted
from virtstain.nets.pixels import from_levels, to_input
from virtstain.training import losses
from virtstain.training.marker.batches import PainterBatch
from virtstain.training.marker.recipe import MarkerRecipe

PAINTER_TERMS: tuple[str, ...] = ("anchor", "adversarial", "cycle", "embedding", "discriminator")
_ANCHOR, _ADVERSARIAL, _CYCLE = 20, 0.25, 2
_DISCRIMINATOR_WIDTH = 16


class PainterGan:
    def __init__(self, network: MarkerNetwork, recipe: MarkerRecipe) -> None:
        self._network, self._recipe = network, recipe
        self.reverse = Painter()
        self.discriminators = nn.ModuleList(Critic(_DISCRIMINATOR_WIDTH, inputs) for inputs in (3, 4))
        """For H&E, and for IHC with its marker map."""

    def losses(self, batch: PainterBatch, marker_source: MarkerNetwork) -> Tensor:
        """Weighted, in the order of `PAINTER_TERMS`. No two of them train one weight against each other."""
        network, count = self._network, len(batch.ihc)
        # In the cycle the painter also sees drawn H&E, which must not shift its norms' statistics.
        network.painter.train(not count)
        source, wanted = to_input(batch.pixels), Shares(*batch.shares.unbind(3))
        shares, embedding = network.painter.separate(source)
        # Nuclei are few, and matter most.
        anchor = _ANCHOR * (2 * losses.distance(shares[0], wanted[0]) + losses.distance(shares[1], wanted[1]))
        if not count:
            return torch.cat((anchor[None], anchor.new_zeros(len(PAINTER_TERMS) - 1)))

        marker = marker_source.logits(to_input(batch.plain[:count])).sigmoid()
        real_he = _as_he(Shares(*(share[:count] for share in wanted)))
        fake_ihc = network.paint(source[:count], Shares(*(share[:count] for share in shares)), marker)
        back, fake_ihc_embedding = self.reverse.separate(fake_ihc)

        counterstain, chromogen, real_marker = batch.ihc.unbind(3)
        real_ihc = from_levels(transmitted((counterstain, chromogen), network.dyes))
        found, real_ihc_embedding = self.reverse.separate(real_ihc)
        fake_he = _as_he(found)
        again, fake_he_embedding = network.painter.separate(fake_he)

        cycle = losses.distance(_as_he(back), real_he)
        cycle = cycle + losses.distance(network.paint(fake_he, again, real_marker), real_ihc)
        consistency = losses.embedding(embedding[:count], fake_ihc_embedding)
        consistency = consistency + losses.embedding(real_ihc_embedding, fake_he_embedding)
        reals = real_he, torch.cat((real_ihc, _coarse(real_marker)), dim=1)
        fakes = fake_he, torch.cat((fake_ihc, _coarse(marker)), dim=1)
        adversarial = discriminator = anchor.new_zeros(())
        for judge, real, fake in zip(self.discriminators, reals, fakes, strict=True):
            adversarial = adversarial + losses.fooling(judge(fake, learning=False))
            discriminator = discriminator + losses.judging(judge(real), judge(fake.detach()))
        weighted = _ADVERSARIAL * adversarial, _CYCLE * cycle, self._recipe.embedding * consistency
        return torch.stack((anchor, *weighted, discriminator))


def _coarse(marker: Tensor) -> Tensor:
    """A real map comes from the chromogen, and its fine detail would give the real sections away."""
    return F.interpolate(F.avg_pool2d(marker[:, None], 16), marker.shape[1:], mode="bilinear")


def _as_he(shares: Shares) -> Tensor:
    amounts = 1.6 * shares.nucleus + 0.25 * shares.protein, 1.1 * shares.protein
    return from_levels(transmitted(amounts, shares.nucleus.new_tensor(DYES[:2])))
