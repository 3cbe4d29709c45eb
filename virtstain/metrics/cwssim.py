"""Complex wavelet structural similarity (Sampat et al. 2009), as its authors' code computes it.

Only the coarsest band of the complex steerable pyramid enters the score, so only that band is built.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional as F

from virtstain.errors import UsageError
from virtstain.geometry import ceil_div

LEVELS, ORIENTATIONS = 6, 16
WINDOW = 7
_GREY = (0.298936021293775, 0.587043074451121, 0.114020904255103)
"""As MATLAB's rgb2gray."""
_NOTHING = 1e-12
"""A window's energy below this is rounding: the image is blank there."""


def cw_ssim(
    a: ArrayLike | Tensor,
    b: ArrayLike | Tensor,
    levels: int = LEVELS,
    orientations: int = ORIENTATIONS,
    k: float = 0.0,
    device: str | None = None,
) -> Any:
    """The CW-SSIM of two images on 0..255, from 0 to 1; or an array of them for two batches.

    Images are (H, W) grey or (H, W, 3) RGB, after any batch axes. It runs where the tensors are, or on
    `device`. Where both images are blank and `k` is 0, the score is 0/0 and comes out as NaN.
    """
    first, second = (x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)) for x in (a, b))
    if first.shape != second.shape or first.ndim < 2:
        raise UsageError(
            f"CW-SSIM needs two images of one shape, not {[*first.shape]} and {[*second.shape]}."
        )
    is_rgb = first.ndim > 2 and first.shape[-1] == 3
    image_axes = 3 if is_rgb else 2
    batch = first.shape[:-image_axes]
    # A CPU is fastest on one image, which stays in its cache.
    count = 1 if torch.device(device or first.device).type == "cpu" else 32
    scores = []
    for pair in zip(
        *(x.reshape(-1, *x.shape[-image_axes:]).split(count) for x in (first, second)), strict=True
    ):
        images = (x.to(device or first.device) for x in pair)
        p, q = (bands(grey(x) if is_rgb else x, levels, orientations) for x in images)
        scores.append(similarity(p, q, k))
    result: NDArray[np.float64] = torch.cat(scores).reshape(batch).cpu().numpy()
    return result if batch else float(result)


def grey(rgb: Tensor) -> Tensor:
    """Whole grey levels from whole numbers, as MATLAB does; other values are not rounded."""
    total = rgb[..., 0].double() * _GREY[0]
    total.add_(rgb[..., 1], alpha=_GREY[1]).add_(rgb[..., 2], alpha=_GREY[2])
    return total if rgb.is_floating_point() else total.add_(0.5).floor_()


def most_levels(shape: tuple[int, ...]) -> int:
    """The most levels that leave a band of at least one window; 0 if the image is smaller than that."""
    return sum(ceil_div(min(shape), 2**halvings) >= WINDOW for halvings in range(32))


def bands(images: Tensor, levels: int, orientations: int) -> Tensor:
    """(N, H, W) grey images to their (N, orientations, h, w) complex coarsest bands."""
    height, width = images.shape[-2:]
    if not 1 <= levels <= most_levels((height, width)) or not 1 <= orientations <= 64:
        raise UsageError(
            f"A {width} x {height} px image allows 1 to {most_levels((height, width))} levels and 1 to 64 "
            f"orientations, not {levels} and {orientations}."
        )
    rows, columns, filters = _filters(height, width, levels, orientations, images.device)
    # Transform the rows, keep the few low frequencies, and only then transform the columns.
    half = torch.fft.rfft(images.double())[..., columns.abs()]
    spectrum = torch.fft.fft(torch.where(columns < 0, half.conj(), half), dim=-2)[..., rows, :]
    return torch.fft.ifft2(spectrum[:, None] * filters)


def similarity(p: Tensor, q: Tensor, k: float = 0.0) -> Tensor:
    """(N,) scores from two sets of bands."""
    cross = p * q.conj()
    parts = (
        cross.real,
        cross.imag,
        torch.view_as_real(p).square().sum(-1) + torch.view_as_real(q).square().sum(-1),
    )
    real, imaginary, energy = (F.avg_pool2d(part, WINDOW, stride=1) for part in parts)
    local = (2 * torch.hypot(real, imaginary) + k) / (energy + k).where(energy + k > _NOTHING, torch.nan)
    y, x = (torch.arange(n, device=p.device, dtype=energy.dtype) - (n - 1) / 2 for n in energy.shape[-2:])
    weights = torch.exp(-(y[:, None] ** 2 + x**2) / (2 * (p.shape[-2] / 4) ** 2))
    return (local * weights).nansum((1, 2, 3)) / (weights * ~local.isnan()).sum((1, 2, 3))


@lru_cache(16)
def _filters(
    height: int, width: int, levels: int, orientations: int, device: torch.device
) -> tuple[Tensor, ...]:
    """The frequencies that the band keeps along y and x, in DFT order, and each orientation's filter."""
    sizes = (ceil_div(n, 2 ** (levels - 1)) for n in (height, width))
    rows, columns = (torch.fft.ifftshift(torch.arange(n) - n // 2) for n in sizes)
    v, u = 2 * rows.double()[:, None] / height, 2 * columns.double() / width
    octaves = torch.log2(torch.hypot(u, v)) + levels
    radial = torch.where(octaves.abs() < 1, torch.cos(math.pi / 2 * octaves), 0)
    order = orientations - 1
    gain = 2 * math.sqrt(4**order / (orientations * math.comb(2 * order, order)))
    cosines = torch.cos(
        torch.atan2(v, u) - math.pi * torch.arange(orientations).double()[:, None, None] / orientations
    )
    filters = torch.where(cosines > 0, gain * cosines**order, 0) * radial
    return rows.to(device), columns.to(device), filters.to(device)
