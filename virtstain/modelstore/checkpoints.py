"""Recognising CycleGAN, CUT and ASP generator checkpoints from their keys and shapes alone."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor

from virtstain.errors import ModelError
from virtstain.nets.architecture import Architecture
from virtstain.nets.generator import BLUR_DOWN, BLUR_UP, Generator, blur_kernel
from virtstain.nets.weight_files import load_torch_file, reading_weights

Layer = dict[str, Tensor]

_KEY = re.compile(r"model\.(\d+)(?:\.conv_block\.(\d+))?\.(\w+)")
_WRAPPER = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")
_OTHER_NETWORKS = {"model.model.": "a U-Net generator", "downsampleblock": "a URUST generator"}
_NORM_NAMES = {"running_mean": "mean", "running_var": "variance", "weight": "gain", "bias": "offset"}
_MAX_WEIGHTS = 10**9
_SUPPORTED = (
    "virtstain imports the ResNet generators of CycleGAN, CUT and ASP (files like latest_net_G_A.pth)."
)


class _Unsupported(Exception):
    """Its message completes "the file holds ..."."""


@dataclass
class _Conv:
    weight: Tensor
    bias: Tensor | None
    in_block: bool
    norm: Layer | None = None


def find_checkpoint(path: Path) -> Path:
    """`path` itself, or the latest A-to-B generator in a training run's folder."""
    if not path.exists():
        raise ModelError(f"{path} does not exist. Give a checkpoint file or the folder of a training run.")
    if not path.is_dir():
        return path
    epochs: dict[float, list[Path]] = {}
    for file in sorted(path.iterdir()):
        if match := re.fullmatch(r"(.*?)_?net_G(?:_A)?\.pth", file.name, re.IGNORECASE):
            prefix = match[1].lower()
            epoch = float("inf") if prefix == "latest" else int(prefix) if prefix.isdecimal() else -1
            epochs.setdefault(epoch, []).append(file)
    if not epochs:
        raise ModelError(f"{path} holds no file named like latest_net_G_A.pth. Name the checkpoint itself.")
    latest = epochs[max(epochs)]
    if len(latest) > 1:
        raise ModelError(f"{path} holds several generators: {', '.join(f.name for f in latest)}. Name one.")
    return latest[0]


def read_checkpoint(path: Path) -> Generator:
    """Load a bare state dict, without running any code from the file."""
    with reading_weights(path, "Save the generator with torch.save(generator.state_dict(), path)."):
        state = load_torch_file(path)
    try:
        return _generator(_layers(state))
    except _Unsupported as what:
        raise ModelError(f"{path} holds {what}. {_SUPPORTED}") from what
    except (RuntimeError, IndexError) as error:
        raise ModelError(
            f"{path} holds tensors of shapes or types that fit no layer. {_SUPPORTED}"
        ) from error


def _layers(state: object) -> list[tuple[bool, Layer]]:
    """Each layer's tensors in running order, with whether it sits in a residual block."""
    if not isinstance(state, dict) or not state or not all(isinstance(v, Tensor) for v in state.values()):
        raise _Unsupported("something other than one network's state dict")
    # A view can claim any shape for a few bytes.
    if sum(tensor.numel() for tensor in state.values()) > _MAX_WEIGHTS:
        raise _Unsupported("over a billion weights")
    tensors = {_WRAPPER.sub("", str(key)): tensor for key, tensor in state.items()}
    for prefix, name in _OTHER_NETWORKS.items():
        if any(key.startswith(prefix) for key in tensors):
            raise _Unsupported(name)
    layers: dict[tuple[int, int], Layer] = {}
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if match is None:
            raise _Unsupported(f"an unknown network, with the key {key!r}")
        if tensor.is_complex() or not tensor.numel():
            raise _Unsupported(f"no real values for {key!r}")
        layers.setdefault((int(match[1]), int(match[2] or -1)), {})[match[3]] = tensor.float()
    return [(inner >= 0, layer) for (_, inner), layer in sorted(layers.items())]


