"""Timing, peak memory and verdicts."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from virtstain import InferOptions
from virtstain.nets.kernels import Target

# A child starts with its parent's peak memory, so a small parent stands between it and this process.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@dataclass
class Bench:
    target: Target
    folder: Path
    quick: bool
    kept: Path
    """For training runs, which resume from it."""
    precision: str | None
    """As given: without one, each command takes its own default."""
    missed: int = 0

    @property
    def on_gpu(self) -> bool:
        return self.target.device.type == "cuda"

    def infer_options(self, **more: object) -> InferOptions:
        return InferOptions(device=str(self.target.device), precision=self.precision, overwrite=True, **more)

    @property
    def where(self) -> tuple[object, ...]:
        """The same choice, for a command."""
        return "--device", self.target.device, *(("--precision", self.precision) if self.precision else ())

    def real_data(self) -> Path | None:
        if "VIRTSTAIN_TEST_DATA" not in os.environ:
            print("VIRTSTAIN_TEST_DATA is not set, so real sections are skipped.")
            return None
        return Path(os.environ["VIRTSTAIN_TEST_DATA"]) / "data"

    def seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        """The best of `repeats` runs."""
        times = []
        for _ in range(repeats):
            self._wait()
            started = time.perf_counter()
            work()
            self._wait()
            times.append(time.perf_counter() - started)
        return min(times)

    def command(self, *arguments: object) -> tuple[float, float]:
        """Seconds and peak gigabytes of one `virtstain` command."""
        return self.python("-m", "virtstain", *arguments)

    def python(self, *arguments: object) -> tuple[float, float]:
        command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
        started = time.perf_counter()
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            raise RuntimeError(finished.stderr)
        return time.perf_counter() - started, int(finished.stdout) / 1e9

    def report(
        self, name: str, value: float, unit: str, least: float | None = None, most: float | None = None
    ) -> None:
        verdict = ""
        if not self.quick and (least is not None or most is not None):
            met = (least is None or value >= least) and (most is None or value <= most)
            self.missed += not met
            bound = f"at least {least:g}" if least is not None else f"at most {most:g}"
            verdict = f"target {bound}: {'met' if met else 'MISSED'}"
        print(f"{name:<62}{value:>10.4g} {unit:<6}{verdict}", flush=True)

    def against(self, name: str, seconds: float, limit: float) -> None:
        """The target is twice the limit."""
        self.report(f"{name}: {seconds:.3g} s, limit {limit:.3g}", seconds / limit, "x", most=2)

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.target.device)
