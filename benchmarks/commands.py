"""The commands for slides, and their functions, on a small input and a large one."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import virtstain
from benchmarks import limits
from benchmarks.harness import Bench
from benchmarks.inputs import JPEG, MODEL_MPP, scan
from benchmarks.slides import DEFAULT, OUTPUTS, timed_infer
from virtstain import RegisterOptions, Specimen
from virtstain.registration.sections import WORKING_PIXELS
from virtstain.threads import worker_count

OUT = "{out}"


def both_ways(
    bench: Bench, name: str, limit: float | None, function: Callable[[Path], object], *command: object
) -> None:
    """Time a function and its command. Each gets a new path for its output, which is `OUT` in the command.

    Without a `limit`, it is that of the function's own convolutions and matrix products.
    """
    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    if limit is None:
        limit = limits.flops(lambda: function(folder / "counted")) / limits.peak_flops(bench)
    bench.against(name, bench.seconds(lambda: function(folder / "function")), limit)
    as_command(bench, *(str(part).replace(OUT, str(folder / "command")) for part in command))
    shutil.rmtree(folder)


def as_command(bench: Bench, *command: object) -> None:
    seconds, peak = bench.command(*command)
    bench.report(f"  as a command, in {peak:.2f} GB", seconds, "s")


def run(bench: Bench) -> None:
    for name in virtstain.__all__:
        getattr(virtstain, name)  # so that no function is timed with its imports
    _starts(bench)
    for side in (1024,) if bench.quick else (2048, 20480):
        _staining(bench, side)
    for side in (1024,) if bench.quick else (3072, 10240, 32384):
        _sections(bench, side)


def _starts(bench: Bench) -> None:
    slide = scan(bench.folder, 1024 if bench.quick else 32768)
    for name, arguments in {
        "Python itself": ("-c", "pass"),
        "Importing NumPy, OpenCV and OpenSlide": ("-c", "import cv2, openslide"),
        "Importing torch": ("-c", "import torch"),
        "--help": ("-m", "virtstain", "--help"),
        "models list": ("-m", "virtstain", "models", "list"),
        "models show": ("-m", "virtstain", "models", "show", "he-ck7"),
        "info": ("-m", "virtstain", "info", slide),
    }.items():
        seconds = min(bench.python(*arguments)[0] for _ in range(3))
        bench.report(name, seconds, "s", most=0.3 if name == "--help" else None)


def _staining(bench: Bench, side: int) -> None:
    slide, size = scan(bench.folder, side, 4.16), f"{side**2 / 1e6:,.0f} MP"
    for model in ("he-ck7-fast", "he-ck7") if side < 4096 or bench.on_gpu else ("he-ck7-fast",):
        bench.against(f"infer, {model}, {size}", *timed_infer(bench, slide, JPEG, model=model))
        out = bench.folder / "out.ome.tiff"
        as_command(bench, "infer", slide, "--out", out, "--model", model, "--overwrite", *bench.where)
    both_ways(
        bench,
        f"mask, {size}",
        side**2 / 16 * limits.decoding(bench, JPEG, 4 * MODEL_MPP),
        lambda out: virtstain.save_mask(slide, f"{out}.png"),
        *("mask", slide, "--out", f"{OUT}.png"),
    )
    slide.unlink()


def _sections(bench: Bench, side: int) -> None:
    specimen, pixels, size = Specimen(side, side), side**2, f"{side**2 / 1e6:,.0f} MP"
    encoding = limits.coding(bench, OUTPUTS[DEFAULT], limits.tissue()) * 4 / 3
    decoding, made = limits.decoding(bench, JPEG), bench.folder / str(side)
    he, ihc = made / "he.ome.tiff", made / "ihc.ome.tiff"
    seconds = bench.seconds(lambda: virtstain.write_sample(he, specimen))
    bench.against(f"sample, {size}", seconds, pixels * encoding)
    as_command(bench, "sample", "--size", side, "--out", made / "cli.ome.tiff")
    virtstain.write_sample(ihc, specimen, "ihc")

    pair = "--fixed", ihc, "--moving", he
    both_ways(
        bench,
        f"register, {size}",
        2 * min(pixels, WORKING_PIXELS) * decoding,
        lambda out: virtstain.register(ihc, he, f"{out}.json"),
        *("register", *pair, "--out", f"{OUT}.json"),
    )
    transform = virtstain.register(ihc, he, made / "transform.json").written["out"]
    both_ways(
        bench,
        f"register --warped, {size}",
        pixels * (decoding + encoding),
        lambda out: virtstain.register(
            ihc, he, None, RegisterOptions(transform=transform, warped=f"{out}.tif")
        ),
        *("register", *pair, "--transform", transform, "--warped", f"{OUT}.tif"),
    )
    fields, field = [], limits.tissue().repeat(2, 0).repeat(2, 1)
    options = virtstain.EvalOptions(transform=transform, device=str(bench.target.device))

    def evaluate() -> None:
        fields.extend((evaluation := virtstain.evaluate(ihc, he, None, options)).fields)
        virtstain.save_report(evaluation, made / "report")

    seconds = bench.seconds(evaluate)
    scoring = limits.on_one_core(bench, lambda: virtstain.cw_ssim(field, field)) / worker_count()
    bench.against(f"eval, {len(fields)} fields", seconds, len(fields) * (2 * 1024**2 * decoding + scoring))
    given = "--real", ihc, "--virtual", he, "--transform", transform, "--device", bench.target.device
    as_command(bench, "eval", *given, "--out", made / "cli")
    shutil.rmtree(made)
