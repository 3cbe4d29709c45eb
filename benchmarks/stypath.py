"""`stypath-augment` from files to files, beside two scripts that style one image at a time in memory.

The authors' script takes their 100 evaluations. The tuned one stops when its loss equals virtstain's.
"""

import os
import random
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import virtstain
from benchmarks.harness import Bench
from benchmarks.limits import peak_flops
from benchmarks.stypath_reference import (
    PlainLoss,
    colour_gap,
    descend,
    structure_kept,
    transfer_alone,
    write_random_vgg,
)
from virtstain.errors import ModelError
from virtstain.nets.devices import precision_of
from virtstain.slides.readers.base import Pixels
from virtstain.stypath.arrays import from_unit, to_unit
from virtstain.stypath.images import read_image
from virtstain.stypath.options import ITERATIONS, PAPER_ITERATIONS
from virtstain.stypath.stylist import style_target
from virtstain.tables import read_table

FLOP_PER_PIXEL = 531e3
"""Of one evaluation: the convolutions and the Gram matrices, forward and backward."""
_TILE = 256
_MOST_EVALUATIONS = 150
"""A script that is still behind then counts as having arrived, so no one pair can flatter virtstain much."""
_SAMPLED_EVALUATIONS = 10

Triple = tuple[Pixels, Pixels, Pixels]
"""Content, style and result."""


def run(bench: Bench) -> None:
    given = precision_of(bench.target)
    bench.target = style_target(str(bench.target.device), None if given == "fp16" else given)
    try:
        backbone = virtstain.load_backbone(notify=print).name
    except ModelError:
        backbone = str(write_random_vgg(bench.folder / "random.safetensors"))
    print(
        f"{Path(backbone).name}, {precision_of(bench.target)}, {'real' if _tiles() else 'generated'} tissue"
    )
    cores = torch.get_num_threads()
    if cores == 1 and not bench.on_gpu:
        print("One thread, so the comparisons are in processor time, which other jobs disturb little.")
        bench.seconds = _processor_seconds
    if bench.quick:
        _compare(bench, backbone, (48, 64), 2, 1, None)
    else:
        _compare(bench, backbone, (256, 256), *((256, 8, 8) if bench.on_gpu else (max(3 * cores, 6), 5, 2)))
        _compare(bench, backbone, (512, 682), *((48, 4, 3) if bench.on_gpu else (cores, 1, 2)))
    _memory(bench, backbone)


def _processor_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    return min(timeit.repeat(work, timer=time.process_time, repeat=repeats, number=1))


def _compare(
    bench: Bench, backbone: str, shape: tuple[int, int], count: int, compared: int, target: float | None
) -> None:
    """Ours makes `count` images, and each script the first `compared` of them."""
    name, device = f"{shape[0]} x {shape[1]}", bench.target.device
    ours, triples = _virtstain(bench, backbone, shape, count)
    limit = ITERATIONS * FLOP_PER_PIXEL * shape[0] * shape[1] / peak_flops(bench)
    bench.report(f"virtstain, {name}, {count} images, {ITERATIONS} evaluations", ours, "s each")
    bench.report("  the limit of its products at the peak rate", limit, "s each")
    gaps = [colour_gap(made, style) / colour_gap(content, style) for content, style, made in triples]
    bench.report("  colour gap to the style that is left, mean", 100 * np.mean(gaps), "%", most=100)
    kept = [structure_kept(content, made) for content, _, made in triples]
    bench.report("  correlation of lightness with the content, least", min(kept), "")

    plain = PlainLoss(virtstain.load_backbone(backbone)).to(device)
    pairs = [[to_unit(image).to(device) for image in triple[:2]] for triple in triples[:compared]]

    def judge(number: int, image: Tensor) -> float:
        """The fp32 loss of an image as it would be saved."""
        return exact[number](to_unit(from_unit(image.cpu())).to(device)).item()

    exact = [plain.of(*pair) for pair in pairs]
    goals = [judge(number, to_unit(made)) for number, (*_, made) in enumerate(triples[:compared])]
    is_whole = bench.on_gpu or max(shape) <= _TILE  # a large image would take a CPU minutes
    seconds, results = _authors(bench, plain, pairs, PAPER_ITERATIONS if is_whole else _SAMPLED_EVALUATIONS)
    sampled = "" if is_whole else f", from {_SAMPLED_EVALUATIONS}"
    bench.report(f"As the authors do, {PAPER_ITERATIONS} evaluations{sampled}", seconds, "s each")
    half = bench.target.dtype != torch.float32
    bench.report("  virtstain against it", seconds / ours, "x", target if half else None)
    if not is_whole:
        return
    ratios = [goal / judge(*result) for goal, result in zip(goals, enumerate(results), strict=True)]
    bench.report("  virtstain's final loss against it, mean", np.mean(ratios), "x")
    bench.report("  virtstain's final loss against it, worst image", max(ratios), "x", most=1.05)
    tuned = _tuned(bench, backbone)
    transfer_alone(tuned(*pairs[0]), pairs[0][0], 2)
    races = [_race(bench, tuned, pairs[n], partial(judge, n), goal) for n, goal in enumerate(goals)]
    times, evaluations = zip(*races, strict=True)
    print(f"A tuned script has virtstain's loss after {', '.join(map(str, evaluations))} evaluations.")
    bench.report("The tuned script, until then", np.mean(times), "s each")
    bench.report("  virtstain against it", np.mean(times) / ours, "x", 2)
    bench.report("  virtstain against its quickest image", min(times) / ours, "x")


