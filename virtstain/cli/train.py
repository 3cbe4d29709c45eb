"""`virtstain train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli import learning
from virtstain.cli.shell import Device, Json, OwnMpp, Seed, SlideMpp, Verbose, reporting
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
        Option(metavar="CSV", help="Serial sections: columns source and target; optionally patient."),
    ] = None,
    aligned: Annotated[
        bool, Option("--aligned", help="Pairs already lie on each other. Without --pairs, names pair them.")
    ] = False,
    preset: Annotated[Preset, Option(case_sensitive=False, help="The recipe.")] = Preset.DEFAULT,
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
    embedding_weight: Annotated[float | None, Option(metavar="X", help="The weight of Eq. 1.")] = None,
    guide_weight: Annotated[float | None, Option(metavar="X", help="The weight of the pairs' loss.")] = None,
    guide_pool: Annotated[
        int | None, Option(metavar="N", help="Pairs are compared in squares of N px.", show_default="32 µm")
    ] = None,
    check_every: learning.CheckEvery = None,
    keep_going: Annotated[bool, Option("--keep-going", help="Do not stop at inversion or collapse.")] = False,
    name: learning.Name = None,
    source_stain: Annotated[str | None, Option(help="For the card.", show_default="H&E")] = None,
    target_stain: Annotated[str | None, Option(help="For the card.", show_default="IHC")] = None,
    chromogen: Annotated[
        list[str] | None,
        Option(metavar="dab|red|#RRGGBB", help="Twice for a double stain.", show_default="dab"),
    ] = None,
    licence: Annotated[str | None, Option(help="For the card.")] = None,
    seed: Seed = 0,
    device: Device = None,
    precision: learning.Precision = None,
    compile: Annotated[
        bool | None, Option(help="Use torch.compile, and CUDA graphs.", show_default="on a GPU")
    ] = None,
    overwrite: learning.Restart = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Train a model on your own slides or tiles. For several GPUs: torchrun ... -m virtstain train."""
    with reporting(verbose, learning.RESUMABLE):
        options = TrainOptions(
            preset=preset,
            aligned=aligned,
            mpp=mpp,
            slide_mpp=slide_mpp,
            source_mpp=source_mpp,
            target_mpp=target_mpp,
            holdout=learning.holdout_box(holdout),
            init=init,
            steps=steps,
            batch_size=batch_size,
            crop_size=crop_size,
            width=width,
            blocks=blocks,
            learning_rate=learning_rate,
            embedding_weight=embedding_weight,
            guide_weight=guide_weight,
            guide_pool=guide_pool,
            check_every=check_every,
            keep_going=keep_going,
            name=name,
            source_stain=source_stain,
            target_stain=target_stain,
            chromogens=tuple(chromogen or ()),
            licence=licence,
            seed=seed,
            device=device,
            precision=precision,
            compile=compile,
            overwrite=overwrite,
        )
        with learning.showing_events() as listen:
            result = virtstain.train(source, target, out=out, pairs=pairs, options=options, progress=listen)
        if os.environ.get("RANK", "0") == "0":
            learning.print_result(result, json)
