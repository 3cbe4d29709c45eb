"""A block to a core. Cores that share one convolution wait for each other, and for every decoder."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import TypeVar

import torch

from virtstain.threads import MAX_WORKERS, ahead

T = TypeVar("T")
R = TypeVar("R")
Pace = Callable[[], None]
"""A job calls this between its steps, to take its share of the cores and to be stopped."""


class Crew:
    """Cores with no job of their own help the others, so results must not depend on the threads."""

    def __init__(self) -> None:
        self._cores = torch.get_num_threads()
        self._workers = min(self._cores, MAX_WORKERS)
        self._places, self._busy = threading.Semaphore(self._workers), set[int]()

    @contextmanager
    def working(self, work: Callable[[T, Pace], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
        """Like `ahead`, but leaving also stops the jobs that have started. Several callers can share it."""
        stopped = threading.Event()

        def pace() -> None:
            if stopped.is_set():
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

        try:
            # Room for small jobs to finish while a large one before them runs.
            with ahead(job, items, self._workers, held=2 * self._workers) as results:
                try:
                    yield results
                finally:
                    stopped.set()
        finally:
            torch.set_num_threads(self._cores)  # each call above also set the default for new threads
