"""Peak memory on slides of 1 and 10 gigapixels of dense tissue, with a trivial model."""

from benchmarks.harness import Bench
from benchmarks.inputs import random_model, scan
from virtstain.nets.architecture import Architecture


def run(bench: Bench) -> None:
    model = random_model(bench.folder / "model", Architecture(width=2, blocks=0, norm="fixed"))
    peaks = []
    for side in (1024, 3072) if bench.quick else (31623, 100000):
        slide, out = scan(bench.folder, side, 1), bench.folder / "out.ome.tiff"
        seconds, peak = bench.command(
            "infer", slide, "--out", out, "--model", model, "--device", bench.target.device
        )
        out.unlink()
        peaks.append(peak)
        bench.report(f"{side**2 / 1e9:.2g} gigapixels, in {seconds:.0f} s", peak, "GB", most=3)
    bench.report("Growth", 100 * (peaks[1] / peaks[0] - 1), "%", most=20)
