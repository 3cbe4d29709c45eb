"""Registration's accuracy and cost. Real sections come from the folder that VIRTSTAIN_TEST_DATA names."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import virtstain
from benchmarks.harness import Bench
from virtstain import RegisterOptions, Specimen
from virtstain.errors import RegistrationError
from virtstain.registration.fitting import Fitter
from virtstain.registration.resample import resample
from virtstain.registration.sections import load_sections
from virtstain.registration.warp import Scaling, apply

LANDMARK_TARGETS = {
    "kidney-panck": 0.25,
    "lesion1-prospc": 0.50,
    "lesion3-cd31": 0.45,
    "lesion3-prospc": 0.70,
}
SECTIONS = {
    "pancreas": ("pancreas-ck7-p40.tif", "pancreas-he.svs", ()),
    "node": ("node-panck.jpg", "node-he.jpg", ("--slide-mpp", 1)),
    "biopsy": ("biopsy-chromogranin.jpg", "biopsy-he.jpg", ("--slide-mpp", 1.011)),
}


def run(bench: Bench) -> None:
    lift = unrelated_lift(bench.folder, *((2048, 1) if bench.quick else (6144, 3)))
    bench.report("CW-SSIM that the warp adds to unrelated fields", lift, "", most=0.01)
    if (data := bench.real_data()) is None:
        return
    for fixed, target in LANDMARK_TARGETS.items():
        bench.report(f"Median rTRE, {fixed}", landmark_error(data / "landmarks", fixed), "%", most=target)
    rng, names = np.random.default_rng(0), list(LANDMARK_TARGETS) * (1 if bench.quick else 12)
    poses = [(rng.uniform(0, 360), bool(rng.integers(2)), bench.folder) for _ in names]
    recovered = sum(
        landmark_error(data / "landmarks", n, pose) < 1 for n, pose in zip(names, poses, strict=True)
    )
    bench.report(f"Of {len(names)} random rotations and mirrorings, within 1%", recovered, "", len(names))
    for name, (fixed, moving, options) in SECTIONS.items():
        slides = "--fixed", data / "sections" / fixed, "--moving", data / "sections" / moving
        seconds, peak = bench.command("register", *slides, *options, "--out", bench.folder / f"{name}.json")
        bench.report(f"register, {name}", seconds, "s", most=30)
        bench.report("  peak memory", peak, "GB", most=2)
    matches = np.loadtxt(data / "sections/pancreas-matches.csv", delimiter=",", skiprows=1, usecols=range(4))
    transform = virtstain.load_transform(bench.folder / "pancreas.json")
    distances = np.linalg.norm(transform.to_fixed(matches[:, :2]) - matches[:, 2:], axis=1)
    bench.report("Pancreas, median distance to rough matches", np.median(distances) * 1.011, "µm", most=100)


def turned(
    pixels: np.ndarray, degrees: float, mirror: bool, scale: float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The image turned on a white canvas, and the map of its points."""
    size = np.array(pixels.shape[1::-1])
    linear = cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2] * (-1 if mirror else 1, 1)
    canvas = np.ceil(abs(linear) @ size).astype(int)
    shift = canvas / 2 - linear @ size / 2
    by_index = np.column_stack((linear, shift + linear.sum(1) / 2 - 0.5))
    return cv2.warpAffine(pixels, by_index, canvas, borderValue=(255,) * 3), np.column_stack((linear, shift))


def landmark_error(folder: Path, fixed: str, pose: tuple[float, bool, Path] | None = None) -> float:
    """The median distance, in percent of the diagonal, with the H&E moving. `pose` first turns it."""
    moving = folder / f"{fixed.split('-')[0]}-he.jpg"
    here, there = (
        np.loadtxt(p.with_suffix(".csv"), delimiter=",", skiprows=1) for p in (folder / fixed, moving)
    )
    if pose is not None:
        pixels, matrix = turned(np.array(Image.open(moving)), *pose[:2])
        moving, there = pose[2] / "turned.png", apply(matrix, there)
        Image.fromarray(pixels).save(moving, compress_level=1)
    try:
        transform = virtstain.register(
            folder / f"{fixed}.jpg", moving, options=RegisterOptions(slide_mpp=3.48)
        ).transform
    except RegistrationError:
        return np.inf
    count, frame = min(len(here), len(there)), transform.fixed.frame
    distances = np.linalg.norm(transform.to_fixed(there[:count]) - here[:count], axis=1)
    return float(100 * np.median(distances) / np.hypot(frame.width, frame.height))


def unrelated_lift(folder: Path, side: int, pairs: int) -> float:
    """Unrelated slides are refused, so here the warp is fitted to them by force."""
    lifts = []
    for seed in range(0, 2 * pairs, 2):
        specimens = (Specimen(side, side, seed=seed + n, dense=True) for n in (0, 1))
        paths = [virtstain.write_sample(folder / f"{s.seed}.tiff", s, "ihc") for s in specimens]
        with virtstain.open_slide(paths[0]) as fixed, virtstain.open_slide(paths[1]) as moving:
            first, second = load_sections(fixed, moving)
            warp = Fitter(first, second, first.tissue).best([np.eye(2, 3)]).warp
            maps = Scaling(), warp.between(first.to_slide, second.to_slide)
            for box in fixed.bounds.split(1024):
                fields = (resample(moving.overview(1), mapping, box) for mapping in maps)
                before, after = (virtstain.cw_ssim(fixed.overview(1).read(box), field) for field in fields)
                lifts.append(after - before)
    return float(np.mean(lifts))
