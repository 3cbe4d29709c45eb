"""`virtstain stypath-eval`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli import stypath_shell as shared
from virtstain.cli.options import Device, Json, Overwrite, Seed, Verbose, options_from
from virtstain.cli.shell import print_json, print_table, reporting, say, warn, warn_on_cpu
from virtstain.errors import UsageError
from virtstain.geometry import whole_numbers
from virtstain.reports import stypath_tables
from virtstain.stypath.options import ExperimentOptions as Defaults


def stypath_eval(
    dataset: shared.DatasetPath,
    out: Annotated[Path, Option(metavar="DIR", help="A folder for the report, tables and classifiers.")],
    counts: Annotated[
        str | None,
        Option(metavar="N,N", help="StyPath images a class, for each arm.", show_default="100,200,300"),
    ] = None,
    folds: Annotated[int, Option(metavar="N", help="Folds of the cross-validation.")] = Defaults.folds,
    split_by_image: Annotated[
        bool, Option("--split-by-image", help="Allow a dataset that names no patient, group or slide.")
    ] = False,
    size: Annotated[int, Option(metavar="N", help="The side of the classifier's input.")] = Defaults.size,
    epochs: Annotated[int, Option(metavar="N", help="How long each classifier trains.")] = Defaults.epochs,
    equal_steps: Annotated[
        bool, Option("--equal-steps", help="Train every arm for as many steps as the one without new images.")
    ] = False,
    train_batch_size: Annotated[
        int, Option(metavar="N", help="Images in a training step.")
    ] = Defaults.train_batch_size,
    learning_rate: Annotated[
        float, Option(metavar="X", help="The classifiers' learning rate.")
    ] = Defaults.learning_rate,
    dropout: Annotated[float, Option(metavar="X", help="The classifiers' dropout rate.")] = Defaults.dropout,
    passes: shared.Passes = Defaults.passes,
    classifier_weights: Annotated[
        Path | None, Option(metavar="FILE", help="A DenseNet to start from.", show_default="ImageNet's 121")
    ] = None,
    label_column: shared.LabelColumn = None,
    group_column: shared.GroupColumn = None,
    seed: Seed = Defaults.seed,
    backbone: shared.BackboneName = None,
    iterations: shared.Iterations = Defaults.iterations,
    alpha: shared.Alpha = Defaults.alpha,
    style_size: shared.StyleSize = Defaults.style_size,
    batch_size: shared.BatchSize = None,
    precision: shared.Precision = None,
    device: Device = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure whether StyPath helps a classifier.

    It is compared with stain jitter, and with nothing.
    """
    with reporting(verbose, shared.RESUMES):
        from virtstain.cli.progress import count_progress

        options = options_from(Defaults, locals(), counts=_counts(counts))
        if epochs >= Defaults.epochs:
            warn_on_cpu(
                device, "On a CPU this can take days. Lower --epochs, --size and --counts for a trial."
            )
        with count_progress("images") as show:
            experiment = virtstain.stypath_eval(dataset, out, options, progress=show, notify=warn)
        summary, page = experiment.summary, virtstain.save_stypath_report(experiment)
        if json:
            print_json(summary)
        else:
            header, *rows = stypath_tables.overall(summary)
            print_table(rows, header)
        say(f"{stypath_tables.verdict(summary)}\n{stypath_tables.method(summary)}")
        say(f"Report: {page}", "green")
    shared.finish(summary["skipped"], summary["warnings"], experiment.folder)


def _counts(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    numbers = whole_numbers(text, len(re.findall(r"[\d.]+", text)))
    if not numbers:
        raise UsageError(f"--counts {text} is not a list of whole numbers. Give one such as 100,300.")
    return tuple(numbers)
