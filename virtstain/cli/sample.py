"""`virtstain sample`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli.shell import Json, Overwrite, Verbose, print_json, reporting, say
from virtstain.errors import UsageError
from virtstain.files import refuse_existing
from virtstain.geometry import whole_numbers
from virtstain.slides.writers.formats import Compression


def sample(
    out: Annotated[Path, Option(help="The H&E slide: .ome.tiff, .tiff, .ome.zarr or .png.")],
    size: Annotated[str, Option(metavar="WxH", help="In pixels; one number gives a square.")] = "3072x2048",
    slide_mpp: Annotated[float, Option(metavar="X", help="Microns per pixel.")] = 1.05,
    seed: Annotated[int, Option(metavar="N", help="Another seed gives another specimen.")] = 0,
    dense: Annotated[bool, Option("--dense", help="Tissue from edge to edge.")] = False,
    ihc: Annotated[Path | None, Option(help="Also write the matching IHC section here.")] = None,
    matches: Annotated[
        Path | None, Option(help="Also write corresponding points of the two, as CSV.")
    ] = None,
    chromogen: Annotated[str, Option(metavar="red|dab", help="The IHC marker's colour.")] = "red",
    rotation: Annotated[float, Option(metavar="DEGREES", help="How far the IHC section is turned.")] = 7.0,
    bend: Annotated[float, Option(metavar="X", help="How far it is bent, as a share of its side.")] = 0.01,
    compression: Annotated[Compression | None, Option(case_sensitive=False, help="For TIFF.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Generate an H&E slide of any size, and on request its IHC section with a known marker."""
    with reporting(verbose):
        from virtstain.cli.progress import pixel_progress
        from virtstain.slides.samples.write import write_matches
        from virtstain.slides.writers.output import Output

        sides = whole_numbers(size, 2) or whole_numbers(size, 1)
        if sides is None:
            raise UsageError(f"--size {size} is not WIDTHxHEIGHT in whole pixels.")
        specimen = virtstain.Specimen(
            sides[0], sides[-1], slide_mpp, seed, dense, chromogen.lower(), rotation, bend
        )
        paths = [path for path in (out, ihc, matches) if path is not None]
        if len({path.resolve() for path in paths}) < len(paths):
            raise UsageError("--out, --ihc and --matches must be different files.")
        if ihc is not None:
            Output(ihc, compression)  # refuses a wrong path before the first slide is drawn
        if matches is not None:
            refuse_existing(matches, overwrite)
        write = partial(virtstain.write_sample, compression=compression, overwrite=overwrite)
        with pixel_progress() as show:
            write(out, specimen, "he", progress=partial(show, "Drawing H&E"))
            if ihc is not None:
                write(ihc, specimen, "ihc", progress=partial(show, "Drawing IHC"))
        if matches is not None:
            write_matches(matches, specimen)
        say(f"Wrote {', '.join(map(str, paths))}: {sides[0]} x {sides[-1]} px at {slide_mpp:g} µm/px")
        if json:
            print_json(
                {
                    "output": out,
                    "ihc": ihc,
                    "matches": matches,
                    "width": specimen.width,
                    "height": specimen.height,
                    "mpp": slide_mpp,
                }
            )
