"""`virtstain models`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import virtstain
from virtstain.cli import learning
from virtstain.cli.options import Device, Json, Overwrite, Precision, SlideMpp, Verbose, options_from
from virtstain.cli.shell import print_json, print_table, reporting, say

if TYPE_CHECKING:
    from virtstain.modelstore.card import Card

Model = Annotated[str, Argument(metavar="NAME|DIR", help="A built-in model or a model's folder.")]

app = Typer(help="List, show, import and calibrate models.", no_args_is_help=True, rich_markup_mode=None)


@app.command("list")
def list_(json: Json = False, verbose: Verbose = False) -> None:
    """List the built-in models."""
    with reporting(verbose):
        from virtstain.modelstore.card import builtin_models, default_model, read_card

        cards = [read_card(folder) for folder in builtin_models().values()]
        if json:
            print_json(
                {"default": default_model(), "models": [card.model_dump(mode="json") for card in cards]}
            )
            return
        rows: list[list[object]] = [[card.name, _stains(card), card.mpp, card.caveat] for card in cards]
        print_table(rows, ("Name", "Stains", "µm/px", "Caveat"))
        say(f"Default: {default_model()} (VIRTSTAIN_MODEL sets another)")


@app.command()
def show(model: Model, json: Json = False, verbose: Verbose = False) -> None:
    """Show a model's card."""
    with reporting(verbose):
        from virtstain.modelstore.card import find_model, read_card

        _show(read_card(find_model(model)), json)


@app.command("import")
def import_(
    checkpoint: Annotated[
        Path, Argument(metavar="CHECKPOINT", help="A generator's .pth file, or a training run's folder.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The new model's folder.")],
    mpp: Annotated[float, Option(metavar="X", help="Microns per pixel of the tiles that it was trained on.")],
    name: Annotated[str | None, Option(metavar="TEXT", help="By default the folder's name.")] = None,
    source_stain: Annotated[str, Option(metavar="TEXT", help="The stain that it takes.")] = "H&E",
    target_stain: Annotated[str, Option(metavar="TEXT", help="The stain that it imitates.")] = "IHC",
    chromogen: Annotated[
        list[str] | None, Option(metavar="dab|red", help="Repeat it for a double stain.", show_default="dab")
    ] = None,
    cell_size: Annotated[
        int, Option(metavar="N", help="The side of the crops that it was trained on.")
    ] = 256,
    licence: Annotated[str, Option(metavar="TEXT", help="The weights' licence.")] = "not stated",
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Import a CycleGAN, CUT or ASP generator. Its architecture is recognised from the file."""
    with reporting(verbose):
        from virtstain.modelstore.checkpoints import find_checkpoint

        chromogens = tuple(name.lower() for name in chromogen or ["dab"])
        facts = virtstain.ModelFacts(mpp, name, source_stain, target_stain, chromogens, cell_size, licence)
        file = find_checkpoint(checkpoint)
        card = virtstain.import_model(file, out, facts, overwrite)
        say(f"Imported {file}. Use it with --model {out}", "green")
        _show(card, json)


@app.command()
def calibrate(
    model: Model,
    slides: learning.Slides,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write a copy, and leave the model as it is.")
    ] = None,
    slide_mpp: SlideMpp = None,
    device: Device = None,
    precision: Precision = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Record what a model's training tissue is like.

    Give some of the slides that it was trained on. infer can then point out unfamiliar tissue.
    """
    with reporting(verbose):
        options = options_from(virtstain.CalibrateOptions, locals())
        with learning.showing_events() as listen:
            card = virtstain.calibrate(model, slides, out, options, progress=listen)
        _show(card, json)


def _stains(card: "Card") -> str:
    return f"{card.source_stain} to {card.target_stain}"


def _show(card: "Card", json: bool) -> None:
    if json:
        print_json(card.model_dump(mode="json"))
        return
    print_table(
        [
            ["Name", card.name],
            ["Caveat", card.caveat],
            ["Stains", _stains(card)],
            ["Chromogens", ", ".join(f"{c.name} {c.marker}".strip() for c in card.chromogens)],
            ["Pixel size", f"{card.mpp:g} µm"],
            ["Network", card.architecture],
            ["Statistics", card.statistics],
            [
                "Familiarity",
                f"from {card.familiarity.squares:,} squares" if card.familiarity else "not calibrated",
            ],
            ["Training data", card.training_data.description],
            ["Limits", "\n".join(f"- {limit}" for limit in card.limits)],
            ["Licence", card.licence],
        ]
    )
