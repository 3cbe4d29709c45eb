"""Bounded, ordered pipelines on threads. Decoders, encoders and torch all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 16


def worker_count() -> int:
    """The cores that this process may use (a Slurm job has fewer than its node), up to `MAX_WORKERS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_WORKERS)


@contextmanager
def ahead(
    work: Callable[[T], R], items: Iterable[T], workers: int | None = None, held: int | None = None
) -> Iterator[Iterator[R]]:
    """Give `work(item)` in order, computed on threads, holding at most `held` results, or one a worker.

    Leaving the context cancels what has not started.
    """
    workers, remaining = workers or worker_count(), iter(items)
    pool = ThreadPoolExecutor(workers, "virtstain-ahead")

    def results() -> Iterator[R]:
        pending = deque(pool.submit(work, item) for item in islice(remaining, held or workers))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(work, item) for item in islice(remaining, 1))
            yield result

    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)


def together(*jobs: Callable[[], R]) -> list[R]:
    with ahead(lambda job: job(), jobs) as results:
        return list(results)


class Behind(Generic[T, R]):
    """Run `work` on threads and `commit` its results in order, holding at most one item for each worker.

    Leaving the context commits everything that was handed in, also after an error or Ctrl-C, so that no
    finished work is dropped. The first failure is raised from `put` or on leaving.
    """

    def __init__(self, work: Callable[[T], R], commit: Callable[[R], None]) -> None:
        self._work, self._commit = work, commit
        self._depth = worker_count()
        self._workers = ThreadPoolExecutor(self._depth, "virtstain-behind")
        self._committer = ThreadPoolExecutor(1, "virtstain-commit")
        self._pending: deque[Future[None]] = deque()

    def put(self, item: T) -> None:
        result = self._workers.submit(self._work, item)
        self._pending.append(self._committer.submit(lambda: self._commit(result.result())))
        while self._pending and (len(self._pending) > self._depth or self._pending[0].done()):
            self._pending.popleft().result()

    def __enter__(self) -> "Behind[T, R]":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._committer.shutdown()
        self._workers.shutdown()
        if error_type is None:
            for future in self._pending:
                future.result()