def _virtstain(bench: Bench, backbone: str, shape: tuple[int, int], count: int) -> tuple[float, list[Triple]]:
    dataset = _dataset(bench.folder / str(shape[0]), shape, max(count, 8))
    options = partial(
        virtstain.AugmentOptions,
        backbone=backbone,
        per_class=count,
        device=str(bench.target.device),
        precision=precision_of(bench.target),
        overwrite=True,
    )
    if bench.on_gpu:  # the scripts are timed warm too
        virtstain.stypath_augment(dataset, options=options(iterations=2))
    out = bench.folder / "out"
    seconds = bench.seconds(lambda: virtstain.stypath_augment(dataset, out, options()))
    rows = read_table(out / "manifest.csv", ("image",)).rows
    folders = {"content": dataset, "style": dataset, "image": out}
    triples = [tuple(read_image(row.path(*place)) for place in folders.items()) for row in rows]
    return seconds / count, triples


def _authors(
    bench: Bench, plain: PlainLoss, pairs: list[list[Tensor]], evaluations: int
) -> tuple[float, list[Tensor]]:
    """Seconds an image, scaled to the paper's evaluations. Later ones cost more, so that favours them."""
    results = []

    def style_all() -> None:
        results.extend(transfer_alone(plain.of(*pair), pair[0], evaluations) for pair in pairs)

    transfer_alone(plain.of(*pairs[0]), pairs[0][0], 2)
    return bench.seconds(style_all) / len(pairs) * PAPER_ITERATIONS / evaluations, results


def _race(
    bench: Bench, loss_of: Callable, pair: list[Tensor], judge: Callable[[Tensor], float], goal: float
) -> tuple[float, int]:
    """The seconds and evaluations in which a script reaches `goal`. Its targets and the judging are free."""
    steps, seconds, taken = descend(loss_of(*pair), pair[0]), 0.0, []
    while len(taken) < _MOST_EVALUATIONS:
        seconds += bench.seconds(lambda: taken.append(next(steps)))
        image, own_loss = taken[-1]
        if own_loss < 1.05 * goal and judge(image) <= goal:
            break
    return seconds, len(taken)


def _tuned(bench: Bench, backbone: str) -> Callable:
    """The same script in mixed precision, channels last and compiled."""
    device, dtype = bench.target.device, bench.target.dtype
    loss = PlainLoss(virtstain.load_backbone(backbone)).to(device, memory_format=torch.channels_last)
    if not bench.quick:
        loss.compile(dynamic=False)
    mixed = torch.autocast(device.type, torch.bfloat16, dtype != torch.float32)
    return lambda content, style: mixed(mixed(loss.of)(content, style))


def _memory(bench: Bench, backbone: str) -> None:
    peaks = []
    for count in (20, 40) if bench.quick else (640, 6400) if bench.on_gpu else (200, 2000):
        dataset, added = _dataset(bench.folder / f"many-{count}", (_TILE, _TILE), count), count // 20
        options = "--per-class", added, "--iterations", 2, "--backbone", backbone
        seconds, peak = bench.command("stypath-augment", dataset, *options, "--device", bench.target.device)
        bench.report(f"The command on {count} images, adding {added} in 2 iterations", seconds, "s")
        bench.report("  peak memory", peak, "GB")
        peaks.append(peak)
    bench.report("Growth of memory", 100 * (peaks[1] / peaks[0] - 1), "%", most=20)


def _tiles() -> list[Path]:
    data = os.environ.get("VIRTSTAIN_TEST_DATA")
    return sorted(Path(data).glob("data/tiles/panda-gleason/*/*.jpeg")) if data else []


def _dataset(folder: Path, shape: tuple[int, int], count: int) -> Path:
    """A flat folder of JPEGs: mosaics of real tiles, or else generated tissue in many tints."""
    folder.mkdir()
    tiles, chance, specimen = _tiles(), random.Random(0), virtstain.Specimen(dense=True)
    whole = virtstain.Box.of_shape(shape)
    for number in range(count):
        if tiles:
            image = Image.new("RGB", shape[::-1])
            for box in whole.split(_TILE):
                image.paste(Image.fromarray(read_image(chance.choice(tiles))), (box.x, box.y))
        else:
            box = virtstain.Box(chance.randrange(2048), chance.randrange(1024), whole.width, whole.height)
            tint = [chance.uniform(0.6, 1.6) for _ in range(3)]
            image = Image.fromarray((255 * (specimen.render(box) / 255) ** tint).astype(np.uint8))
        image.save(folder / f"{number}.jpg", quality=95)
    return folder
