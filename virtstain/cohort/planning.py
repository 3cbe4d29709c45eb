"""What a cohort will need, without staining it: `--dry-run`."""

import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from virtstain.cohort.members import Member
from virtstain.cohort.options import CohortOptions, CohortProgress, OnCohortProgress
from virtstain.cohort.setup import Setup, set_up
from virtstain.cohort.station import Station, failure
from virtstain.errors import VirtstainError
from virtstain.files import Paths, StrPath, files_under
from virtstain.geometry import Box
from virtstain.inference.options import InferOptions
from virtstain.inference.run import Run, slide_run
from virtstain.modelstore.model import Model
from virtstain.slides.geojson import read_regions
from virtstain.slides.mask import CELL

_TRIAL_SIDE = {"cpu": 1024, "cuda": 8192}
_PREVIEW_BYTES = 2_000_000


@dataclass(frozen=True)
class SlidePlan:
    name: str
    source: Path
    status: Literal["to-do", "up-to-date", "failed"]
    error: str = ""
    tissue_mm2: float = 0
    pixels: int = 0
    """Those that will go through the network."""
    seconds: float = 0
    bytes: int = 0


@dataclass(frozen=True)
class Plan:
    slides: tuple[SlidePlan, ...]
    tissue_mm2: float
    seconds: float
    """On all the devices together, going by a trial on the first."""
    bytes: int
    free_bytes: int
    devices: tuple[str, ...]
    warnings: tuple[str, ...]


def plan_cohort(
    slides: Paths,
    out: StrPath,
    options: InferOptions | None = None,
    cohort: CohortOptions | None = None,
    *,
    model: Model | StrPath | None = None,
    progress: OnCohortProgress | None = None,
) -> Plan:
    """Find every slide's tissue, and time a small piece of it. Nothing is written to `out`."""
    setup = set_up(slides, out, options or InferOptions(), cohort or CohortOptions(), model, may_be_file=True)
    station, plans = Station(setup.model, setup.order), list[SlidePlan]()
    for member in setup.members:
        plans.append(_survey(station, member))
        if progress is not None:
            progress(CohortProgress(member.name, 0, 0, len(plans), len(setup.members)))
    seconds, size = _rates(station, setup, plans)
    plans = [
        replace(p, seconds=p.seconds + p.pixels * seconds, bytes=p.bytes + round(p.pixels * size))
        for p in plans
    ]
    devices = tuple(setup.devices or [str(station.stainer.target.device)])
    free = shutil.disk_usage(
        next(path for path in (setup.order.out, *setup.order.out.parents) if path.exists())
    ).free
    needed, warnings = sum(plan.bytes for plan in plans), list(setup.warnings)
    if needed > free:
        warnings.append(f"The outputs need about {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free.")
    if not setup.devices:
        warnings.append(f"The time is for this machine's {devices[0]}, and not for the scheduler's workers.")
    total = max([sum(plan.seconds for plan in plans) / len(devices), *(plan.seconds for plan in plans)])
    return Plan(
        tuple(plans), sum(plan.tissue_mm2 for plan in plans), total, needed, free, devices, tuple(warnings)
    )


def _survey(station: Station, member: Member) -> SlidePlan:
    started = time.perf_counter()
    try:
        if member.annotations is not None:
            read_regions(member.annotations)
        with station.opened(member) as run:
            if run.is_up_to_date(in_cohort=True):
                return SlidePlan(member.name, member.path, "up-to-date")
            run.prepare()
            area = run.area.area if run.mask is None else int(run.mask.tissue(run.area).sum()) * CELL**2
            pixels = sum(task.pixels for task in run.plan().tasks)
            tissue = min(area, run.area.area) * (run.view.mpp / 1000) ** 2
    except Exception as error:
        return SlidePlan(member.name, member.path, "failed", failure(member, error).error)
    return SlidePlan(
        member.name,
        member.path,
        "to-do",
        "",
        tissue,
        pixels,
        time.perf_counter() - started,
        _PREVIEW_BYTES * run.options.preview,
    )


def _rates(station: Station, setup: Setup, plans: list[SlidePlan]) -> tuple[float, float]:
    """Seconds and bytes for a pixel, from the largest slide that can be tried."""
    for plan, member in sorted(zip(plans, setup.members, strict=True), key=lambda pair: -pair[0].pixels):
        if plan.pixels:
            try:
                with station.opened(member) as run:
                    return _trial(run)
            except VirtstainError as error:
                setup.warnings.append(f"{member.name} will probably fail: {error}")
    return 0, 0


def _trial(whole: Run) -> tuple[float, float]:
    device, area = whole.stainer.target.device.type, whole.area
    side = _TRIAL_SIDE.get(device, 2048)
    x, y = area.x, area.y
    if whole.mask is not None:
        density = cv2.blur(
            whole.mask.tissue(area).astype(np.float32), (side // CELL,) * 2, borderType=cv2.BORDER_CONSTANT
        )
        x, y = (
            start + index * CELL - side // 2
            for start, index in zip((x, y), cv2.minMaxLoc(density)[3], strict=True)
        )
    region = whole.view.to_base(Box(max(x, area.x), max(y, area.y), side, side).clip(area))
    options = replace(whole.options, region=region, marker_map=None, overwrite=True, preview=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"trial.{whole.output.format}"
        for _ in range(1 if device == "cpu" else 2):  # a GPU tunes its kernels the first time
            with slide_run(whole.slide, path, whole.stainer, options) as run:
                run.prepare()
                started = time.perf_counter()
                run.stain(lambda _: None)
                seconds = time.perf_counter() - started
        pixels = max(run.result.stained_pixels, 1)
        return seconds / pixels, sum(file.stat().st_size for file in files_under([path])) / pixels
