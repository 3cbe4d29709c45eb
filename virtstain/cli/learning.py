"""What `train`, `distill` and `sensitivity` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from virtstain.cli.shell import print_json, say, warn
from virtstain.errors import UsageError
from virtstain.geometry import Box, whole_numbers
from virtstain.training.options import Event, OnEvent, TrainResult

RESUMABLE = "Interrupted. Repeat the command to go on from the last checkpoint."

Out = Annotated[Path, Option(metavar="DIR", help="The model's folder. Repeat the command to resume.")]
Slides = Annotated[
    list[Path],
    Option(metavar="PATH", help="A source slide, a folder of slides or tiles, or a CSV. Repeatable."),
]
Holdout = Annotated[
    str | None,
    Option(metavar="X,Y,W,H", help="With one source slide: the region to validate on, at level 0."),
]
Steps = Annotated[int | None, Option(metavar="N", help="How long to train, in optimiser steps.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Crops in a step, of all processes together.")]
CropSize = Annotated[int | None, Option(metavar="N", help="The side of a crop, in the model's pixels.")]
Width = Annotated[int | None, Option(metavar="N", help="Channels of the network's first layer.")]
Blocks = Annotated[int | None, Option(metavar="N", help="Residual blocks.")]
LearningRate = Annotated[float | None, Option(metavar="X", help="The highest rate of the schedule.")]
CheckEvery = Annotated[int | None, Option(metavar="N", help="Steps between held-out scores and samples.")]
Name = Annotated[str | None, Option(metavar="TEXT", help="The model's name.", show_default="the folder's")]
Restart = Annotated[bool, Option("--overwrite", help="Start again if --out holds a finished or another run.")]


def holdout_box(text: str | None) -> Box | None:
    if text is None:
        return None
    if (numbers := whole_numbers(text, 4)) is None:
        raise UsageError(f"--holdout {text} is not X,Y,WIDTH,HEIGHT in whole level-0 pixels.")
    return Box(*numbers)


@contextmanager
def showing_events() -> Iterator[OnEvent]:
    from virtstain.cli.progress import count_progress

    with count_progress("it") as show:

        def listen(event: Event) -> None:
            if not event.message:
                show(event.doing, event.done, event.total)
            elif event.is_warning:
                warn(event.message)
            else:
                say(event.message)

        yield listen


def print_result(result: TrainResult, json: bool) -> None:
    if json:
        print_json(asdict(result))
    state = "is up to date" if result.status == "up-to-date" else "is ready"
    say(
        f"{result.model} {state}. Use it with: virtstain infer SLIDE --model {result.model} --out FILE",
        "green",
    )
