"""CW-SSIM beside pyrtools."""

import numpy as np
import torch

import virtstain
from benchmarks.harness import Bench
from benchmarks.limits import on_one_core
from virtstain import Box, Specimen


def run(bench: Bench) -> None:
    from benchmarks.reference import pyrtools_cw_ssim

    a, b = (Specimen(dense=True).render(Box(0, 0, 1024, 1024), stain) for stain in ("he", "ihc"))
    ours = on_one_core(bench, lambda: virtstain.cw_ssim(a, b))
    theirs = bench.seconds(lambda: pyrtools_cw_ssim(a[..., 1], b[..., 1], 6, 16), 3)
    bench.report("CW-SSIM of a 1024 px RGB field, one core", ours * 1000, "ms", most=25)
    bench.report("  against pyrtools", theirs / ours, "x", 30)
    if bench.on_gpu:
        batches = [torch.from_numpy(np.stack([image] * 128)).to(bench.target.device) for image in (a, b)]
        bench.report(
            "  in batches on the GPU", bench.seconds(lambda: virtstain.cw_ssim(*batches), 5) / 0.128, "ms"
        )
