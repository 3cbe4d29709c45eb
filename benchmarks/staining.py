"""virtstain from file to closed pyramid, beside two scripts that run a ResNet-6 on pixels in memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import virtstain
from benchmarks.harness import Bench
from benchmarks.inputs import random_model, scan
from benchmarks.limits import flops_a_pixel, peak_flops
from virtstain.inference.stainers import FoldedStainer, Window
from virtstain.inference.transfer import Arriving
from virtstain.nets.architecture import Architecture
from virtstain.nets.devices import precision_of
from virtstain.nets.fast import PROBE_SPACING
from virtstain.nets.fp8 import has_fp8
from virtstain.nets.generator import Generator
from virtstain.nets.integers import cpu_has_int8
from virtstain.nets.pixels import to_input, to_pixels

WINDOW, OVERLAP = 512, 128


def run(bench: Bench) -> None:
    gpu, half = bench.on_gpu, bench.target.dtype != torch.float32
    side = 1024 if bench.quick else 40960 if gpu else 6144
    slide = scan(bench.folder, side)
    instance = random_model(bench.folder / "instance", Architecture())

    bench.report(
        "Limit of direct convolution at the peak rate",
        peak_flops(bench) / flops_a_pixel("he-ck7") / 1e6,
        "MP/s",
    )
    paper = _script(bench, batch=1, tuned=False)
    bench.report("The paper's recipe", paper, "MP/s")
    tuned = max(_script(bench, batch, tuned=True) for batch in ((16,) if gpu else (1, 4)))
    bench.report("A tuned script", tuned, "MP/s")

    _default_model(bench, scan(bench.folder, side if gpu else 2 * side), paper, tuned)
    ours = file_to_file(bench, slide, "he-ck7")
    bench.report("virtstain with he-ck7", ours, "MP/s", 320 if gpu else None)
    bench.report("  against the paper's recipe", ours / paper, "x", (10 if gpu else 3.3) if half else None)
    bench.report("  against the tuned script", ours / tuned, "x", 2)
    if gpu and has_fp8(bench.target.device):
        bench.report(
            "virtstain in FP8", file_to_file(replace(bench, precision="fp8"), slide, "he-ck7"), "MP/s", 600
        )
    elif not gpu and bench.precision is None and cpu_has_int8():
        bench.report("  the limit in int8", peak_flops(bench, "int8") / flops_a_pixel("he-ck7") / 1e6, "MP/s")
        floats = replace(bench, precision=precision_of(bench.target))
        bench.report(f"virtstain in {floats.precision}", file_to_file(floats, slide, "he-ck7"), "MP/s")
    local = file_to_file(bench, slide, instance)
    bench.report("virtstain, instance norm with local statistics", local, "MP/s")
    bench.report("  against the paper's recipe", local / paper, "x", (3 if gpu else 1.2) if half else None)

    if not gpu:
        # On a GPU, this is the work that the cores must keep up with.
        with patch.object(FoldedStainer, "run", _copy_core):
            large = scan(bench.folder, 4 * side, 1)
            bench.report("virtstain without the network", file_to_file(bench, large, "he-ck7"), "MP/s")

    seconds, peak = bench.command(
        "infer", slide, "--out", bench.folder / "cli.ome.tiff", "--model", "he-ck7", *bench.where
    )
    bench.report("he-ck7 as a command, start-up included", side**2 / seconds / 1e6, "MP/s")
    bench.report("  peak memory", peak, "GB", most=None if gpu else 3)


def _default_model(bench: Bench, slide: Path, paper: float, tuned: float) -> None:
    ours = file_to_file(bench, slide, "he-panck")
    bench.report("virtstain with he-panck, the default", ours, "MP/s")
    bench.report("  against the paper's recipe", ours / paper, "x", None if bench.on_gpu else 50)
    bench.report("  against the tuned script", ours / tuned, "x", 2)
    if not bench.on_gpu and bench.precision is None and cpu_has_int8():
        bench.report(
            "  the limit in int8", peak_flops(bench, "int8") / flops_a_pixel("he-panck") / 1e6, "MP/s"
        )
        for precision in dict.fromkeys((precision_of(bench.target), "fp32")):
            speed = file_to_file(replace(bench, precision=precision), slide, "he-panck")
            bench.report(f"  in {precision}", speed, "MP/s")
    with_map = file_to_file(bench, slide, "he-panck", marker_map=bench.folder / "map.ome.tiff")
    bench.report("  with its marker map", with_map, "MP/s")
    seconds, peak = bench.command("infer", slide, "--out", bench.folder / "default.ome.tiff", *bench.where)
    with virtstain.open_slide(bench.folder / "default.ome.tiff") as stained:
        bench.report("  as a command, start-up included", stained.bounds.area / seconds / 1e6, "MP/s")
    bench.report("  peak memory", peak, "GB", most=None if bench.on_gpu else 3)


def _copy_core(
    stainer: FoldedStainer, window: Window, *_: object
) -> Iterator[tuple[virtstain.Box, Arriving]]:
    core = window.pixels.numpy()[window.core.within(window.seen)].copy()
    embedding = torch.zeros(
        *window.core.lattice(PROBE_SPACING).shape, stainer.model.card.architecture.embedding_channels
    )
    yield window.core, Arriving(torch.from_numpy(core), torch.zeros(()), embedding, torch.empty(0))


def file_to_file(bench: Bench, slide: Path, model: Path | str, **more: object) -> float:
    infer = partial(virtstain.infer, slide, bench.folder / "out.ome.tiff", model=model)
    options = partial(bench.infer_options, **more)
    # The scripts are timed warm too. On a GPU this is where cuDNN tunes its kernels.
    infer(options(region=None if bench.on_gpu else virtstain.Box(0, 0, 512, 512)))
    result = infer(options())
    assert result.stained_pixels == result.width * result.height
    return result.stained_pixels / result.seconds / 1e6


@torch.inference_mode()
def _script(bench: Bench, batch: int, tuned: bool) -> float:
    device, dtype = bench.target.device, bench.target.dtype if tuned else torch.float32
    layout = torch.channels_last if tuned else torch.contiguous_format
    generator = Generator(Architecture()).eval().to(device, dtype, memory_format=layout)
    network = torch.compile(generator, dynamic=False) if tuned and not bench.quick else generator
    windows = torch.randint(256, (batch, WINDOW, WINDOW, 3), dtype=torch.uint8)
    steps, edge = 20 if bench.on_gpu else max(2 // batch, 1), OVERLAP // 2

    def stain() -> None:
        for _ in range(steps):
            x = to_input(windows.to(device)).to(dtype).contiguous(memory_format=layout)
            to_pixels(network(x)[:, :, edge:-edge, edge:-edge]).cpu()

    torch.backends.cudnn.benchmark = tuned
    seconds = bench.seconds(stain, repeats=1 if bench.quick else 5)
    return steps * batch * (WINDOW - OVERLAP) ** 2 / seconds / 1e6