def _generator(layers: list[tuple[bool, Layer]]) -> Generator:
    convs, blurs = _classify(layers)
    architecture = _architecture(convs, blurs)
    with torch.device("meta"):  # nothing is allocated until the shapes are known to fit
        generator = Generator(architecture)
    names = [name for name, _ in generator.named_units()]
    state: Layer = {}
    for name, conv in zip([f"{name}.conv" for name in names] + ["head"], convs, strict=True):
        state[f"{name}.weight"] = conv.weight
        outputs = generator.get_submodule(name).get_parameter("bias")
        state[f"{name}.bias"] = torch.zeros(len(outputs)) if conv.bias is None else conv.bias
    if architecture.norm == "fixed":
        for name, conv in zip(names, convs, strict=False):
            norm = conv.norm or {}
            state |= {f"{name}.norm.{ours}": norm[key] for key, ours in _NORM_NAMES.items() if key in norm}
    if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in generator.state_dict().items()}:
        raise _Unsupported(f"layers that do not fit a {architecture}")
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise _Unsupported("weights that are not finite, from a training run that diverged")
    generator = Generator(architecture)
    generator.load_state_dict(state)
    return generator.eval()


def _classify(layers: list[tuple[bool, Layer]]) -> tuple[list[_Conv], list[Tensor]]:
    """Tell convolutions, norms and blurs apart by their tensors: dropout and padding shift the indices."""
    convs: list[_Conv] = []
    blurs = []
    for in_block, layer in layers:
        weight = _spectral_weight(layer) if "weight_orig" in layer else layer.get("weight")
        if "filt" in layer:
            blurs.append(layer["filt"])
        elif weight is not None and weight.ndim == 4:
            convs.append(_Conv(weight, layer.get("bias"), in_block))
        elif convs and weight is not None:
            convs[-1].norm = layer
        # Running statistics without a weight are old instance norm, which never used them.
    return convs, blurs


def _spectral_weight(layer: Layer) -> Tensor:
    if not {"weight_u", "weight_v"} <= layer.keys():
        raise _Unsupported("spectral norm without its vectors")
    weight, u, v = layer["weight_orig"], layer["weight_u"], layer["weight_v"]
    # A transposed convolution's outputs are its second axis.
    for matrix in (weight.flatten(1), weight.transpose(0, 1).flatten(1)):
        if matrix.shape == (u.numel(), v.numel()):
            return weight / (u @ matrix @ v)
    raise _Unsupported("spectral norm whose vectors do not fit its weights")


def _architecture(convs: list[_Conv], blurs: list[Tensor]) -> Architecture:
    if convs and convs[0].weight.shape[-1] == 4:
        raise _Unsupported("a discriminator, not a generator")
    inner = len(convs) - 6
    if inner % 2 or [conv.in_block for conv in convs] != [False] * 3 + [True] * inner + [False] * 3:
        raise _Unsupported("a network that is not two downsamplings, residual blocks and two upsamplings")
    stem, head = convs[0], convs[-1]
    if (stem.weight.shape[1], head.weight.shape[0]) != (3, 3):
        raise _Unsupported(f"a {stem.weight.shape[1]}-to-{head.weight.shape[0]} channel generator, not RGB")
    kernels = {len(taps): blur_kernel(taps, 1, stem.weight) for taps in (BLUR_DOWN, BLUR_UP)}
    for blur in blurs:
        expected = kernels.get(blur.shape[-1]) if blur.ndim == 4 else None
        if expected is None or blur.shape[1:] != expected.shape[1:] or not blur.allclose(expected):
            raise _Unsupported("anti-aliasing filters other than CUT's")
    sizes = {blur.shape[-1] for blur in blurs}
    if stem.norm is not None and "running_mean" not in stem.norm:
        raise _Unsupported("a generator with group norm or learned instance norm")
    try:
        return Architecture(
            width=len(stem.weight),
            blocks=inner // 2,
            # Instance norm leaves no tensors, but the original code gives convolutions a bias only with it.
            norm="fixed" if stem.norm is not None else "none" if stem.bias is None else "instance",
            down="blur" if len(BLUR_DOWN) in sizes else "stride",
            up="blur" if len(BLUR_UP) in sizes else "transpose",
        )
    except ValidationError as error:
        raise _Unsupported("a generator wider than 512 channels or deeper than 64 blocks") from error
