"""A progress bar with rate and time left. In a log file it becomes a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from virtstain.cli.shell import messages, printable, say

Show = Callable[[str, int, int], None]
"""Takes what is being done, the pixels done and their total, which is 0 if it is not known."""

_LOG_SECONDS = 30


@contextmanager
def pixel_progress() -> Iterator[Show]:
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
            pace = f"{rate / 1e6:.3g} MP/s, {timedelta(seconds=round((total - done) / rate))} left"
        bar.update(task, description=printable(doing), completed=done, total=total or None, pace=pace)
        if bar.disable and pace and now - logged > _LOG_SECONDS:
            logged = now
            say(f"{doing}: {done / total:.0%}, {pace}")

    with bar:
        yield show
