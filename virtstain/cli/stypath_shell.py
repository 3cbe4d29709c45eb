"""What the StyPath commands share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from virtstain.cli.shell import SOME_FAILED, say, warn

DatasetPath = Annotated[
    Path, Argument(metavar="DATASET", help="Class folders, a flat folder, or a CSV with path and label.")
]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The CSV's column of classes.")]
GroupColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="The CSV's column of patients.", show_default="patient, group, slide"),
]
BackboneName = Annotated[
    str | None, Option(metavar="NAME|FILE", help="vgg19, vgg16 or a weights file.", show_default="vgg19")
]
Alpha = Annotated[float, Option(metavar="X", help="The weight of content against style.")]
Iterations = Annotated[int, Option(metavar="N", help="Evaluations of the loss for each new image.")]
StyleSize = Annotated[int, Option(metavar="N", help="Larger images are styled at this short side.")]
BatchSize = Annotated[
    int | None, Option(metavar="N", help="The most images styled at once.", show_default="by the device")
]

Passes = Annotated[int, Option(metavar="N", help="Monte Carlo dropout passes for each image.")]
Precision = Annotated[
    str | None, Option(metavar="fp32|bf16", parser=str.lower, help="By default bf16 where it is native.")
]

RESUMES = "Interrupted. Repeat the command to resume."
_MOST_LISTED = 10


def finish(skipped: Sequence[Mapping[str, Any]], warnings: Sequence[str], folder: Path) -> None:
    """Say what was not used. An image that could not be read makes the exit status 3."""
    failed = [entry for entry in skipped if entry["is_failure"]]
    warn(*warnings, *(f"{entry['name']} {entry['reason']}." for entry in failed[:_MOST_LISTED]))
    if skipped:
        others = len(skipped) - len(failed)
        say(f"Not used: {len(failed)} unreadable and {others} other files. See {folder / 'skipped.csv'}")
    if failed:
        raise Exit(SOME_FAILED)
