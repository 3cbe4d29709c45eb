"""`virtstain infer`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import virtstain
from virtstain.cli.options import Json, ModelName, Overwrite, SlideMpp, Verbose, options_from
from virtstain.cli.shell import print_json, reporting, say, warn
from virtstain.cohort.options import CohortOptions
from virtstain.errors import UsageError
from virtstain.geometry import Box, whole_numbers
from virtstain.inference.options import InferOptions, InferResult, Statistics
from virtstain.slides.writers.formats import Compression, Format

_STAGES = {"mask": "Finding tissue", "stain": "Staining", "finish": "Closing the pyramid"}


def infer(
    slides: Annotated[
        list[Path], Argument(metavar="SLIDE", help="H&E slides or images, folders of them, or CSV tables.")
    ],
    out: Annotated[
        Path, Option(metavar="PATH", help="A .ome.tiff, .tiff, .ome.zarr or .png file, or a folder.")
    ],
    model: ModelName = None,
    marker_map: Annotated[
        Path | None,
        Option(metavar="PATH", help="Also write the marker's probability: a file, or a folder for a cohort."),
    ] = None,
    slide_mpp: SlideMpp = None,
    region: Annotated[
        str | None,
        Option(metavar="X,Y,W,H", help="Stain only this box of level-0 pixels, or a GeoJSON file's."),
    ] = None,
    mask: Annotated[
        Path | None,
        Option(
            metavar="PATH", help="Where to stain: an image (tissue white) or GeoJSON; a folder for a cohort."
        ),
    ] = None,
    no_mask: Annotated[bool, Option("--no-mask", help="Stain the glass too.")] = False,
    tile_size: Annotated[
        int | None, Option(metavar="N", help="The largest window, overlap included.")
    ] = None,
    overlap: Annotated[
        int | None, Option(metavar="N", help="Pixels that neighbouring windows share.")
    ] = None,
    statistics: Annotated[
        Statistics | None,
        Option(
            case_sensitive=False,
            help="Where norms get statistics; the model says by default. tile has seams.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        Option(
            metavar="D",
            help="cpu, cuda, cuda:N or mps; by default the best. For a cohort also a list, or all.",
        ),
    ] = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="fp32|fp16|bf16|int8|fp8",
            parser=str.lower,
            help="By default the fastest that the device has.",
        ),
    ] = None,
    compression: Annotated[
        Compression | None,
        Option(case_sensitive=False, help="For TIFF; deflate is lossless.", show_default="jpeg"),
    ] = None,
    format_: Annotated[
        Format | None,
        Option("--format", case_sensitive=False, help="When --out is a folder.", show_default="ome.tiff"),
    ] = None,
    no_preview: Annotated[bool, Option("--no-preview", help="Write no preview picture.")] = False,
    fallback_mpp: Annotated[
        float | None, Option(metavar="X", help="In a cohort: for slides that record no pixel size.")
    ] = None,
    annotations: Annotated[
        Path | None,
        Option(metavar="PATH", help="GeoJSON areas to report the marker in, or a folder of them."),
    ] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Stain only this part of the cohort, as in a job array.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the workers of a Dask scheduler.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Give tissue area, time and disk needed; write nothing.")
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Stain slides virtually. Run the same command again to resume."""
    with reporting(verbose, "Interrupted. Finished work is kept: run the same command to go on."):
        from virtstain.cli import cohort
        from virtstain.slides.finding import is_collection
        from virtstain.tables import is_table

        if mask is not None and no_mask:
            raise UsageError("--mask and --no-mask contradict each other. Give one.")
        numbers = None if region is None else whole_numbers(region, 4)
        options = options_from(
            InferOptions,
            locals(),
            region=Box(*numbers) if numbers else region,
            mask=mask or not no_mask,
            format=format_,
            preview=not no_preview,
        )
        many = options_from(CohortOptions, locals())
        is_one = len(slides) == 1 and not (is_collection(slides[0]) or is_table(slides[0]))
        if dry_run:
            status = cohort.dry_run(slides, out, options, many, model, json)
        elif is_one and many == CohortOptions():
            status = _stain_one(slides[0], out, options, model, json)
        else:
            status = cohort.stain_cohort(slides, out, options, many, model, json)
    raise Exit(status)


def _stain_one(slide: Path, out: Path, options: InferOptions, model: str | None, json: bool) -> int:
    from virtstain.cli.progress import pixel_progress
    from virtstain.nets.devices import device_names

    options = replace(options, device=device_names(options.device)[0])
    with pixel_progress() as show:
        result = virtstain.infer(
            slide, out, options, model=model, progress=lambda p: show(_STAGES[p.stage], p.done, p.total)
        )
    _summarise(result)
    if json:
        print_json(vars(result) | {"quality": result.quality and result.quality.model_dump(exclude={"map"})})
    return 0


def _summarise(result: InferResult) -> None:
    from virtstain.slides.provenance import FLAG_MEANINGS

    size = f"{result.width} x {result.height} px at {result.mpp:.4g} µm/px"
    if result.status == "up-to-date":
        say(f"{result.output} already exists, from the same slide and settings. --overwrite stains it again.")
    elif result.status == "no-tissue":
        say(f"No tissue found: {result.output} is all glass, {size}. --no-mask stains everything.", "yellow")
    else:
        say(f"Wrote {result.output}: {size}", "green")
        stained, resumed = result.stained_pixels / 1e6, result.resumed_pixels / 1e6
        say(
            f"Stained {stained:,.1f} MP in {result.seconds:.1f} s ({stained / result.seconds:.3g} MP/s; "
            f"{result.device}, {result.precision}, {result.statistics} statistics)"
            + (f", resumed after {resumed:,.1f} MP" if resumed else "")
        )
    if result.marker_map is not None:
        say(f"Marker map: {result.marker_map}")
    if result.preview is not None:
        say(f"Preview: {result.preview}")
    if (quality := result.quality) is not None and quality.verdict != "no-tissue":
        share, flags = quality.unfamiliar_share, f" as {', '.join(quality.flags)}" * bool(quality.flags)
        familiar = (
            "familiarity was not checked"
            if share is None
            else f"{share:.0%} of the judged tissue is unfamiliar"
        )
        if quality.uncertain_share is not None:
            familiar += f", and the marker is uncertain in {quality.uncertain_share:.0%}"
        say(f"Checks: {quality.verdict}{flags}; {familiar}.", "red" if flags else None)
        for flag in quality.flags:
            say(FLAG_MEANINGS[flag], "red")
    warn(*result.warnings)
    say(f"Synthetic image by {result.model}. {result.caveat}. Not for diagnosis.", "yellow")
