"""Everything that changes while a CycleGAN trains, and one step of it."""

import copy
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from virtstain.inference.transfer import Transfer
from virtstain.nets.architecture import Architecture
from virtstain.nets.critic import Critic
from virtstain.nets.generator import Generator
from virtstain.training.batches import Batch
from virtstain.training.freezing import freeze, pooled_statistics
from virtstain.training.objective import TERMS, Objective
from virtstain.training.ranks import Ranks
from virtstain.training.recipes import Recipe
from virtstain.training.state import State, load_state, state_of

N = TypeVar("N", bound=nn.Module)

_MOST_HELD_STEPS = 500


def compiles_well(device: torch.device) -> bool:
    """On a CPU, convolutions take nine tenths of a step, and compiling cannot shorten them."""
    has_triton = device.type == "cuda" and importlib.util.find_spec("triton") is not None
    return has_triton and torch.cuda.get_device_capability(device) >= (7, 0)


class CycleGan:
    """`given` are generators to start from: the forward one, and perhaps the reverse.

    `sample(side)` gives batches of that stain, over which statistics are pooled when they are frozen.
    """

    terms = TERMS

    def __init__(
        self,
        recipe: Recipe,
        ranks: Ranks,
        sample: Callable[[int], Iterable[Tensor]],
        given: Sequence[Generator] = (),
        compiled: bool = False,
    ) -> None:
        self._recipe, self._ranks, self._sample, self._compiled = recipe, ranks, sample, compiled
        self._given, device = len(given), ranks.target.device
        self._transfer = Transfer(device)
        architecture = Architecture(width=recipe.width, blocks=recipe.blocks)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(recipe.seed)
            self.generators = [*copy.deepcopy(given), *(_drawn(Generator(architecture)) for _ in "ab")][:2]
            self.critics = [_drawn(Critic(recipe.width)) for _ in "ab"]
        self.averaged = copy.deepcopy(self.generators) if recipe.average else self.generators
        """What is validated and saved."""
        parts: dict[str, Sequence[nn.Module]] = {"generators": self.generators, "critics": self.critics}
        parts |= {"averaged": self.averaged} if recipe.average else {}
        self._networks = nn.ModuleDict({name: nn.ModuleList(nets) for name, nets in parts.items()})
        self._networks.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        shape = 2, max(recipe.pool, recipe.batch_size), 3, recipe.crop_size, recipe.crop_size
        self._pools = torch.zeros(shape, dtype=torch.float16, device=device)
        self._scaler = torch.GradScaler(device.type, enabled=ranks.target.dtype == torch.float16)
        self._begin_phase(0)

    def step(self, step: int, batch: Batch) -> Tensor:
        if step == self._recipe.freeze_step:
            self._freeze(measure=True)
        rate = self._recipe.rate(
            step, self._since if self.generators[0].architecture.norm != "instance" else None
        )
        # A given generator waits until the new networks have something to tell it.
        waiting = self._given if step < min(self._recipe.steps // 10, _MOST_HELD_STEPS) else 0
        for number, group in enumerate(self._optimiser.param_groups):
            group["lr"] = 0.0 if number < waiting else rate
        if self._compiled:
            torch.compiler.cudagraph_mark_step_begin()
        terms: Tensor = self._objective(Batch(*map(self._transfer.send, batch)))
        self._scaler.scale(terms.sum()).backward()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()
        if self._recipe.average:
            age = step - self._since
            means, weights = self._followed
            with torch.no_grad():
                torch._foreach_lerp_(means, weights, 1 - min(self._recipe.average, age / (age + 9)))
        return terms.detach()

    def state(self) -> State:
        state = state_of(self._networks, self._optimiser) | {"pools": self._pools}
        if scaler := self._scaler.state_dict():
            state["scaler"] = torch.tensor((scaler["scale"], scaler["_growth_tracker"]))
        return state

    def restore(self, state: State, step: int) -> None:
        """Take up the `state` from after `step` steps."""
        if self._recipe.freeze_step is not None and step > self._recipe.freeze_step:
            self._freeze(measure=False)
        load_state(self._networks, self._optimiser, state)
        self._pools.copy_(state["pools"])
        if "scaler" in state and (scaler := self._scaler.state_dict()):
            scale, tracker = state["scaler"].tolist()
            self._scaler.load_state_dict(scaler | {"scale": scale, "_growth_tracker": int(tracker)})

    def _freeze(self, measure: bool) -> None:
        unfrozen = [side for side, net in enumerate(self.generators) if net.architecture.norm == "instance"]
        for side in unfrozen:
            generator, statistics = self.generators[side], None
            if measure:
                statistics = self._ranks.from_leader(
                    partial(pooled_statistics, generator, self._sample(side))
                )
            for network in {generator, self.averaged[side]}:
                freeze(network, statistics)
            self.averaged[side].load_state_dict(generator.state_dict())
        if unfrozen:
            self._begin_phase(self._recipe.freeze_step or 0)

    def _begin_phase(self, step: int) -> None:
        """Gradients change their scale with the norms, so Adam starts afresh."""
        self._since = step
        for generator in self.generators:
            generator.requires_grad_(True)
            for _, unit in generator.named_units():
                assert unit.conv.bias is not None
                unit.conv.bias.requires_grad_(generator.architecture.norm != "instance")
        groups = (*self.generators, nn.ModuleList(self.critics))
        self._optimiser = torch.optim.Adam(
            [{"params": [p for p in group.parameters() if p.requires_grad]} for group in groups],
            betas=(0.5, 0.999),
            fused=True,
        )
        self._followed: list[list[Tensor]] = [
            [p for net in nets for p in net.parameters()] for nets in (self.averaged, self.generators)
        ]
        self._objective: nn.Module = nn.Identity()  # the last phase's gradient hooks go first
        self._objective = Objective(
            self.generators, self.critics, self._pools, self._recipe, self._ranks, self._compiled
        )
        if self._ranks.count > 1:
            if self._compiled:
                # Each generator runs twice in a step, so the graph cannot be cut by parameter.
                torch._dynamo.config.optimize_ddp = False
            self._objective = DistributedDataParallel(self._objective)


def _drawn(network: N) -> N:
    """CycleGAN's initial weights."""
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.02 if parameter.ndim > 1 else 0)
    return network
