"""L-BFGS on a batch of images in [0, 1], each with a curvature history of its own.

Nothing here waits for the device or branches on a value, so a GPU runs a whole batch without stalls.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from virtstain.stypath.preconditioner import Preconditioner

HISTORY = 20
_LONGEST_STEP = 8 / 255
"""Root mean square. The loss starts out concave, and a leap from there scars the image for many steps."""
_TOLERATED_RISE = 1.05
_LEAST_CURVATURE = 1e-10

Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a batch of images to their losses and gradients."""


def minimise(evaluate: Evaluate, start: Tensor, evaluations: int) -> tuple[Tensor, Tensor]:
    """The best (N, 3, H, W) met in so many evaluations, and their losses.

    There is no line search. A step that raises an image's loss is taken back, and still teaches curvature.
    """
    shape = start.shape

    def at(x: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = evaluate(x.view(shape))
        return loss[:, None], gradient.reshape(len(x), -1)

    best = x = start.contiguous().view(len(start), -1)
    least, gradient = at(x)
    history, stride = _History(gradient.view(shape)), torch.ones_like(least)
    for _ in range(evaluations - 1):
        # A pixel that is pressed against black or white stays out of the step.
        free = ((x - gradient.sign()).clamp_(0, 1) - x).ne_(0)
        step = history.newton(gradient * free).mul_(free)
        share = (_LONGEST_STEP / step.square().mean(1, keepdim=True).sqrt()).clamp_max_(1)
        trial = torch.addcmul(x, step, stride * share, value=-1).clamp_(0, 1)
        new_loss, new_gradient = at(trial)
        history.add(trial - x, (new_gradient - gradient).mul_(free))
        accepted, better = new_loss < least * _TOLERATED_RISE, new_loss < least
        x, gradient = trial.where(accepted, x), new_gradient.where(accepted, gradient)
        best, least = trial.where(better, best), new_loss.where(better, least)
        stride = torch.where(accepted, 1, stride / 2)
    return best.view(shape), least[:, 0]


class _History:
    """The inverse Hessian in the compact form of Byrd, Nocedal and Schnabel (1994), around a `guess`.

    It equals the two-loop recursion, but is a few matrix products in place of 4 x `HISTORY` small passes.
    """

    def __init__(self, gradient: Tensor) -> None:
        self.guess = Preconditioner(gradient)
        self._s, self._y = gradient.new_zeros(2, len(gradient), HISTORY, gradient[0].numel())
        """Steps and changes of gradient, in a ring."""
        self._sy = torch.eye(HISTORY, device=gradient.device).repeat(len(gradient), 1, 1)
        """Their products, oldest first. A pair that is missing is zero, with 1 on this diagonal."""
        self._added = 0

    def add(self, s: Tensor, y: Tensor) -> None:
        sy = (s * y).sum(1, keepdim=True)
        usable, slot = sy > _LEAST_CURVATURE, self._added % HISTORY
        self._s[:, slot], self._y[:, slot] = s.where(usable, 0), y.where(usable, 0)
        self._added += 1
        self._sy = self._sy.roll((-1, -1), (1, 2))
        self._sy[:, :, -1:] = self._products(self._s, self._y[:, slot])
        self._sy[:, -1, -1:] = sy.where(usable, 1)
        self.guess.learn(s, y, sy, usable)

    def newton(self, gradient: Tensor) -> Tensor:
        """The inverse Hessian times `gradient`."""
        upper = self._sy.triu()
        u = torch.linalg.solve_triangular(upper, self._products(self._s, gradient), upper=True)
        guessed = self.guess(gradient - self._sum(self._y, u))
        right = upper.diagonal(0, 1, 2)[..., None] * u - self._products(self._y, guessed)
        return guessed.add_(self._sum(self._s, torch.linalg.solve_triangular(upper.mT, right, upper=False)))

    def _products(self, ring: Tensor, vector: Tensor) -> Tensor:
        """(N, HISTORY, 1), oldest first."""
        return (vector[:, None] @ ring.mT).mT.roll(-self._added, 1)

    def _sum(self, ring: Tensor, weights: Tensor) -> Tensor:
        return (weights.roll(self._added, 1).mT @ ring)[:, 0]
