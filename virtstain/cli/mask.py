"""`virtstain mask`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import virtstain
from virtstain.cli.options import Json, ModelName, Overwrite, SlideMpp, Verbose
from virtstain.cli.shell import print_json, reporting, say


def mask(
    slide: Annotated[Path, Argument(metavar="SLIDE", help="A slide or image.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .png file; tissue is white.")],
    model: ModelName = None,
    slide_mpp: SlideMpp = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Save a slide's tissue mask.

    Look at it, or edit it for infer --mask.
    """
    with reporting(verbose):
        found = virtstain.save_mask(slide, out, model=model, slide_mpp=slide_mpp, overwrite=overwrite)
        share = float(found.grid.mean())
        say(f"Wrote {out}: {share:.1%} of the slide is tissue")
        if json:
            print_json({"output": out, "tissue_share": share})
