"""`virtstain sample`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import virtstain
from virtstain.cli.options import Json, Overwrite, Verbose
from virtstain.cli.shell import print_json, reporting, say
from virtstain.errors import UsageError
from virtstain.geometry import whole_numbers
from virtstain.slides.writers.formats import Compression, has_image_suffix


def sample(
    out: Annotated[
        Path,
        Option(metavar="PATH", help="A .ome.tiff, .tiff, .ome.zarr or .png file, or a folder for a study."),
    ],
    size: Annotated[str, Option(metavar="WxH", help="In pixels; one number gives a square.")] = "3072x2048",
    slide_mpp: Annotated[float, Option(metavar="X", help="Microns per pixel.")] = 1.05,
    seed: Annotated[int, Option(metavar="N", help="Another seed gives another specimen.")] = 0,
    dense: Annotated[bool, Option("--dense", help="Tissue from edge to edge.")] = False,
    patients: Annotated[int | None, Option(metavar="N", help="In a study.", show_default="3")] = None,
    ihc: Annotated[
        Path | None, Option(metavar="PATH", help="Also write the matching IHC section here.")
    ] = None,
    matches: Annotated[
        Path | None, Option(metavar="CSV", help="Also write corresponding points of the two.")
    ] = None,
    chromogen: Annotated[str, Option(metavar="red|dab", help="The IHC marker's colour.")] = "red",
    rotation: Annotated[float, Option(metavar="DEGREES", help="How far the IHC section is turned.")] = 7.0,
    bend: Annotated[float, Option(metavar="X", help="How far it is bent, as a share of its side.")] = 0.01,
    compression: Annotated[Compression | None, Option(case_sensitive=False, help="For TIFF.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Generate slides to try the other commands on.

    A file gets an H&E slide of any size. A folder gets a study: each patient's H&E and IHC sections, with a
    known marker, a table of the pairs, and labelled tiles.
    """
    with reporting(verbose):
        from virtstain.cli.progress import pixel_progress
        from virtstain.slides.samples.study import PATIENTS
        from virtstain.slides.samples.write import write_sections

        sides = whole_numbers(size, 2) or whole_numbers(size, 1)
        if sides is None:
            raise UsageError(f"--size {size} is not WIDTHxHEIGHT in whole pixels.")
        width, height = sides[0], sides[-1]
        specimen = virtstain.Specimen(
            width, height, slide_mpp, seed, dense, chromogen.lower(), rotation, bend
        )
        with pixel_progress() as show:
            if has_image_suffix(out):
                if patients is not None:
                    raise UsageError(
                        f"--patients is for a study, and {out} is a file. Give a folder as --out."
                    )
                files = {"output": out, "ihc": ihc, "matches": matches}
                write_sections(out, ihc, matches, specimen, compression, overwrite, show)
            else:
                if ihc or matches:
                    raise UsageError(f"--ihc and --matches go with one slide. Give --out {out}.ome.tiff.")
                study = virtstain.write_study(
                    out,
                    specimen,
                    PATIENTS if patients is None else patients,
                    compression=compression,
                    overwrite=overwrite,
                    progress=partial(show, "Drawing"),
                )
                files = vars(study)
        written = ", ".join(str(path) for path in files.values() if path)
        say(f"Wrote {written}: {width} x {height} px at {slide_mpp:g} µm/px")
        if json:
            print_json(files | {"width": width, "height": height, "mpp": slide_mpp})
