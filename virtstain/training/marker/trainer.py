"""The steps of a run: first the marker branch, and then the painter, while the marker branch is fixed."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets.kernels import Target
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.nets.pixels import to_input
from virtstain.slides.labels import UNKNOWN
from virtstain.training.marker.batches import MarkerBatch, PainterBatch
from virtstain.training.marker.label_maps import SURE
from virtstain.training.marker.painter_gan import PAINTER_TERMS, PainterGan
from virtstain.training.marker.recipe import MarkerRecipe, rate_share
from virtstain.training.state import State, load_state, state_of

_CONFIDENT = 0.8
"""The averaged network's label is taken where it gives either class this probability."""
_FITTING_RATE, _ADVERSARIAL_RATE, _NEW_NETWORK_RATE = 4e-3, 2e-4, 1e-3


class MarkerTrainer:
    terms = ("marker", "consistency", *PAINTER_TERMS)

    def __init__(self, network: MarkerNetwork, recipe: MarkerRecipe, target: Target) -> None:
        self._recipe, self._target = recipe, target
        self._network = network.requires_grad_(True)
        self.averaged = copy.deepcopy(network).requires_grad_(False).eval()
        """A running mean of the weights. It is what is validated and saved."""
        self._gan = PainterGan(network, recipe)
        self._modules = nn.ModuleDict({"network": network, "averaged": self.averaged})
        self._modules.update({"reverse": self._gan.reverse, "discriminators": self._gan.discriminators})
        self._modules.to(target.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        branch = network.marker
        above = [*branch.laterals.parameters(), *branch.smooth.parameters(), *branch.head.parameters()]
        others = [*self._gan.reverse.parameters(), *self._gan.discriminators.parameters()]
        groups: list[dict[str, object]] = [
            {"params": list(branch.encoder.parameters())},
            {"params": above},
            {"params": list(network.painter.parameters()), "weight_decay": 0},
            {"params": others, "weight_decay": 0, "betas": (0.5, 0.999)},
        ]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)

    def step(self, step: int, batch: MarkerBatch | PainterBatch) -> Tensor:
        recipe, device = self._recipe, self._target.device
        batch = type(batch)(*(part.to(device) for part in batch))
        terms = torch.zeros(len(self.terms), device=device)
        # Gradients would underflow in fp16, so a GPU without bf16 trains in fp32.
        with torch.autocast(device.type, torch.bfloat16, enabled=self._target.dtype == torch.bfloat16):
            if isinstance(batch, MarkerBatch):
                part, age = "marker", step
                rate = recipe.learning_rate * rate_share(step, recipe.marker_steps)
                rates = [rate, 4 * rate, 0, 0]
                terms[:2] = self._marker_losses(batch, step)
            else:
                part, age = "painter", step - recipe.marker_steps
                rates = [0, 0, *self._painter_rates(age)]
                terms[2:] = self._gan.losses(batch, self.averaged)
        for group, rate in zip(self._optimiser.param_groups, rates, strict=True):
            group["lr"] = rate
        terms.sum().backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._average(part, age)
        return terms.detach()

    def state(self) -> State:
        return state_of(self._modules, self._optimiser)

    def restore(self, state: State, step: int) -> None:
        load_state(self._modules, self._optimiser, state)

    def _marker_losses(self, batch: MarkerBatch, step: int) -> Tensor:
        """Cross-entropy over the known pixels, and the disagreement between each crop's two views."""
        targets, is_known = batch.targets / SURE, batch.targets != UNKNOWN
        if count := len(batch.plain):
            guess = self.averaged.logits(to_input(batch.plain)).sigmoid()
            targets[:, -count:] = torch.where(is_known[:, -count:], targets[:, -count:], guess.round())
            is_known[:, -count:] |= torch.maximum(guess, 1 - guess) > _CONFIDENT
        self._network.marker.train(not self._recipe.is_adapting)
        # The second view is turned for the network, and its answer is turned back.
        turns = (0, 1 + step % 3)[: len(batch.pixels)]
        turned = torch.cat([view.rot90(n, (1, 2)) for view, n in zip(batch.pixels, turns, strict=True)])
        answers = self._network.logits(to_input(turned)).chunk(len(turns))
        logits = torch.stack([answer.rot90(-n, (1, 2)) for answer, n in zip(answers, turns, strict=True)])
        errors = F.binary_cross_entropy_with_logits(logits, targets.clamp(max=1), reduction="none")
        weights = is_known * (1 + (self._recipe.positive_weight - 1) * targets)
        labelled = (errors * weights).sum() / weights.sum().clamp(min=1)
        # The symmetric Kullback-Leibler divergence, which is 0 for one view.
        disagreement = ((logits[0].sigmoid() - logits[-1].sigmoid()) * (logits[0] - logits[-1])).mean() / 2
        return torch.stack((labelled, self._recipe.consistency * disagreement))

    def _painter_rates(self, age: int) -> tuple[float, float]:
        """The painter's, and that of the reverse generator and the discriminators."""
        if age < self._recipe.fitting_steps:
            return _FITTING_RATE * rate_share(age, self._recipe.fitting_steps), 0
        share = rate_share(age - self._recipe.fitting_steps, self._recipe.adversarial_steps)
        return _ADVERSARIAL_RATE * share, _NEW_NETWORK_RATE * share

    @torch.no_grad()
    def _average(self, part: str, age: int) -> None:
        """Over about the last twentieth of the steps so far."""
        means, weights = (
            [
                tensor
                for tensor in network.get_submodule(part).state_dict().values()
                if tensor.is_floating_point()
            ]
            for network in (self.averaged, self._network)
        )
        torch._foreach_lerp_(means, weights, 20 / (age + 20))
