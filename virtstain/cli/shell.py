"""What every command prints, and its exit status."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from virtstain.errors import UsageError, VirtstainError

FAILED, WRONG_USAGE, SOME_FAILED, INTERRUPTED = 1, 2, 3, 130

messages = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(text: str, style: str | None = None) -> None:
    messages.print(printable(text), style=style, soft_wrap=True)


def warn(*texts: str) -> None:
    for text in texts:
        say(f"Warning: {text}", "yellow")


def warn_on_cpu(device: str | None, text: str) -> None:
    """For defaults that are sized for a GPU."""
    from virtstain.nets.devices import choose_target

    if choose_target(device).device.type == "cpu":
        warn(text)


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, default=str))


def print_table(rows: Sequence[Sequence[object]], header: Sequence[str] = ()) -> None:
    table = Table(box=None, show_header=bool(header), pad_edge=False)
    for name in header or ("",) * len(rows[0]):
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(value))) for value in row))
    Console().print(table)


@contextmanager
def reporting(verbose: bool, interrupted: str = "Interrupted.") -> Iterator[None]:
    """Turn whatever ends a command into a short message and its exit status."""
    if not verbose:
        logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        yield
    except KeyboardInterrupt:
        say(interrupted, "yellow")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if verbose:
            messages.print_exception()
        if isinstance(error, VirtstainError | OSError):
            say(f"Error: {error}", "red")
        else:
            say(f"Error: {type(error).__name__}: {error}\nThis is unexpected; --verbose shows where.", "red")
        raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED) from None


def printable(text: str) -> str:
    """File names can hold terminal controls, and bytes that are no text."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)
