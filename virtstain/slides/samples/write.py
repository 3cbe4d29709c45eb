"""Writing a generated specimen as slides."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from virtstain import __version__
from virtstain.errors import UsageError
from virtstain.files import StrPath, digest, refuse_existing, write_whole
from virtstain.geometry import Box
from virtstain.slides.provenance import Provenance
from virtstain.slides.readers.base import Pixels
from virtstain.slides.samples.specimen import GLASS, Specimen, Stain
from virtstain.slides.view import in_pieces
from virtstain.slides.writers.container import Canvas
from virtstain.slides.writers.formats import Compression
from virtstain.slides.writers.output import Output

_PIECE = 512
"""Drawn in pieces that stay in the processor's cache."""


def sample_canvas(specimen: Specimen, stain: Stain, encoding: str) -> Canvas:
    record = Provenance(
        kind="sample",
        name=f"SYNTHETIC sample {'H&E' if stain == 'he' else 'IHC'}: generated, not tissue",
        mpp=specimen.mpp,
        job=digest(__version__, specimen, stain, encoding),
        settings={"stain": stain, "seed": specimen.seed, "chromogen": specimen.chromogen},
    )
    return Canvas(specimen.width, specimen.height, GLASS[stain], record)


def write_sample(
    out: StrPath,
    specimen: Specimen | None = None,
    stain: Stain = "he",
    *,
    compression: Compression | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Write one section of `specimen`, in memory that does not grow with it.

    `progress` is given the pixels done and their total.
    """
    specimen = specimen or Specimen()
    output = Output(Path(out), compression, overwrite)
    canvas = sample_canvas(specimen, stain, output.encoding)

    def render(block: Box) -> Pixels:
        return in_pieces(block, _PIECE, lambda piece: specimen.render(piece, stain))

    if not output.already_holds(canvas.provenance.job):
        output.write(canvas, render, progress)
    return output.path


def write_sections(
    he: Path,
    ihc: Path | None,
    matches: Path | None,
    specimen: Specimen,
    compression: Compression | None,
    overwrite: bool,
    progress: Callable[[str, int, int], None],
) -> None:
    """The H&E section and, where they have a path, the IHC section and corresponding points of the two."""
    paths = [path for path in (he, ihc, matches) if path is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("--out, --ihc and --matches must be different files.")
    small = {matches: _matches(specimen)} if matches else {}
    refuse_different(small, overwrite)
    write = partial(write_sample, specimen=specimen, compression=compression, overwrite=overwrite)
    if ihc is not None:
        Output(ihc, compression)  # refuses a wrong path before the first slide is drawn
    write(he, stain="he", progress=partial(progress, "Drawing H&E"))
    if ihc is not None:
        write(ihc, stain="ihc", progress=partial(progress, "Drawing IHC"))
    for path, content in small.items():
        write_whole(path, content)


def refuse_different(files: Mapping[Path, bytes], overwrite: bool) -> None:
    """A file that already has its content is no obstacle, so a command can be repeated."""
    for path, content in files.items():
        if not (path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content):
            refuse_existing(path, overwrite)


def _matches(specimen: Specimen) -> bytes:
    """The known deformation, as a 9 x 9 grid of corresponding points."""
    shares = np.linspace(0.1, 0.9, 9)
    ihc = np.stack(np.meshgrid(shares * specimen.width, shares * specimen.height), -1).reshape(-1, 2)
    rows = (",".join(f"{value:.2f}" for value in row) for row in np.hstack((specimen.to_he(ihc), ihc)))
    return "\n".join(("he_x,he_y,ihc_x,ihc_y", *rows, "")).encode()
