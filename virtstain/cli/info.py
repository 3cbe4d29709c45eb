"""`virtstain info`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import virtstain
from virtstain.cli.options import Json, SlideMpp, Verbose
from virtstain.cli.shell import print_json, print_table, reporting


def info(
    slide: Annotated[Path, Argument(metavar="SLIDE", help="A slide or image.")],
    slide_mpp: SlideMpp = None,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show a slide's size, levels and pixel size.

    For a slide that virtstain wrote, it also shows how that was made.
    """
    with reporting(verbose), virtstain.open_slide(slide, slide_mpp) as opened:
        if json:
            print_json(opened.describe())
            return
        known = f"{opened.mpp:.5g} µm ({opened.mpp_origin})" if opened.mpp else None
        rows: list[list[object]] = [
            ["Format", opened.format],
            ["Size", f"{opened.width} x {opened.height} px"],
            ["Pixel size", known or f"unknown: the file {opened.mpp_origin}. Pass --slide-mpp."],
            ["Levels", "\n".join(f"{v.width} x {v.height} (1/{v.downsample:g})" for v in opened.levels)],
            ["Fingerprint", opened.fingerprint],
        ]
        if opened.scanned:
            rows.append(["Scanned area", f"{opened.scanned} (QuPath counts from its corner)"])
        if record := opened.provenance:
            rows.append(["Made by", f"{record.software}: {record.name}"])
            if source := record.source:
                place = f"from x={source.x:g}, y={source.y:g}, at 1/{source.downsample:g}"
                rows.append(["Source", f"{source.fingerprint}, {place}"])
        print_table(rows)
