"""A progress bar with rate and time left. In a log file it becomes a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from virtstain.cli.shell import messages, printable, say

Show = Callable[[str, int, int], None]
"""Takes what is being done, the amount done and its total, which is 0 if it is not known."""

_LOG_SECONDS = 30


def pixel_progress() -> AbstractContextManager[Show]:
    return count_progress("MP", 1e6)


@contextmanager
def count_progress(unit: str, per_unit: float = 1) -> Iterator[Show]:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[pace]}"),
    )
    bar = Progress(
        *columns, console=messages, transient=True, refresh_per_second=4, disable=not messages.is_terminal
    )
    task = bar.add_task("Starting", total=None, pace="")
    first: dict[str, tuple[float, int]] = {}
    logged = time.monotonic()

    def show(doing: str, done: int, total: int) -> None:
        nonlocal logged
        now = time.monotonic()
        since, before = first.setdefault(doing, (now, done))  # resumed work does not count toward the rate
        pace = ""
        if done > before and now > since:
            rate = (done - before) / (now - since)
            pace = f"{rate / per_unit:,.4g} {unit}/s, {timedelta(seconds=round((total - done) / rate))} left"
        bar.update(task, description=printable(doing), completed=done, total=total or None, pace=pace)
        if bar.disable and pace and now - logged > _LOG_SECONDS:
            logged = now
            say(f"{doing}: {done / total:.0%}, {pace}")

    with bar:
        yield show
