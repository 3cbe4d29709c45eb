"""The processes that `torchrun` started, or this one alone."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from virtstain.errors import UsageError, VirtstainError
from virtstain.nets.devices import choose_training_target, tuned_for
from virtstain.nets.kernels import Target

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)
"""The others wait while the leader registers every pair."""


@dataclass(frozen=True)
class Ranks:
    target: Target
    rank: int = 0
    count: int = 1
    host_group: "distributed.ProcessGroup | None" = None
    """For what is on the CPU. The caller may have made the default group, with NCCL and a short timeout."""

    @property
    def is_leader(self) -> bool:
        """The leader alone writes files, and reports."""
        return self.rank == 0

    def share(self, total: int) -> range:
        """This process's part of a batch."""
        if total % self.count:
            fitting = ", ".join(str(n) for n in range(1, total + 1) if total % n == 0)
            raise UsageError(
                f"A batch of {total} cannot be divided between {self.count} processes. Use {fitting}."
            )
        return range(self.rank * total // self.count, (self.rank + 1) * total // self.count)

    def from_leader(self, work: Callable[[], T]) -> T:
        """The leader does `work`. All get its result, or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome = [work()] if self.is_leader else outcome
        except VirtstainError as error:
            outcome = [error]
        distributed.broadcast_object_list(outcome, group=self.host_group)
        if isinstance(outcome[0], VirtstainError):
            raise outcome[0]
        return outcome[0]

    def mean(self, values: Tensor) -> Tensor:
        if self.count > 1:
            values = values / self.count
            distributed.all_reduce(values, group=self.host_group if values.is_cpu else None)
        return values

    def gather(self, images: Tensor) -> Tensor:
        """The whole batch, from each process's part."""
        if self.count == 1:
            return images
        parts = [images.new_empty(images.shape) for _ in range(self.count)]
        distributed.all_gather(parts, images.contiguous())
        return torch.cat(parts)


@contextmanager
def joined(device: str | None, precision: str | None) -> Iterator[Ranks]:
    """Under `torchrun`, each process takes the GPU of its local rank."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    if count > 1 and (device or "auto").lower() in ("auto", "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    target = choose_training_target(device, precision)
    with tuned_for(target):
        if count == 1:
            yield Ranks(target)
            return
        if ours := not distributed.is_initialized():
            backend = "nccl" if target.device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=_PATIENCE)
        host_group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        try:
            yield Ranks(target, distributed.get_rank(), count, host_group)
        finally:
            # What still held the group at exit would abort the process, from one of its threads.
            gc.collect()
            distributed.destroy_process_group(None if ours else host_group)
