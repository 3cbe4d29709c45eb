"""Short runs of the commands that learn or probe, with all that they do before and after their steps."""

from pathlib import Path

import virtstain
from benchmarks import limits
from benchmarks.commands import OUT, both_ways
from benchmarks.harness import Bench
from benchmarks.stypath_reference import write_random_vgg
from virtstain import Specimen


def run(bench: Bench) -> None:
    for name in virtstain.__all__:
        getattr(virtstain, name)  # so that no function is timed with its imports
    for side in (1024,) if bench.quick else (2048, 10240):
        study = virtstain.write_study(bench.folder / str(side), Specimen(side, side), 2)
        _train(bench, study.pairs, size := f"2 x {side**2 / 1e6:,.0f} MP")
    _on_slides(bench, study.he, size)
    _on_tiles(bench, study.tiles)
    if (data := bench.real_data()) is not None:
        _import(bench, data.parent / "models/instance_net_G_A.pth")


def _flags(options: dict[str, object]) -> list[object]:
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]


def _settings(bench: Bench) -> tuple[dict[str, object], int]:
    return {"device": str(bench.target.device)}, 1 if bench.quick else 100 if bench.on_gpu else 10


def _train(bench: Bench, pairs: Path, size: str) -> None:
    where, scale = _settings(bench)
    train = where | {"steps": scale, "crop_size": 128, "width": 64 if bench.on_gpu else 32}
    both_ways(
        bench,
        f"train, {scale} steps, {size}",
        None,
        lambda out: virtstain.train(out=out, pairs=pairs, options=virtstain.TrainOptions(**train)),
        *("train", "--pairs", pairs, "--out", OUT, *_flags(train)),
    )


def _on_slides(bench: Bench, slides: Path, size: str) -> None:
    where, scale = _settings(bench)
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
    """Style transfer has a part of its own, so it is cut short here."""
    backbone, epochs = write_random_vgg(bench.folder / "vgg.safetensors"), 100 if bench.on_gpu else 2
    where = {"device": str(bench.target.device)}
    given = where | {"backbone": backbone, "iterations": 2, "folds": 2, "passes": 2, "epochs": epochs}
    given |= {"size": 32 if bench.quick else 256}
    options = virtstain.ExperimentOptions(counts=(2,), **given)

    def experiment(out: Path) -> None:
        virtstain.save_stypath_report(virtstain.stypath_eval(tiles, out, options))

    command = "stypath-eval", tiles, "--out", OUT, "--counts", 2, *_flags(given)
    both_ways(bench, f"stypath-eval, {epochs} epochs", None, experiment, *command)
    experiment(bench.folder / "experiment")
    classifier, images = bench.folder / "experiment/fold-1/none", sorted(tiles.glob("*/*.png"))
    for some in (images[:1], images[: 1 if bench.quick else 4]):
        both_ways(
            bench,
            f"stypath-predict, {len(some)} x 50 passes",
            None,
            lambda _, some=some: list(virtstain.load_classifier(classifier, **where).predict(some)),
            *("stypath-predict", classifier, *some, *_flags(where)),
        )


def _import(bench: Bench, checkpoint: Path) -> None:
    size = checkpoint.stat().st_size
    both_ways(
        bench,
        f"models import, {size / 1e6:.0f} MB",
        limits.writing(bench.folder, size),
        lambda out: virtstain.import_model(checkpoint, out, virtstain.ModelFacts(mpp=1.05)),
        *("models", "import", checkpoint, "--out", OUT, "--mpp", 1.05),
    )
