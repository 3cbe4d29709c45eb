"""CW-SSIM beside pyrtools, and how `eval` and `register --warped` scale with tissue."""

import numpy as np
import torch

import virtstain
from benchmarks.harness import Bench
from virtstain import Box, Specimen


def run(bench: Bench) -> None:
    _cw_ssim(bench)
    costs = []
    for side in (2048, 3072) if bench.quick else (10240, 32384):
        specimen = Specimen(side, side)
        he, ihc = (
            virtstain.write_sample(bench.folder / f"{side}{s}.ome.tiff", specimen, s) for s in ("he", "ihc")
        )
        out, size = bench.folder / str(side), f"{side**2 / 1e6:,.0f} MP"
        seconds, peak = bench.command(
            "eval", "--real", ihc, "--virtual", he, "--out", out, "--device", bench.target.device
        )
        fields = len((out / "fields.csv").read_text().splitlines()) - 1
        bench.report(f"eval, {size}, {fields} fields", seconds, "s")
        bench.report("  peak memory", peak, "GB")
        costs.append((seconds / fields, peak))
        slides = "--fixed", ihc, "--moving", he, "--transform", next((out / "transforms").iterdir())
        seconds, peak = bench.command("register", *slides, "--warped", out / "warped.ome.tiff")
        bench.report(f"register --warped, {size}", side**2 / seconds / 1e6, "MP/s")
        bench.report("  peak memory", peak, "GB")
    bench.report("eval, growth of the time for a field", 100 * (costs[1][0] / costs[0][0] - 1), "%", most=20)
    bench.report("eval, growth of memory", 100 * (costs[1][1] / costs[0][1] - 1), "%", most=20)


def _cw_ssim(bench: Bench) -> None:
    from benchmarks.reference import pyrtools_cw_ssim

    a, b = (Specimen(dense=True).render(Box(0, 0, 1024, 1024), stain) for stain in ("he", "ihc"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    ours = bench.seconds(lambda: virtstain.cw_ssim(a, b), 20)
    torch.set_num_threads(threads)
    theirs = bench.seconds(lambda: pyrtools_cw_ssim(a[..., 1], b[..., 1], 6, 16), 3)
    bench.report("CW-SSIM of a 1024 px RGB field, one core", ours * 1000, "ms", most=25)
    bench.report("  against pyrtools", theirs / ours, "x", 30)
    if bench.on_gpu:
        batches = [torch.from_numpy(np.stack([image] * 128)).to(bench.target.device) for image in (a, b)]
        bench.report(
            "  in batches on the GPU", bench.seconds(lambda: virtstain.cw_ssim(*batches), 5) / 0.128, "ms"
        )
