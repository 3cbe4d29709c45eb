"""A block to a core. Cores that share one convolution wait for each other, and for every decoder."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import TypeVar

import torch

from virtstain.geometry import ceil_div
from virtstain.threads import MAX_WORKERS, ahead

T = TypeVar("T")
R = TypeVar("R")
Pace = Callable[[], None]
"""A job calls this between its steps, to take its share of the cores and to be stopped."""
_AT_WORK: list[int] = []
"""The cores of each caller that is working. Meanwhile torch tells new threads the last job's share."""


class Crew:
    """Cores with no job of their own help the others, so results must not depend on the threads."""

    def __init__(self) -> None:
        self._cores = max(_AT_WORK, default=0) or torch.get_num_threads()
        self._workers = self._cores // ceil_div(self._cores, MAX_WORKERS)
        self._dismissed = False
        self._places, self._busy = threading.Semaphore(self._workers), set[int]()

    def dismiss(self) -> None:
        """Stop every caller's jobs, for good."""
        self._dismissed = True

    @contextmanager
    def working(self, work: Callable[[T, Pace], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
        """Like `ahead`, but leaving also stops the jobs that have started. Several callers can share it."""
        stopped = threading.Event()

        def pace() -> None:
            if stopped.is_set() or self._dismissed:
                raise CancelledError
            if (share := max(self._cores // len(self._busy), 1)) != torch.get_num_threads():
                torch.set_num_threads(share)

        def job(item: T) -> R:
            with self._places, torch.inference_mode():
                self._busy.add(threading.get_ident())
                try:
                    pace()
                    return work(item, pace)
                finally:
                    self._busy.discard(threading.get_ident())

        _AT_WORK.append(self._cores)
        try:
            # Room for small jobs to finish while a large one before them runs.
            with ahead(job, items, self._workers, held=2 * self._workers) as results:
                try:
                    yield results
                finally:
                    stopped.set()
        finally:
            torch.set_num_threads(self._cores)
            _AT_WORK.remove(self._cores)
