"""`virtstain sensitivity`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import virtstain
from virtstain.cli import learning
from virtstain.cli.options import Device, Json, Overwrite, Seed, SlideMpp, Verbose, options_from
from virtstain.cli.shell import print_json, print_table, reporting, say
from virtstain.errors import UsageError
from virtstain.slides.writers.formats import has_image_suffix
from virtstain.training.options import SensitivityOptions


def sensitivity(
    model: Annotated[
        list[str], Option(metavar="NAME|DIR", help="A model. More can follow, to compare them.")
    ],
    slides: learning.Slides,
    more: Annotated[list[str] | None, Argument(metavar="MODEL", hidden=True)] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A folder for the table and the plots.")] = None,
    slide_mpp: SlideMpp = None,
    tiles: Annotated[int, Option(metavar="N", help="How many random tiles of tissue.")] = 100,
    tile_size: Annotated[int | None, Option(metavar="N", help="Their side.", show_default="512")] = None,
    factor: Annotated[
        list[float] | None,
        Option(metavar="X", help="A change's strength; 1 is none. Repeatable.", show_default="0.5 to 1.5"),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    precision: Annotated[
        str, Option(metavar="fp32|fp16|bf16", help="Lower ones hide small errors.")
    ] = "fp32",
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure how sensitive a model is to colour.

    It gives how far the embedding moves under changes of contrast, brightness and colour.
    """
    with reporting(verbose):
        for extra in (extra for extra in more or () if has_image_suffix(Path(extra))):
            raise UsageError(f"{extra} is no model. Give --slides once for each slide.")
        options = options_from(
            SensitivityOptions, locals(), factors=tuple(factor or SensitivityOptions.factors)
        )
        with learning.showing_events() as listen:
            result = virtstain.sensitivity([*model, *(more or ())], slides, out, options, progress=listen)
        if json:
            print_json(asdict(result))
        else:
            rows: dict[tuple[str, float], list[str]] = {}
            for r in result.responses:
                rows.setdefault((r.change, r.factor), []).append(f"{r.mse:.3g} ({r.relative_mse:.1%})")
            names = dict.fromkeys(r.model for r in result.responses)
            print_table([[*key, *cells] for key, cells in rows.items()], ["Change", "Factor", *names])
        say(
            f"Embedding MSE over {result.tiles} tiles of {result.tile_size} px. "
            "In brackets, as a share of the "
            "embedding's variance: compare models by that."
        )
        say(f"Table and plots: {out}" if out else "--out DIR saves the table and the plots.", "green")
