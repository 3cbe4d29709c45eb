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


class Crew:
    """Cores with no job of their own help the others, so results must not depend on the threads."""

    def __init__(self) -> None:
        self._cores = torch.get_num_threads()
        self._busy: set[int] = set()
        self._stopped = False

    def pace(self) -> None:
        """Jobs call this between steps, to take their share of the cores and to be stopped."""
        if self._stopped:
            raise CancelledError
        if (share := max(self._cores // len(self._busy), 1)) != torch.get_num_threads():
            torch.set_num_threads(share)

    @contextmanager
    def working(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
        """Like `ahead`. Leaving the context also stops the jobs that have started."""

        @torch.inference_mode()
        def job(item: T) -> R:
            self._busy.add(threading.get_ident())
            try:
                return work(item)
            finally:
                self._busy.discard(threading.get_ident())

        workers = min(self._cores, MAX_WORKERS)
        try:
            # Room for small jobs to finish while a large one before them runs.
            with ahead(job, items, workers, held=4 * workers) as results:
                try:
                    yield results
                finally:
                    self._stopped = True
        finally:
            torch.set_num_threads(self._cores)  # each call above also set the default for new threads
