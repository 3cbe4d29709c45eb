"""`virtstain stypath-augment`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli import stypath_shell as shared
from virtstain.cli.options import Device, Json, Overwrite, Seed, Verbose, options_from
from virtstain.cli.shell import print_json, print_table, reporting, say, warn, warn_on_cpu
from virtstain.stypath.options import AugmentOptions


def stypath_augment(
    dataset: shared.DatasetPath,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The new dataset.", show_default="DATASET-stypath")
    ] = None,
    per_class: Annotated[
        int | None,
        Option(
            metavar="N", help="New images for each class.", show_default="300, or the class's size if less"
        ),
    ] = None,
    backbone: shared.BackboneName = None,
    seed: Seed = AugmentOptions.seed,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    alpha: shared.Alpha = AugmentOptions.alpha,
    iterations: shared.Iterations = AugmentOptions.iterations,
    style_size: shared.StyleSize = AugmentOptions.style_size,
    batch_size: shared.BatchSize = None,
    device: Device = None,
    precision: shared.Precision = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Add style-transferred images to a tile dataset.

    They join the training split, in a copy of the dataset.
    """
    with reporting(verbose, shared.RESUMES):
        from virtstain.cli.progress import count_progress

        options = options_from(AugmentOptions, locals())
        if per_class is None:
            warn_on_cpu(
                device, "On a CPU this can take hours. Lower --per-class or --style-size for a trial."
            )
        with count_progress("images") as show:
            result = virtstain.stypath_augment(dataset, out, options, progress=show, notify=warn)
        report = asdict(result)
        if json:
            print_json(report)
        else:
            rows = [
                (label or "(all)", n, result.added.get(label, 0)) for label, n in result.originals.items()
            ]
            print_table(rows, ("Class", "Training images", "Added"))
        if result.held_out:
            say(f"{result.held_out} held-out images were copied, and gave no content or style.")
        say(f"{'Up to date' if result.status == 'up-to-date' else 'Wrote'}: {result.output}", "green")
    shared.finish(report["skipped"], result.warnings, result.output)
