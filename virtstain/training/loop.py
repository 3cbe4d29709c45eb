"""The loop that `train` and `distill` share: steps, checks and checkpoints."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from virtstain.errors import DeviceError, TrainingError
from virtstain.nets.devices import is_out_of_memory
from virtstain.threads import ahead
from virtstain.training.checkpoints import Check, Checkpoint, damaged
from virtstain.training.folder import RunFolder
from virtstain.training.options import Reporter
from virtstain.training.ranks import Ranks
from virtstain.training.state import State

B = TypeVar("B")
B_contra = TypeVar("B_contra", contravariant=True)

SAVE_SECONDS = 300
_EARLY_CHECKS = (200, 400)
_MOST_BETWEEN_CHECKS = 2000


class Learner(Protocol[B_contra]):
    @property
    def terms(self) -> Sequence[str]: ...

    def step(self, step: int, batch: B_contra) -> Tensor:
        """Learn from one batch, and return its `terms`."""

    def state(self) -> State: ...

    def restore(self, state: State, step: int) -> None: ...


@dataclass
class Loop(Generic[B]):
    learner: Learner[B]
    batch_for: Callable[[int], B]
    """Called on reader threads."""
    check: Callable[[int], Check]
    """Called on the leader."""
    watch: Callable[[Sequence[Check]], None]
    """May end the run, after its checkpoint is saved."""
    folder: RunFolder
    ranks: Ranks
    reporter: Reporter

    def run(self, checkpoint: Checkpoint, check_every: int | None) -> None:
        """Go on from `checkpoint`, which is kept up to date. Ctrl-C or SIGTERM saves it, and interrupts."""
        if checkpoint.step:
            try:
                self.learner.restore(checkpoint.state, checkpoint.step)
            except (KeyError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise damaged(self.folder.checkpoint) from error
            self.reporter.say(f"Resuming after step {checkpoint.step:,}.")
        elif self.ranks.is_leader:
            self.folder.forget_samples()
        try:
            self._steps(checkpoint, check_every)
        except RuntimeError as error:
            if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                cause = str(error).strip().partition("\n")[0]
                raise DeviceError(
                    f"torch cannot compile the step here ({cause}). Pass --no-compile."
                ) from error
            raise

    def _steps(self, checkpoint: Checkpoint, check_every: int | None) -> None:
        total, pending, saved = checkpoint.run.recipe["steps"], [], time.monotonic()
        every = check_every or min(max(total // 10, 100), _MOST_BETWEEN_CHECKS)
        # Reading the losses makes a GPU wait.
        stride = 1 if self.ranks.target.device.type == "cpu" else 20
        steps = range(checkpoint.step, total)
        with _stop_requests() as stop, ahead(self.batch_for, steps) as batches:
            for step, batch in zip(steps, batches, strict=True):
                pending.append(self.learner.step(step, batch))
                done = step + 1
                is_check = done % every == 0 or done == total or (done < every and done in _EARLY_CHECKS)
                if done % stride and not is_check:
                    continue
                self._record(checkpoint, pending)
                wishes = torch.tensor((stop.is_set(), time.monotonic() - saved > SAVE_SECONDS)).float()
                stopping, is_due = (self.ranks.mean(wishes) > 0).tolist()
                if is_check or is_due or stopping:
                    self.ranks.from_leader(lambda: self._save(checkpoint, is_check))  # noqa: B023
                    saved = time.monotonic()
                self.reporter.advance("Training", done, total)
                if stopping and done < total:
                    raise KeyboardInterrupt

    def _record(self, checkpoint: Checkpoint, pending: list[Tensor]) -> None:
        losses = self.ranks.mean(torch.stack(pending)).cpu()
        pending.clear()
        for row, column in (~losses.isfinite()).nonzero()[:1].tolist():
            raise TrainingError(
                f"The {self.learner.terms[column]} loss is not finite at step "
                f"{checkpoint.step + row + 1:,}. The last checkpoint is kept. Repeat with --precision "
                "fp32, or start again with a lower --learning-rate."
            )
        checkpoint.losses = torch.cat((checkpoint.losses, losses))

    def _save(self, checkpoint: Checkpoint, is_check: bool) -> None:
        checkpoint.state = self.learner.state()
        if not torch.stack([tensor.isfinite().all().cpu() for tensor in checkpoint.state.values()]).all():
            raise TrainingError(
                f"The weights are not finite after step {checkpoint.step:,}. The last checkpoint is kept. "
                "Start again with a lower --learning-rate."
            )
        if is_check:
            checks = (*checkpoint.run.checks, self.check(checkpoint.step))
            checkpoint.run = checkpoint.run.model_copy(update={"checks": checks})
        self.folder.save(checkpoint, self.learner.terms)
        if is_check:
            self.watch(checkpoint.run.checks)


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C, or a scheduler's SIGTERM, waits for the end of a step. A second Ctrl-C does not."""
    stop = threading.Event()

    def note(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
