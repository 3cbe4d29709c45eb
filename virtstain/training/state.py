"""Networks and optimisers as named tensors, for checkpoints."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

State = dict[str, Tensor]


def state_of(networks: nn.Module, optimiser: Optimizer) -> State:
    """An optimiser's tensors are named after their parameter, so that their order does not matter."""
    state = {f"weights/{name}": tensor for name, tensor in networks.state_dict().items()}
    for name, parameter in networks.named_parameters():
        state |= {f"{kind}/{name}": tensor for kind, tensor in optimiser.state.get(parameter, {}).items()}
    return state


def load_state(networks: nn.Module, optimiser: Optimizer, state: Mapping[str, Tensor]) -> None:
    networks.load_state_dict({name: state[f"weights/{name}"] for name in networks.state_dict()})
    parameters = dict(networks.named_parameters())
    for key, tensor in state.items():
        kind, _, name = key.partition("/")
        if kind != "weights" and name in parameters:
            parameter = parameters[name]
            # Fused optimisers take for granted that their tensors are laid out like the parameter.
            like = torch.empty_like(parameter) if tensor.ndim else parameter.new_empty(())
            optimiser.state[parameter][kind] = like.copy_(tensor)
