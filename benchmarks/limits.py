"""The least time that the hardware needs: for arithmetic at its peak rate, and for the bare codecs."""

import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import virtstain
from benchmarks.harness import Bench
from benchmarks.inputs import MODEL_MPP, Codec, patch
from virtstain.nets import integers
from virtstain.nets.devices import choose_target
from virtstain.threads import worker_count

_RATES: dict[str, float] = {}


@torch.inference_mode()
def peak_flops(bench: Bench, precision: str | None = None) -> float:
    """The faster of a large matrix product and a convolution that fits the cache."""
    if (key := str(precision)) not in _RATES:
        target = bench.target
        x, weight, bias = torch.randn(1, 256, 34, 514), torch.randn(256, 256, 3, 3), torch.zeros(256)
        if precision == "int8":
            x, product = x.to(torch.uint8, memory_format=torch.channels_last), 0
            convolve = integers.convolution(weight, bias, 1, False, bias)
        else:
            target = choose_target(str(target.device), precision) if precision else target
            side = 8192 if bench.on_gpu else 2048
            matrix, x = target.put(torch.randn(side, side)), target.put(x)
            product = 2 * side**3 / bench.seconds(lambda: matrix @ matrix, 10)
            convolve = target.convolution(weight, bias, 1, False)
        _RATES[key] = max(product, 2 * 32 * 512 * weight.numel() / bench.seconds(lambda: convolve(x), 20))
    return _RATES[key]


def flops(work: Callable[[], object]) -> int:
    """In the convolutions and matrix products of this thread."""
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@cache
def flops_a_pixel(model: str) -> float:
    return flops(lambda: virtstain.load_model(model).generator(torch.zeros(1, 3, 32, 32))) / 32**2


def coding(bench: Bench, work: Callable[[object], object], given: object) -> float:
    """Seconds a pixel on all cores, from one core's time for the tile `tissue()`."""
    return bench.seconds(lambda: work(given), 10) / 512**2 / worker_count()


def tissue(mpp: float = MODEL_MPP) -> np.ndarray:
    return patch(mpp)[:512, :512].copy()


def decoding(bench: Bench, codec: Codec, mpp: float = MODEL_MPP) -> float:
    return coding(bench, codec.decode, codec.encode(tissue(mpp)))


def writing(folder: Path, size: int) -> float:
    """Seconds until `size` bytes are on the disk."""
    data, started = np.random.default_rng(0).bytes(min(size, 1 << 24)), time.perf_counter()
    with (folder / "probe").open("wb") as stream:
        while stream.tell() < size:
            stream.write(data[: size - stream.tell()])
        stream.flush()
        os.fsync(stream.fileno())
    seconds = time.perf_counter() - started
    (folder / "probe").unlink()
    return seconds


def on_one_core(bench: Bench, work: Callable[[], object]) -> float:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = bench.seconds(work, 20)
    torch.set_num_threads(threads)
    return seconds
