"""A 3x3 convolution of FP8 tensors as one matrix product, in Triton, with all that follows it fused in."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

FP8 = torch.float8_e4m3fn
LAUNCH = {"num_warps": 8, "num_stages": 4}


def tiling(channels: int, large: bool) -> dict[str, int]:
    """`large` is for GPUs with over 200 kB of shared memory a block. Others have about 100."""
    return {
        "channels": channels,
        "block_m": 128,
        "block_n": math.gcd(channels, 256 if large else 128),
        "block_k": math.gcd(channels, 128 if large else 64),
    }


def convolve(
    x: Tensor, weights: tuple[Tensor, ...], gain: float, stream: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`y = scale * sum + bias` without padding, of (H, W, C) and `weights`: (C, 3, 3, C), scale and bias.

    Without `stream`, a ReLU follows. With it, its middle is added. The results are `gain * y` in FP8, and
    `y` in the stream's format if there is one.
    """
    height, width, channels = x.shape[0] - 2, x.shape[1] - 2, x.shape[2]
    narrow = x.new_empty(height, width, channels)
    wide = narrow if stream is None else stream.new_empty(narrow.shape)
    tiles = tiling(channels, x.is_cuda and torch.cuda.get_device_capability(x.device)[0] in (9, 10))
    programs = triton.cdiv(height * width, tiles["block_m"]) * (channels // tiles["block_n"])
    given = x, *weights, stream, narrow, wide, gain, height * width, width
    kernel[(programs,)](*given, **tiles, **LAUNCH)
    return narrow, wide


@triton.jit(do_not_specialize=["pixels", "width"])  # type: ignore[untyped-decorator]
def kernel(  # type: ignore[no-untyped-def]
    x,
    weight,
    scale,
    bias,
    stream,
    narrow,
    wide,
    gain,
    pixels,
    width,
    channels: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
):
    # Neighbouring programs read the same pixels, which stay in the L2 cache.
    m = tl.program_id(0) // (channels // block_n) * block_m + tl.arange(0, block_m)
    n = tl.program_id(0) % (channels // block_n) * block_n + tl.arange(0, block_n)
    k = tl.arange(0, block_k)
    # The last program reads the last pixel again, so that no load needs a mask.
    inside = tl.minimum(m, pixels - 1)
    row, column = inside // width, inside % width
    inputs = x + ((row * (width + 2) + column) * channels)[:, None] + k[None, :]
    weights = weight + (n * (9 * channels))[None, :] + k[:, None]
    total = tl.full((block_m, block_n), 0, tl.float32)
    for step in range(9 * channels // block_k):
        # The three taps of a row lie side by side in memory.
        down, across = step // (3 * channels // block_k), step % (3 * channels // block_k)
        shift = down * (width + 2) * channels + across * block_k
        total = tl.dot(tl.load(inputs + shift), tl.load(weights + step * block_k), total)
    y = total * tl.load(scale + n)[None, :] + tl.load(bias + n)[None, :]
    places, exists = (m * channels)[:, None] + n[None, :], (m < pixels)[:, None]
    if stream is None:
        y = tl.maximum(y, 0.0)
    else:
        y += tl.load(stream + (((row + 2) * (width + 4) + column + 2) * channels)[:, None] + n[None, :])
        tl.store(wide + places, y.to(wide.dtype.element_ty), exists)
    tl.store(narrow + places, (y * gain).to(tl.float8e4nv), exists)
