"""`virtstain infer`."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import virtstain
from virtstain.cli.shell import (
    Json,
    ModelName,
    Overwrite,
    SlideMpp,
    Verbose,
    print_json,
    reporting,
    say,
)
from virtstain.errors import UsageError
from virtstain.geometry import Box, whole_numbers
from virtstain.inference.options import InferOptions, InferResult, Statistics
from virtstain.slides.writers.formats import Compression, Format

_STAGES = {"mask": "Finding tissue", "stain": "Staining", "finish": "Closing the pyramid"}


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"


def infer(
    slide: Annotated[Path, Argument(help="An H&E slide or image.")],
    out: Annotated[Path, Option(help="A .ome.tiff, .tiff, .ome.zarr or .png file, or a folder.")],
    model: ModelName = None,
    slide_mpp: SlideMpp = None,
    region: Annotated[
        str | None,
        Option(metavar="X,Y,W,H", help="Stain only this box of level-0 pixels, or a GeoJSON file's."),
    ] = None,
    mask: Annotated[Path | None, Option(help="Where to stain: an image (tissue white) or GeoJSON.")] = None,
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
        str | None, Option(metavar="D", help="cpu, cuda, cuda:N or mps; by default the best.")
    ] = None,
    precision: Annotated[
        Precision | None, Option(case_sensitive=False, help="By default the fastest that the device has.")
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
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Stain a slide virtually. Run the same command again to resume it."""
    with reporting(verbose, "Interrupted. Finished work is kept: run the same command to go on."):
        from virtstain.cli.progress import pixel_progress

        if mask is not None and no_mask:
            raise UsageError("--mask and --no-mask contradict each other. Give one.")
        numbers = None if region is None else whole_numbers(region, 4)
        options = InferOptions(
            slide_mpp=slide_mpp,
            region=Box(*numbers) if numbers else region,
            mask=mask or not no_mask,
            tile_size=tile_size,
            overlap=overlap,
            statistics=statistics,
            device=device,
            precision=precision,
            compression=compression,
            format=format_,
            overwrite=overwrite,
            preview=not no_preview,
        )
        with pixel_progress() as show:
            result = virtstain.infer(
                slide, out, options, model=model, progress=lambda p: show(_STAGES[p.stage], p.done, p.total)
            )
        _summarise(result)
        if json:
            print_json(asdict(result))


def _summarise(result: InferResult) -> None:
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
    if result.preview is not None:
        say(f"Preview: {result.preview}")
    for warning in result.warnings:
        say(f"Warning: {warning}", "yellow")
    say(f"Synthetic image by {result.model}. {result.caveat}. Not for diagnosis.", "yellow")
