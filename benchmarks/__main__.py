"""Runs every benchmark on one device, and exits 1 if a target is missed."""

import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    ablation,
    cohort,
    commands,
    evaluation,
    learning,
    marker,
    memory,
    precision,
    registration,
    slides,
    staining,
    stypath,
    training,
    viewer,
)
from benchmarks.harness import Bench
from virtstain.nets.devices import choose_target, precision_of

PARTS = {
    "staining": staining.run,
    "precision": precision.run,
    "marker": marker.run,
    "slides": slides.run,
    "commands": commands.run,
    "learning": learning.run,
    "memory": memory.run,
    "cohort": cohort.run,
    "registration": registration.run,
    "evaluation": evaluation.run,
    "viewer": viewer.run,
    "stypath": stypath.run,
    "training": training.run,
    "ablation": ablation.run,
    "kidney": ablation.run_marker_family,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", help="by default the best")
    parser.add_argument("--precision", help="by default the device's fastest")
    parser.add_argument("--quick", action="store_true", help="small inputs, to see that it runs; no verdicts")
    parser.add_argument("--scratch", type=Path, help="a folder on a fast disk, with 15 GB free")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the ablation's runs, and resumes them")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    target = choose_target(arguments.device, arguments.precision)
    name = torch.cuda.get_device_name(target.device) if target.device.type == "cuda" else platform.machine()
    print(
        f"{target.device} ({name}), {precision_of(target)}, {os.cpu_count()} cores, torch {torch.__version__}"
    )
    missed = 0
    for part in arguments.parts or PARTS:
        print(f"\n## {part}\n")
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            bench = Bench(
                target, Path(folder), arguments.quick, arguments.keep or Path(folder), arguments.precision
            )
            PARTS[part](bench)
            missed += bench.missed
    sys.exit(bool(missed))


main()
