"""How far each number format is from fp32, on real tissue where there is some."""

import copy

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import virtstain
from benchmarks.harness import Bench
from benchmarks.inputs import MODEL_MPP
from virtstain import Box, InferOptions, Specimen
from virtstain.nets.fp8 import has_fp8
from virtstain.nets.generator import Block
from virtstain.nets.integers import cpu_has_int8
from virtstain.nets.pixels import to_input, to_pixels

FIELDS = {
    "sections/pancreas-he.svs": (None, 10752, 8704),
    "sections/node-he.jpg": (1, 6000, 1400),
    "sections/biopsy-he.jpg": (1.011, 2900, 3500),
    "slides/CMU-1-Small-Region.svs": (None, 700, 900),
}
"""Each slide's pixel size, if it records none, and the corner of a field of its tissue."""
_TOP_E4M3 = 448


def run(bench: Bench) -> None:
    side, data = 128 if bench.quick else 512, bench.real_data()
    fields = [Specimen(dense=True).render(Box(0, 0, side, side))] if data is None else []
    for name, (mpp, x, y) in FIELDS.items() if data else ():
        with virtstain.open_slide(data / name, mpp) as slide:
            view = slide.at(MODEL_MPP)
            fields.append(view.read(Box(int(x / view.downsample), int(y / view.downsample), side, side)))
    precisions = (
        ["fp16", "bf16", *["fp8"] * has_fp8(bench.target.device)]
        if bench.on_gpu
        else ["bf16", *["int8"] * cpu_has_int8()]
    )
    for model in ("he-panck", "he-ck7", "he-ck7-fast"):
        exact = [_stained(bench, field, model, "fp32") for field in fields]
        for precision in (p for p in precisions if p != "fp8" or model == "he-ck7"):
            _report(
                bench,
                f"{model}, {precision}",
                exact,
                [_stained(bench, f, model, precision) for f in fields],
                45,
            )
    network = virtstain.load_model("he-ck7").generator
    exact, rounded = (
        [to_pixels(net(to_input(torch.from_numpy(field)[None]))).numpy() for field in fields]
        for net in (network, _in_fp8(network))
    )
    _report(bench, "he-ck7, FP8 in the trunk, simulated", exact, rounded, None)


def _stained(bench: Bench, field: np.ndarray, model: str, precision: str) -> np.ndarray:
    source, out = bench.folder / "field.png", bench.folder / "stained.png"
    Image.fromarray(field).save(source)
    options = {"slide_mpp": MODEL_MPP, "mask": False, "preview": False, "overwrite": True}
    virtstain.infer(
        source,
        out,
        InferOptions(device=str(bench.target.device), precision=precision, **options),
        model=model,
    )
    return np.array(Image.open(out))


def _report(
    bench: Bench, name: str, exact: list[np.ndarray], found: list[np.ndarray], least: float | None
) -> None:
    errors = [np.abs(a.astype(float) - b) for a, b in zip(exact, found, strict=True)]
    decibels = min(10 * np.log10(255**2 / np.mean(error**2)) for error in errors)
    worst = max(error.max() for error in errors)
    bench.report(f"{name}: worst pixel {worst:.0f} levels; worst field", decibels, "dB", least)


def _in_fp8(network: nn.Module) -> nn.Module:
    """At its best: each tensor and each filter is scaled to its own largest value, and all else is fp32."""

    def rounded(x: Tensor, largest: Tensor) -> Tensor:
        step = largest.clamp(min=1e-12) / _TOP_E4M3
        return (x / step).to(torch.float8_e4m3fn).float() * step

    network = copy.deepcopy(network)
    for block in (module for module in network.modules() if isinstance(module, Block)):
        for conv in (block.first.conv, block.second.conv):
            conv.weight.copy_(rounded(conv.weight, conv.weight.abs().amax((1, 2, 3), keepdim=True)))
            conv.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], inputs[0].abs().max()))
    return network
