"""A generated study, with input for every command: serial sections, their table, and labelled tiles."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from virtstain.errors import UsageError
from virtstain.files import StrPath, write_whole
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.samples.specimen import Specimen
from virtstain.slides.samples.write import refuse_different, write_sample
from virtstain.slides.writers.formats import Compression

PATIENTS, _MOST_PATIENTS = 3, 1000
_TILE, _TILES_OF_A_CLASS, _SEARCHED_SIDE = 64, 4, 768


@dataclass(frozen=True)
class Study:
    he: Path
    ihc: Path
    """Folders with a slide for each patient, under the same names."""
    pairs: Path
    """The table for `train`."""
    tiles: Path
    """A dataset for StyPath, of the classes `stroma` and `tumour`."""


def write_study(
    out: StrPath,
    specimen: Specimen | None = None,
    patients: int = PATIENTS,
    *,
    compression: Compression | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Study:
    """The first patient has `specimen`, and each further one the next seed.

    `progress` is given the slides' pixels done and their total.
    """
    if not 1 <= patients <= _MOST_PATIENTS:
        raise UsageError(f"--patients {patients} is outside 1 to {_MOST_PATIENTS:,}.")
    first, folder = specimen or Specimen(), Path(out)
    study = Study(folder / "he", folder / "ihc", folder / "pairs.csv", folder / "tiles")
    seeds = {f"P{n + 1}": first.seed + n for n in range(patients)}
    pairs, labels, small = ["source,target,patient\n"], ["path,label,patient\n"], {}
    for patient, seed in seeds.items():
        pairs.append(f"he/{patient}.ome.tiff,ihc/{patient}.ome.tiff,{patient}\n")
        for label, pictures in _tiles(seed).items():
            for number, picture in enumerate(pictures, 1):
                name = f"{label}/{patient}-{number}.png"
                small[study.tiles / name] = picture
                labels.append(f"{name},{label},{patient}\n")
    small |= {study.pairs: "".join(pairs).encode(), study.tiles / "labels.csv": "".join(labels).encode()}
    refuse_different(small, overwrite)

    def advance(slides_done: int, done: int, _: int) -> None:
        if progress is not None:
            progress(slides_done * first.bounds.area + done, 2 * patients * first.bounds.area)

    write = partial(write_sample, compression=compression, overwrite=overwrite)
    for number, (patient, seed) in enumerate(seeds.items()):
        own, name = replace(first, seed=seed), f"{patient}.ome.tiff"
        write(study.he / name, own, "he", progress=partial(advance, 2 * number))
        write(study.ihc / name, own, "ihc", progress=partial(advance, 2 * number + 1))
    for path, content in small.items():
        write_whole(path, content)
    return study


def _tiles(seed: int) -> dict[str, list[bytes]]:
    """PNGs of the squares that have the least and the most marker."""
    tissue = Specimen(_SEARCHED_SIDE, _SEARCHED_SIDE, seed=seed, dense=True)
    marker = tissue.marker(tissue.bounds)
    boxes = sorted(tissue.bounds.split(_TILE), key=lambda box: marker[box.slices].sum())
    chosen = {"stroma": boxes[:_TILES_OF_A_CLASS], "tumour": boxes[-_TILES_OF_A_CLASS:]}
    return {label: [picture_bytes(tissue.render(box), "PNG") for box in own] for label, own in chosen.items()}
