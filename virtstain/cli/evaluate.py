"""`virtstain eval`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import virtstain
from virtstain.cli.options import Json, Overwrite, OwnMpp, Positive, SlideMpp, Verbose, options_from
from virtstain.cli.shell import SOME_FAILED, print_json, print_table, reporting, say, warn
from virtstain.errors import UsageError
from virtstain.evaluation.options import EvalOptions
from virtstain.reports import tables

_MOST_ROWS = 40


def evaluate(
    real: Annotated[
        Path | None, Option(metavar="PATH", help="The real IHC section, or a folder of them.")
    ] = None,
    labels: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="In place of --real: a mask or QuPath GeoJSON of the H&E, or a folder of them.",
        ),
    ] = None,
    positive: Positive = None,
    virtual: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="The virtual slide or folder. Repeat it to compare models."),
    ] = None,
    source: Annotated[
        Path | None,
        Option(metavar="PATH", help="The H&E slide or folder: it is registered, and is the control."),
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(metavar="CSV", help="A CSV with virtual, and real or labels; optionally source and patient."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A folder for the report, JSON and CSV.")] = None,
    no_register: Annotated[bool, Option("--no-register", help="The images are already aligned.")] = False,
    transform: Annotated[
        Path | None, Option(metavar="FILE", help="From register, with the real section as --fixed.")
    ] = None,
    slide_mpp: SlideMpp = None,
    real_mpp: OwnMpp = None,
    virtual_mpp: OwnMpp = None,
    source_mpp: OwnMpp = None,
    chromogen: Annotated[
        list[str] | None,
        Option(metavar="dab|red|#RRGGBB", help="Twice for a double stain. By default the model's, else DAB."),
    ] = None,
    field_size: Annotated[int, Option(metavar="N", help="In pixels of the virtual slide.")] = 1024,
    levels: Annotated[int, Option(metavar="N", help="CW-SSIM's levels; fewer on small images.")] = 6,
    orientations: Annotated[int, Option(metavar="N", help="CW-SSIM's orientations.")] = 16,
    device: Annotated[str | None, Option(metavar="D", help="For CW-SSIM: cpu, cuda or cuda:N.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score a virtual stain against a real section or labels.

    Give --virtual with --real or --labels, or give --pairs. A real section is registered first.
    """
    with reporting(verbose):
        from virtstain.evaluation.cases import lists_labels

        options = options_from(
            EvalOptions,
            locals(),
            register=not no_register,
            chromogens=tuple(chromogen or ()),
            positive=tuple(positive or ()),
        )
        is_table = pairs and not (real or labels or virtual or source)
        if not (is_table or (virtual and not pairs and bool(real) != bool(labels))):
            raise UsageError("Give either --real and --virtual, or --labels and --virtual, or --pairs.")
        is_labelled = labels or (pairs and lists_labels(pairs))
        against = _against_labels if is_labelled else _against_sections
        truth = real or labels or pairs
        assert truth is not None
        has_failures = against(truth, virtual or [], source, options, out, overwrite, json)
        if out is None:
            say("--out DIR saves these scores, with a report in pictures.")
    if has_failures:
        raise Exit(SOME_FAILED)


def _against_sections(
    real: Path,
    virtual: list[Path],
    source: Path | None,
    options: EvalOptions,
    out: Path | None,
    overwrite: bool,
    json: bool,
) -> bool:
    """Without `virtual`, `real` is a table. Returns whether a case failed."""
    from virtstain.cli.progress import pixel_progress
    from virtstain.reports.evaluation import check_folder

    if out is not None:
        check_folder(out, overwrite)
    with pixel_progress() as show:
        if virtual:
            evaluation = virtstain.evaluate(real, virtual, source, options, progress=show)
        else:
            evaluation = virtstain.evaluate_table(real, options, progress=show)
    _print(evaluation.summary, json)
    if out is not None:
        say(f"Report: {virtstain.save_report(evaluation, out, overwrite)}", "green")
    return bool(evaluation.failed)


def _against_labels(
    labels: Path,
    virtual: list[Path],
    source: Path | None,
    options: EvalOptions,
    out: Path | None,
    overwrite: bool,
    json: bool,
) -> bool:
    """Without `virtual`, `labels` is a table. Returns whether a case failed."""
    from virtstain.cli.progress import pixel_progress
    from virtstain.reports.evaluation import check_folder
    from virtstain.reports.labelled import FILES, METHOD, score_table

    if out is not None:
        check_folder(out, overwrite, FILES)
    with pixel_progress() as show:
        if virtual:
            evaluation = virtstain.evaluate_labels(labels, virtual, source, options, progress=show)
        else:
            evaluation = virtstain.evaluate_labels_table(labels, options, progress=show)
    if json:
        print_json(evaluation.summary)
    else:
        header, *rows = score_table(evaluation.summary["models"])
        print_table(rows, header)
    say(METHOD)
    warn(
        *evaluation.warnings,
        *(f"{name} was not scored: {cause}" for name, cause in evaluation.failed.items()),
    )
    if out is not None:
        say(f"Report: {virtstain.save_labels_report(evaluation, out, overwrite)}", "green")
    return bool(evaluation.failed)


def _print(summary: dict[str, Any], json: bool) -> None:
    if json:
        print_json(summary)
    else:
        header, *rows = tables.overall(summary)
        print_table(rows, header)
        for group in ("slides", "patients"):
            header, *rows = tables.by_group(summary, group)
            if 1 < len(rows) <= _MOST_ROWS and (
                group == "slides" or summary[group].keys() != summary["slides"].keys()
            ):
                print()
                print_table(rows, header)
    for line in (*tables.comparisons(summary), tables.method(summary)):
        say(line)
    warn(*tables.concerns(summary))
