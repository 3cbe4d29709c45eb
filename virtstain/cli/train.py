"""`virtstain train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli import learning
from virtstain.cli.options import (
    Device,
    Json,
    OwnMpp,
    Positive,
    Precision,
    Seed,
    SlideMpp,
    Verbose,
    options_from,
)
from virtstain.cli.shell import reporting, warn_on_cpu
from virtstain.training.options import Preset, TrainOptions


def train(
    out: learning.Out,
    source: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH",
            help="H&E: a slide, a folder, a CSV, or the folder of trainA and trainB. Repeatable.",
        ),
    ] = None,
    target: Annotated[
        list[Path] | None, Option(metavar="PATH", help="The stain to imitate, likewise.")
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(metavar="CSV", help="Columns source, and labels or target (a serial section)."),
    ] = None,
    aligned: Annotated[
        bool, Option("--aligned", help="Pairs already lie on each other. Without --pairs, names pair them.")
    ] = False,
    preset: Annotated[
        Preset | None,
        Option(
            case_sensitive=False,
            help="The recipe. marker and tiny suit a CPU.",
            show_default="marker with labels, else default",
        ),
    ] = None,
    positive: Positive = None,
    nuclear: Annotated[
        bool, Option("--nuclear", help="For the marker preset: the marker is in nuclei.")
    ] = False,
    painter: Annotated[
        str | None,
        Option(
            metavar="NAME|DIR|new",
            help="For the marker preset: the painter to start from.",
            show_default="--init's, or he-panck's",
        ),
    ] = None,
    painter_steps: Annotated[int | None, Option(metavar="N", help="How long the painter trains.")] = None,
    encoder_weights: Annotated[
        Path | None, Option(metavar="FILE", help="ImageNet's ResNet-18, in place of a download.")
    ] = None,
    mpp: Annotated[
        float | None,
        Option(metavar="X", help="The model's microns per pixel.", show_default="1, or the tiles'"),
    ] = None,
    slide_mpp: SlideMpp = None,
    source_mpp: OwnMpp = None,
    target_mpp: OwnMpp = None,
    holdout: learning.Holdout = None,
    init: Annotated[str | None, Option(metavar="NAME|DIR", help="A model to start from.")] = None,
    steps: learning.Steps = None,
    batch_size: learning.BatchSize = None,
    crop_size: learning.CropSize = None,
    width: learning.Width = None,
    blocks: learning.Blocks = None,
    learning_rate: learning.LearningRate = None,
    embedding_weight: Annotated[
        float | None, Option(metavar="X", help="The weight of the embedding loss.")
    ] = None,
    guide_weight: Annotated[float | None, Option(metavar="X", help="The weight of the pairs' loss.")] = None,
    guide_pool: Annotated[
        int | None, Option(metavar="N", help="Pairs are compared in squares of N px.", show_default="32 µm")
    ] = None,
    check_every: learning.CheckEvery = None,
    keep_going: Annotated[bool, Option("--keep-going", help="Do not stop at inversion or collapse.")] = False,
    name: learning.Name = None,
    source_stain: Annotated[
        str | None, Option(metavar="TEXT", help="The stain that it takes.", show_default="H&E")
    ] = None,
    target_stain: Annotated[
        str | None, Option(metavar="TEXT", help="The stain that it imitates.", show_default="IHC")
    ] = None,
    chromogen: Annotated[
        list[str] | None,
        Option(
            metavar="dab|red|#RRGGBB",
            help="The marker's colour; twice for a double stain.",
            show_default="dab",
        ),
    ] = None,
    licence: Annotated[str | None, Option(metavar="TEXT", help="The weights' licence.")] = None,
    seed: Seed = 0,
    device: Device = None,
    precision: Precision = None,
    compile: Annotated[
        bool | None, Option(help="Use torch.compile, and CUDA graphs.", show_default="on a GPU")
    ] = None,
    overwrite: learning.Restart = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Train a model on your own slides or tiles. For several GPUs: torchrun ... -m virtstain train."""
    with reporting(verbose, learning.RESUMABLE):
        from virtstain.modelstore.card import DEFAULT_MODEL
        from virtstain.training.listing import has_labels

        options = options_from(
            TrainOptions,
            locals(),
            holdout=learning.holdout_box(holdout),
            chromogens=tuple(chromogen or ()),
            positive=tuple(positive or ()),
        )
        is_first = os.environ.get("RANK", "0") == "0"  # of torchrun's processes
        is_short = (
            preset in (Preset.TINY, Preset.MARKER) if preset else has_labels(pairs) or init == DEFAULT_MODEL
        )
        if is_first and not is_short and steps is None:
            warn_on_cpu(
                device,
                f"On a CPU, --preset {preset or Preset.DEFAULT} can take days. --preset marker takes under "
                "an hour, and --preset tiny minutes.",
            )
        with learning.showing_events() as listen:
            result = virtstain.train(source, target, out=out, pairs=pairs, options=options, progress=listen)
        if is_first:
            learning.print_result(result, json)
