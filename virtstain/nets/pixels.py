"""The one place where 8-bit pixels become tensors, and tensors pixels."""

import torch
from torch import Tensor

EXACT_GAIN = 128 / 127.5
"""What `to_exact_input` must be multiplied by to span [-1, 1]. Fast forms fold it into their first layer."""


def to_input(pixels: Tensor) -> Tensor:
    """uint8 (N, H, W, C) to float32 (N, C, H, W) in [-1, 1]."""
    return to_exact_input(pixels, torch.float32).mul_(EXACT_GAIN)


def to_exact_input(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `to_input`, but divided by 128, which leaves every grey level exact even in bfloat16."""
    return pixels.to(dtype).sub_(127.5).div_(128).permute(0, 3, 1, 2)


def to_pixels(output: Tensor) -> Tensor:
    """(N, C, H, W) in [-1, 1] to uint8 (N, H, W, C), rounded to nearest."""
    return to_bytes((output.float() * 127.5).add_(128)).permute(0, 2, 3, 1)


def to_levels(x: Tensor) -> Tensor:
    """From [-1, 1] to grey levels from 0 to 255, not rounded."""
    return (x + 1) * 127.5


def from_levels(levels: Tensor) -> Tensor:
    return levels / 127.5 - 1


def head_to_pixels(head: Tensor) -> Tensor:
    """`to_pixels(head.tanh())`, but faster. `sigmoid` would round differently at the end of a row."""
    share = (head.float() * -2).exp_().add_(1).reciprocal_()
    return to_bytes(share.mul_(255).add_(0.5)).permute(0, 2, 3, 1)


def to_bytes(x: Tensor) -> Tensor:
    """Rounded down. On a CPU this is three times as fast as the direct cast."""
    return x if x.dtype == torch.uint8 else x.to(torch.int16).to(torch.uint8)
