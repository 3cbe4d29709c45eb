"""`virtstain register`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli.options import Json, Overwrite, OwnMpp, SlideMpp, Verbose, options_from
from virtstain.cli.shell import print_json, reporting, say, warn
from virtstain.errors import UsageError
from virtstain.slides.writers.formats import Compression


def register(
    fixed: Annotated[Path, Option(metavar="SLIDE", help="The slide that stays in place.")],
    moving: Annotated[Path, Option(metavar="SLIDE", help="The slide that is laid over it.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The transform, a .json file; an overlay goes beside it.")
    ] = None,
    warped: Annotated[
        Path | None, Option(metavar="PATH", help="Write the moving slide in the fixed one's frame.")
    ] = None,
    points: Annotated[
        Path | None, Option(metavar="FILE", help="A CSV of x,y, or GeoJSON, in the moving slide.")
    ] = None,
    points_out: Annotated[
        Path | None, Option(metavar="FILE", help="The same, carried to the fixed slide.")
    ] = None,
    transform: Annotated[
        Path | None, Option(metavar="FILE", help="Use this stored transform, and do not register.")
    ] = None,
    slide_mpp: SlideMpp = None,
    fixed_mpp: OwnMpp = None,
    moving_mpp: OwnMpp = None,
    compression: Annotated[
        Compression | None, Option(case_sensitive=False, help="For a --warped TIFF.")
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Align two serial sections.

    They may lie at any rotation or mirroring, and in fragments.
    """
    with reporting(verbose):
        from virtstain.cli.progress import pixel_progress

        if not (out or warped or points_out):
            raise UsageError("There is nothing to write. Give --out, --warped or --points-out.")
        options = options_from(virtstain.RegisterOptions, locals())
        with pixel_progress() as show:
            show("Registering", 0, 0)
            result = virtstain.register(fixed, moving, out, options, progress=partial(show, "Warping"))
        found = result.transform.summary()
        say(
            f"Aligned in {found['pieces']} piece{'s' * (found['pieces'] != 1)}: "
            f"{'mirrored and ' * bool(found['mirrored'])}turned {found['rotation_degrees']:.1f}° clockwise",
            "green",
        )
        for side in ("fixed", "moving"):
            share, area = found[f"{side}_matched_share"], found[f"{side}_left_out_mm2"]
            say(
                f"{side.capitalize()} slide: {share:.0%} of the tissue has a partner, {area:.2f} mm² left out"
            )
        say(f"Wrote {', '.join(map(str, result.written.values()))}")
        warn(*result.warnings)
        if json:
            print_json({**found, **result.written, "warnings": result.warnings})
