"""L-BFGS's first guess at the inverse Hessian: a gain for each colour axis and ring of spatial frequencies.

The loss of a convolutional network curves alike all over an image, but hundreds of times more for some
frequencies and colours than for others. The gains are learned from each image's own steps, so they hold
nothing that belongs to one backbone.
"""

import torch
from torch import Tensor

_RINGS = 12
_MEMORY = 0.5
"""The weight of all earlier steps, at each new one."""
_SHARED = 0.02
"""Each colour axis gets this much of its ring's mean power, which bounds the ratios of their gains."""
_BROAD = 4
"""In the rings below this, for waves over 11 px, lightness gets no higher gain. The loss hardly minds
darkened glass, and it is only the slowness of the authors' optimiser there that keeps glass bright."""
_FIRST_STEP = 1 / 255
"""Root mean square. A first step far below a grey level would be lost to rounding in bf16."""
_AXES = (0.299, 0.587, 0.114), (1, 0, -1), (1, -2, 1)
"""Luminance, red against blue, and magenta against green, before they are made orthonormal."""
_TINY = 1e-20


class Preconditioner:
    """For a batch of (N, 3, H, W). It takes and gives each image as one row."""

    def __init__(self, gradient: Tensor) -> None:
        count, _, height, width = gradient.shape
        self._size, device = (height, width), gradient.device
        self._axes = torch.linalg.qr(torch.tensor(_AXES).T).Q.T.to(device)
        self._rings, self._weights = (matrix.to(device) for matrix in _rings(height, width))
        self._powers = gradient.new_zeros(2, count, 3, _RINGS)
        """Of the steps, and of the changes of gradient."""
        spread = gradient.flatten(1).square().mean(1).sqrt().clamp_min(_TINY)
        self._gains = (_FIRST_STEP / spread)[:, None, None].expand(count, 3, _RINGS)

    def __call__(self, rows: Tensor) -> Tensor:
        waves = self._waves(rows)
        waves *= (self._gains @ self._rings).view(waves.shape)
        return (self._axes.T @ torch.fft.irfft2(waves, self._size, norm="ortho").flatten(2)).flatten(1)

    def learn(self, s: Tensor, y: Tensor, sy: Tensor, usable: Tensor) -> None:
        """From steps, the changes of gradient that they made, and (N, 1) products of the two."""
        usable = usable[..., None]
        latest = torch.stack((self._power(s), self._power(y))) / sy[..., None]
        self._powers = (_MEMORY * self._powers + latest).where(usable, self._powers)
        steps, changes = self._powers + _SHARED * self._powers.mean(2, keepdim=True) + _TINY
        gains = steps.sqrt() / changes.sqrt()
        gains[:, 0, :_BROAD].clamp_max_(gains[:, 0, _BROAD, None])
        # The usual scaling of L-BFGS, after which y . P y = s . y.
        self._gains = (gains / (gains * latest[1]).sum((1, 2), keepdim=True)).where(usable, self._gains)

    def _waves(self, rows: Tensor) -> Tensor:
        planes = self._axes @ rows.view(len(rows), 3, -1)
        return torch.fft.rfft2(planes.unflatten(2, self._size), norm="ortho")

    def _power(self, rows: Tensor) -> Tensor:
        waves = self._waves(rows).flatten(2)
        return (waves.real.square() + waves.imag.square()) @ self._weights.T


def _rings(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Each ring's share of each frequency of `rfft2`; and the same, counting the mirror images it omits.

    Neighbours overlap, and the rings are narrower toward zero, where the curvature changes fastest.
    """
    across = torch.fft.rfftfreq(width)
    radius = torch.hypot(torch.fft.fftfreq(height)[:, None], across)
    place = (radius / radius.max()).sqrt() * (_RINGS - 1)
    shares = (1 - (place - torch.arange(_RINGS)[:, None, None]).abs()).clamp_min(0)
    is_mirrored = 2 * torch.arange(len(across)) % width > 0
    return shares.flatten(1), (shares * (1 + is_mirrored)).flatten(1)
