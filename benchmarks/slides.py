"""`infer` on every kind of input and output, with the student, whose speed lets the codecs show."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg
from numcodecs import Blosc

import virtstain
from benchmarks import limits
from benchmarks.harness import Bench
from benchmarks.inputs import JPEG, JPEG_2000, MODEL_MPP, PNG, Codec, plain_image, scan
from virtstain.files import files_under
from virtstain.slides.mask import CELL
from virtstain.slides.tissue import find_tissue
from virtstain.threads import worker_count

Encode = Callable[[np.ndarray], object]
OUTPUTS: dict[tuple[str, str | None], Encode] = {
    ("ome.tiff", None): partial(simplejpeg.encode_jpeg, quality=90, colorsubsampling="420"),
    ("tiff", "jpeg-rgb"): partial(imagecodecs.jpeg8_encode, level=90, colorspace="rgb", outcolorspace="rgb"),
    ("tiff", "deflate"): partial(imagecodecs.deflate_encode, level=1),
    ("ome.zarr", None): Blosc("lz4", 5, Blosc.NOSHUFFLE).encode,
    ("png", None): PNG.encode,
}
DEFAULT = "ome.tiff", None


def run(bench: Bench) -> None:
    side, folder = 700 if bench.quick else 11000 if bench.on_gpu else 7000, bench.folder
    cases = {
        "20x JPEG, dense": lambda: (scan(folder, side, 2.1), JPEG),
        "40x JPEG, dense": lambda: (scan(folder, side, 4.16), JPEG),
        "40x JPEG, needle cores": lambda: (scan(folder, 3 * side, 4.16, sparse=True), JPEG),
        "40x JPEG with one level": lambda: (scan(folder, side, 4.16, steps=(1,)), JPEG),
        "0.22 µm JPEG": lambda: (scan(folder, side, 4.75), JPEG),
        "0.42 µm JPEG": lambda: (scan(folder, side, 2.5), JPEG),
        "20x JPEG 2000": lambda: (scan(folder, side, 2.1, JPEG_2000), JPEG_2000),
        "40x JPEG 2000": lambda: (scan(folder, side, 4.16, JPEG_2000), JPEG_2000),
        "Plain JPEG": lambda: (plain_image(folder, side, JPEG), JPEG),
        "Plain PNG": lambda: (plain_image(folder, side, PNG), PNG),
    }
    usual = scan(folder, side)
    virtstain.infer(usual, folder / "warm.tiff", bench.infer_options(region=virtstain.Box(0, 0, 2048, 2048)))
    for name, make in cases.items():
        bench.against(name, *timed_infer(bench, *make()))
    for output in OUTPUTS:
        bench.against(f"To .{' '.join(filter(None, output))}", *timed_infer(bench, usual, JPEG, output))
    if (data := bench.real_data()) is not None:
        for model in ("he-ck7-fast", "he-ck7"):
            slide = data / "sections/pancreas-he.svs"
            bench.against(f"A real biopsy, {model}", *timed_infer(bench, slide, JPEG, model=model))


def timed_infer(
    bench: Bench,
    slide: Path,
    codec: Codec,
    output: tuple[str, str | None] = DEFAULT,
    model: str = "he-ck7-fast",
) -> tuple[float, float]:
    """Seconds, and the limit: the network and the codecs on the tissue, and decoding the mask's level."""
    out, is_plain = bench.folder / f"out.{output[0]}", slide.suffix != ".svs"
    options = bench.infer_options(compression=output[1], slide_mpp=MODEL_MPP if is_plain else None)
    result = virtstain.infer(slide, out, options, model=model)
    with virtstain.open_slide(slide, options.slide_mpp) as source:
        view = source.at(MODEL_MPP)
        pixels = int(find_tissue(source, view).reach(view.bounds).sum()) * CELL**2
        coarse = source.overview(view.downsample * CELL / 2)
        stored = {view.level: pixels * view.factor**2, coarse.level: coarse.bounds.area * coarse.factor**2}
        # One stream cannot be coded on several cores.
        rate = limits.decoding(bench, codec, view.mpp / view.factor) * (worker_count() if is_plain else 1)
    network = pixels * limits.flops_a_pixel(model) / limits.peak_flops(bench, result.precision)
    encoding = limits.coding(bench, OUTPUTS[output], limits.tissue())
    encoding *= worker_count() if output[0] == "png" else 4 / 3
    codecs = float(sum(stored.values())) * rate + pixels * encoding
    disk = limits.writing(bench.folder, sum(file.stat().st_size for file in files_under([out])))
    shutil.rmtree(out) if out.is_dir() else out.unlink()
    return result.seconds, max(disk, *((network, codecs) if bench.on_gpu else [network + codecs]))
