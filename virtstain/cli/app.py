"""The `virtstain` command."""

import atexit
import gc
from typing import Annotated

import typer

from virtstain import __version__
from virtstain.cli import (
    distill,
    evaluate,
    infer,
    info,
    mask,
    models,
    register,
    sample,
    sensitivity,
    train,
    view,
)
from virtstain.cli.stypath_augment import stypath_augment
from virtstain.cli.stypath_eval import stypath_eval
from virtstain.cli.stypath_predict import stypath_predict

app = typer.Typer(
    help="Seamless whole-slide virtual staining. For research only: every output is synthetic.",
    epilog="To try it:\n\n\b\nvirtstain sample --out sample.ome.tiff\n"
    "virtstain infer sample.ome.tiff --out virtual.ome.tiff\n"
    "virtstain view sample.ome.tiff virtual.ome.tiff",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(infer.infer)
app.command("eval")(evaluate.evaluate)
app.command()(register.register)
app.command()(train.train)
app.command()(distill.distill)
app.command()(sensitivity.sensitivity)
app.command()(view.view)
app.command()(info.info)
app.command()(mask.mask)
app.command()(sample.sample)
app.command()(stypath_augment)
app.command()(stypath_eval)
app.command()(stypath_predict)
app.add_typer(models.app, name="models")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"virtstain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    atexit.register(gc.freeze)  # searching torch's objects for cycles at exit would take 0.4 s
    app(prog_name="virtstain")
