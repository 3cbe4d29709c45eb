"""`virtstain distill`."""

from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli import learning
from virtstain.cli.shell import Device, Json, ModelName, Seed, SlideMpp, Verbose, reporting
from virtstain.training.options import DistillOptions


def distill(
    slides: learning.Slides,
    out: learning.Out,
    model: ModelName = None,
    slide_mpp: SlideMpp = None,
    holdout: learning.Holdout = None,
    steps: learning.Steps = None,
    batch_size: learning.BatchSize = None,
    crop_size: learning.CropSize = None,
    width: learning.Width = None,
    blocks: learning.Blocks = None,
    learning_rate: learning.LearningRate = None,
    least_dice: Annotated[
        float, Option(metavar="X", help="Refuse a student whose marker agrees less. 0 saves any student.")
    ] = DistillOptions.least_dice,
    check_every: learning.CheckEvery = None,
    name: learning.Name = None,
    seed: Seed = 0,
    device: Device = None,
    precision: learning.Precision = None,
    overwrite: learning.Restart = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make a small, fast copy of a model, and measure how faithful it is."""
    with reporting(verbose, learning.RESUMABLE):
        options = DistillOptions(
            slide_mpp=slide_mpp,
            holdout=learning.holdout_box(holdout),
            steps=steps,
            batch_size=batch_size,
            crop_size=crop_size,
            width=width,
            blocks=blocks,
            learning_rate=learning_rate,
            least_dice=least_dice,
            check_every=check_every,
            name=name,
            seed=seed,
            device=device,
            precision=precision,
            overwrite=overwrite,
        )
        with learning.showing_events() as listen:
            result = virtstain.distill(model, slides, out, options, progress=listen)
        learning.print_result(result, json)
