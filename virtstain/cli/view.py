"""`virtstain view`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import virtstain
from virtstain.cli.options import Json, OwnMpp, SlideMpp, Verbose, options_from
from virtstain.cli.shell import print_json, reporting, say, warn


def view(
    slides: Annotated[
        list[Path] | None,
        Argument(metavar="SLIDE", help="In any order: virtstain's own records tell their roles."),
    ] = None,
    source: Annotated[Path | None, Option(metavar="SLIDE", help="The slide that was stained.")] = None,
    virtual: Annotated[
        list[Path] | None,
        Option(metavar="SLIDE", help="A virtual slide, also another program's. Can be repeated."),
    ] = None,
    real: Annotated[
        list[Path] | None, Option(metavar="SLIDE", help="A real section. Can be repeated.")
    ] = None,
    transform: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="From register, either way round. One for each real section."),
    ] = None,
    slide_mpp: SlideMpp = None,
    source_mpp: OwnMpp = None,
    virtual_mpp: OwnMpp = None,
    real_mpp: OwnMpp = None,
    port: Annotated[int, Option(metavar="N", help="On 127.0.0.1.", show_default="a free one")] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compare slides in a browser.

    Source, virtual and real slides are served until Ctrl-C.
    """
    with reporting(verbose, "The viewer has stopped."):
        options = options_from(
            virtstain.ViewOptions,
            locals(),
            virtual=virtual or (),
            real=real or (),
            transform=transform or (),
            browser=not no_browser,
        )
        with virtstain.view(slides or (), options, warn=warn) as viewer:
            for slide in viewer.slides:
                say(f"{slide.role.capitalize()}: {slide.name}")
                warn(*slide.warnings)
            say("Open this address, and keep it to yourself. Ctrl-C stops the viewer.", "green")
            if json:
                print_json({"url": viewer.url, "port": viewer.port, "slides": [*map(asdict, viewer.slides)]})
            else:
                print(viewer.url)
            sys.stdout.flush()
            viewer.wait()
