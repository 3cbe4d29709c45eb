"""`virtstain stypath-predict`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import virtstain
from virtstain.cli import stypath_shell as shared
from virtstain.cli.options import Device, Json, Overwrite, Verbose
from virtstain.cli.shell import SOME_FAILED, print_json, print_table, reporting, say, warn
from virtstain.errors import SlideError
from virtstain.stypath.options import PASSES


def stypath_predict(
    classifier: Annotated[
        Path, Argument(metavar="CLASSIFIER", help="A folder from stypath-eval, such as fold-1/stypath-300.")
    ],
    images: Annotated[list[Path], Argument(metavar="IMAGE", help="Images, or folders of them.")],
    out: Annotated[Path | None, Option(metavar="CSV", help="Write a table, with every probability.")] = None,
    passes: shared.Passes = PASSES,
    device: Device = None,
    precision: shared.Precision = None,
    overwrite: Overwrite = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Classify images, and give the uncertainty.

    The classifier comes from stypath-eval.
    """
    with reporting(verbose):
        from virtstain.cli.progress import count_progress
        from virtstain.files import check_output, protect
        from virtstain.stypath.classifier import prediction_columns
        from virtstain.stypath.folders import images_in
        from virtstain.stypath.images import Unreadable
        from virtstain.tables import write_table

        paths, loaded = images_in(images), virtstain.load_classifier(classifier, device, precision)
        if not paths:
            raise SlideError(f"{images[0]} holds no images. Give PNG, JPEG or TIFF files.")
        if out is not None:
            protect(out, [classifier, *paths])
            check_output(out, overwrite)
        found, failed = {}, {}
        with count_progress("images") as show:
            for done, path in enumerate(paths, 1):
                try:
                    (found[str(path)],) = loaded.predict([path], passes)
                except Unreadable as error:
                    failed[str(path)] = error.reason
                    warn(str(error))
                show("Classifying", done, len(paths))
        if not found:
            raise SlideError("None of the images can be read.")
        header = "path", *prediction_columns(loaded.card.classes)
        if out is not None:
            write_table(out, header, ((name, *said.cells()) for name, said in found.items()))
            say(f"Wrote: {out}", "green")
        if json:
            print_json(
                {"predictions": {name: asdict(said) for name, said in found.items()}, "failed": failed}
            )
        elif out is None:
            rows = [(n, p.label, f"{p.entropy:.3f}", f"{p.mutual_information:.3f}") for n, p in found.items()]
            print_table(rows, header[:4])
    if failed:
        raise Exit(SOME_FAILED)
