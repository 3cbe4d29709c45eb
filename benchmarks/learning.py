"""Short runs of the commands that learn or probe, with all that they do before and after their steps."""

from pathlib import Path

import virtstain
from benchmarks import limits
from benchmarks.commands import OUT, both_ways
from benchmarks.harness import Bench
from virtstain import Specimen


def run(bench: Bench) -> None:
    for name in virtstain.__all__:
        getattr(virtstain, name)  # so that no function is timed with its imports
    for side in (1024,) if bench.quick else (2048, 10240):
        study = virtstain.write_study(bench.folder / str(side), Specimen(side, side), 2)
        _on_slides(bench, study.pairs, study.he, f"2 x {side**2 / 1e6:,.0f} MP")
    _on_tiles(bench, study.tiles)


def _flags(options: dict[str, object]) -> list[object]:
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]


def _on_slides(bench: Bench, pairs: Path, slides: Path, size: str) -> None:
    where, scale = {"device": str(bench.target.device)}, 1 if bench.quick else 100 if bench.on_gpu else 10
    train = where | {"steps": scale, "crop_size": 128, "width": 8 if bench.quick else 64}
    both_ways(
        bench,
        f"train, {scale} steps, {size}",
        None,
        lambda out: virtstain.train(out=out, pairs=pairs, options=virtstain.TrainOptions(**train)),
        *("train", "--pairs", pairs, "--out", OUT, *_flags(train)),
    )
    given = "--model", "he-ck7", "--slides", slides, "--out", OUT
    distill = where | {"steps": 20 * scale, "least_dice": 0}
    both_ways(
        bench,
        f"distill, {20 * scale} steps, {size}",
        None,
        lambda out: virtstain.distill("he-ck7", slides, out, virtstain.DistillOptions(**distill)),
        *("distill", *given, *_flags(distill)),
    )
    probe = where | {"tiles": scale, "tile_size": 128, "precision": "fp32"}

    def sensitivity(out: Path | None) -> None:
        virtstain.sensitivity("he-ck7", slides, out, virtstain.SensitivityOptions(**probe))

    limit = limits.flops(lambda: sensitivity(None)) / limits.peak_flops(bench, "fp32")
    both_ways(
        bench,
        f"sensitivity, {scale} tiles, {size}",
        limit,
        sensitivity,
        "sensitivity",
        *given,
        *_flags(probe),
    )
    both_ways(
        bench,
        f"models calibrate, {size}",
        None,
        lambda out: virtstain.calibrate("he-ck7", slides, out, virtstain.CalibrateOptions(**where)),
        *("models", "calibrate", *given[1:], *_flags(where)),
    )


def _on_tiles(bench: Bench, tiles: Path) -> None:
    pass
