"""A training step as a research script would write it: fp32, eager, the generators and then the critics."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets.colours import restain
from virtstain.nets.critic import Critic
from virtstain.training.batches import Batch
from virtstain.training.cyclegan import CycleGan
from virtstain.training.recipes import Recipe


class PlainStep:
    """Starts from the weights of `gan`. Its image pool is still filling, so the critics see new images."""

    def __init__(self, gan: CycleGan, recipe: Recipe) -> None:
        self.recipe = recipe
        self.generators = nn.ModuleList(copy.deepcopy(gan.generators)).to(
            memory_format=torch.contiguous_format
        )
        self.critics = nn.ModuleList(map(_patch_gan, gan.critics))
        self.averaged = copy.deepcopy(self.generators)
        self.optimisers = [
            torch.optim.Adam(networks.parameters(), recipe.learning_rate, (0.5, 0.999))
            for networks in (self.generators, self.critics)
        ]

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        recipe, device = self.recipe, next(self.critics.parameters()).device
        (x, y), guides = (t.to(device).permute(0, 1, 4, 2, 3).contiguous() / 127.5 - 1 for t in batch[:2])
        (g, f), (d_x, d_y) = self.generators, self.critics
        shown = restain(x, batch.stains.to(device)) if recipe.jitter else x
        e_x, e_y = g.encode(shown), f.encode(y)
        fake_y, fake_x = g.decode(e_x), f.decode(e_y)
        e_fake_y, e_fake_x = f.encode(fake_y), g.encode(fake_x)
        self.critics.requires_grad_(False)
        terms = {
            "adversarial": _toward(d_y(fake_y), 1) + _toward(d_x(fake_x), 1),
            "cycle": recipe.cycle * (F.l1_loss(f.decode(e_fake_y), x) + F.l1_loss(g.decode(e_fake_x), y)),
            "identity": recipe.identity * (F.l1_loss(g(y), y) + F.l1_loss(f(x), x)),
            "embedding": recipe.embedding * (_rms(e_x - e_fake_y) + _rms(e_y - e_fake_x)),
            "guide": recipe.guide * (_guided(fake_y, guides[0]) + _guided(fake_x, guides[1])),
            "inversion": recipe.inversion * (_uncorrelated(x, fake_y) + _uncorrelated(y, fake_x)),
        }
        self._descend(0, sum(terms.values()))
        self.critics.requires_grad_(True)
        terms["critic"] = sum(
            (_toward(d(real), 1) + _toward(d(fake.detach()), 0)) / 2
            for d, real, fake in ((d_x, x, fake_x), (d_y, y, fake_y))
        )
        self._descend(1, terms["critic"])
        with torch.no_grad():
            for mean, weight in zip(self.averaged.parameters(), self.generators.parameters(), strict=True):
                mean.lerp_(weight, 1 - recipe.average)
        return {name: value.detach() for name, value in terms.items()}

    def _descend(self, which: int, loss: Tensor) -> None:
        self.optimisers[which].zero_grad()
        loss.backward()
        self.optimisers[which].step()


def _patch_gan(critic: Critic) -> nn.Sequential:
    first, *middle, last = copy.deepcopy(critic).to(memory_format=torch.contiguous_format).layers
    layers = [first, nn.LeakyReLU(0.2)]
    for conv in middle:
        layers += [conv, nn.InstanceNorm2d(conv.out_channels), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, last)


def _toward(scores: Tensor, label: float) -> Tensor:
    return F.mse_loss(scores, torch.full_like(scores, label))


def _rms(difference: Tensor) -> Tensor:
    return (difference.flatten(1).norm(dim=1) / difference[0].numel() ** 0.5).mean()


def _guided(image: Tensor, guide: Tensor) -> Tensor:
    errors = (F.adaptive_avg_pool2d(image, guide.shape[2:]) - guide[:, :3]).abs()
    return errors.where(guide[:, 3:] > 0, 0).mean()


def _uncorrelated(a: Tensor, b: Tensor) -> Tensor:
    p, q = ((x.permute(0, 2, 3, 1) @ x.new_tensor((0.299, 0.587, 0.114))).flatten(1) for x in (a, b))
    covariance = (p * q).mean(1) - p.mean(1) * q.mean(1)
    return (
        1 - covariance / ((p.var(1, correction=0) + 4e-4) * (q.var(1, correction=0) + 4e-4)).sqrt()
    ).mean()
