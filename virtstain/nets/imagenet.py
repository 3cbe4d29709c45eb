"""Networks trained on ImageNet: where their weights come from, and what they expect of their input."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from virtstain.errors import ModelError
from virtstain.nets.weight_files import load_torch_file, reading_weights

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class NotServed(ModelError):
    """The model hub did not hand out a model."""

    def __init__(self, repository: str, reason: str, remedy: str) -> None:
        super().__init__(f"{repository} cannot be had from the model hub ({reason}). {remedy}")
        self.reason = reason


def statistics(device: torch.device) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of pixels in [0, 1], shaped for (N, 3, H, W)."""
    mean, std = torch.tensor((MEAN, STD), device=device)[..., None, None]
    return mean, std


def download(repository: str, remedy: str) -> Path:
    """The weights of a model on the Hugging Face hub, which keeps them in its cache."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        # A 403 arrives as the cause of a complaint about the cache.
        response = getattr(error.__cause__, "response", getattr(error, "response", None))
        reason = "no connection" if response is None else f"HTTP {response.status_code}"
        raise NotServed(repository, reason, remedy) from error
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between releases
        raise ModelError(f"The download of {repository} failed: {error}. Try again.") from error


def read_weights(path: Path, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """The wanted tensors of a safetensors or PyTorch file, in fp32. No code in the file is run."""
    with reading_weights(path, "Give a .safetensors file, or a state dict from torch.save."):
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                state = {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
        else:
            state = load_torch_file(path)
        weights = {name: tensor.float() for name, tensor in state.items() if wanted(name)}
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise ModelError(f"{path} holds weights that are not finite. Use another file.")
    return weights


def weights_hash(weights: Mapping[str, Tensor]) -> str:
    """The same for equal tensors, whichever kind of file they came from."""
    hashed = hashlib.sha256()
    for name in sorted(weights):
        hashed.update(weights[name].contiguous().numpy().tobytes())
    return hashed.hexdigest()
