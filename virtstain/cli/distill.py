"""`virtstain distill`."""

from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli import learning
from virtstain.cli.options import Device, Json, ModelName, Precision, Seed, SlideMpp, Verbose, options_from
from virtstain.cli.shell import reporting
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
    precision: Precision = None,
    overwrite: learning.Restart = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make a small, fast copy of a model.

    The copy is saved only if it is faithful on held-out tissue.
    """
    with reporting(verbose, learning.RESUMABLE):
        options = options_from(DistillOptions, locals(), holdout=learning.holdout_box(holdout))
        with learning.showing_events() as listen:
            result = virtstain.distill(model, slides, out, options, progress=listen)
        learning.print_result(result, json)
