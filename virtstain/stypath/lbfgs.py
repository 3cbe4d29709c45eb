"""L-BFGS on a batch of images in [0, 1], each with a curvature history of its own.

Nothing here waits for the device or branches on a value, so a GPU runs a whole batch without stalls.
"""

from collections.abc import Callable

import torch
from torch import Tensor

HISTORY = 20
_FIRST_STEP = 1 / 255
"""Root mean square. A first step far below a grey level would be lost to rounding in bf16."""
_TOLERATED_RISE = 1.05
_LEAST_CURVATURE = 1e-10

Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a batch of images to their losses and gradients."""


def minimise(evaluate: Evaluate, start: Tensor, evaluations: int) -> tuple[Tensor, Tensor]:
    """The best images met in so many evaluations, and their losses.

    There is no line search. A step that raises an image's loss is taken back, and still teaches curvature.
    """
    shape = start.shape

    def at(x: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = evaluate(x.view(shape))
        return loss[:, None], gradient.reshape(len(x), -1)

    best = x = start.contiguous().view(len(start), -1)
    least, gradient = at(x)
    history, stride = _History(gradient), torch.ones_like(least)
    for _ in range(evaluations - 1):
        # A pixel that is pressed against black or white stays out of the step.
        free = ((x - gradient.sign()).clamp_(0, 1) - x).ne_(0)
        trial = torch.addcmul(x, history.newton(gradient * free).mul_(free), stride, value=-1).clamp_(0, 1)
        new_loss, new_gradient = at(trial)
        history.add(trial - x, (new_gradient - gradient).mul_(free))
        accepted, better = new_loss < least * _TOLERATED_RISE, new_loss < least
        x, gradient = trial.where(accepted, x), new_gradient.where(accepted, gradient)
        best, least = trial.where(better, best), new_loss.where(better, least)
        stride = torch.where(accepted, 1, stride / 2)
    return best.view(shape), least[:, 0]


class _History:
    """The inverse Hessian in the compact form of Byrd, Nocedal and Schnabel (1994), Eq. 3.1.

    It equals the two-loop recursion, but is a few matrix products in place of 4 x `HISTORY` small passes.
    """

    def __init__(self, gradient: Tensor) -> None:
        count, size = gradient.shape
        self._pairs = gradient.new_zeros(count, HISTORY, 2, size)
        """Steps s and changes of gradient y, in a ring."""
        self._sy = torch.eye(HISTORY, device=gradient.device).repeat(count, 1, 1)
        self._yy = torch.zeros_like(self._sy)
        """Their products, oldest first. A pair that is missing is zero, with 1 on the diagonal of `_sy`."""
        self._scale = _FIRST_STEP / gradient.square().mean(1, keepdim=True).sqrt().clamp_min(1e-20)
        self._added = 0

    def add(self, s: Tensor, y: Tensor) -> None:
        sy = (s * y).sum(1, keepdim=True)
        usable = sy > _LEAST_CURVATURE
        slot = self._pairs[:, self._added % HISTORY]
        slot[:, 0], slot[:, 1] = s.where(usable, 0), y.where(usable, 0)
        self._added += 1
        s_y, y_y = self._products(slot[:, 1])
        self._sy, self._yy = self._sy.roll((-1, -1), (1, 2)), self._yy.roll((-1, -1), (1, 2))
        self._sy[:, :, -1], self._sy[:, -1, -1:] = s_y[..., 0], sy.where(usable, 1)
        self._yy[:, :, -1] = self._yy[:, -1] = y_y[..., 0]
        self._scale = (sy / y_y[:, -1]).where(usable, self._scale)

    def newton(self, gradient: Tensor) -> Tensor:
        """The inverse Hessian times `gradient`."""
        s_g, y_g = self._products(gradient)
        upper, scale = self._sy.triu(), self._scale[..., None]
        u = torch.linalg.solve_triangular(upper, s_g, upper=True)
        right = upper.diagonal(0, 1, 2)[..., None] * u + scale * (self._yy @ u - y_g)
        v = torch.linalg.solve_triangular(upper.mT, right, upper=False)
        weights = torch.cat((v, -scale * u), 2).roll(self._added, 1).view(len(gradient), 1, -1)
        return (weights @ self._pairs.flatten(1, 2))[:, 0].addcmul_(gradient, self._scale)

    def _products(self, vector: Tensor) -> tuple[Tensor, ...]:
        """With every s, and with every y, oldest first: two (N, HISTORY, 1)."""
        products = vector[:, None] @ self._pairs.flatten(1, 2).mT
        return products.view(-1, HISTORY, 2).roll(-self._added, 1).split(1, 2)
