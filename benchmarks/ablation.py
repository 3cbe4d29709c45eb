"""The paper's ablation on one kidney: H&E rows 0 to 399 are trained on, and the rest is scored.

The real section is laid over the H&E by its landmarks, so the score does not rest on our registration.
"""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy.interpolate import RBFInterpolator
from skimage.color import rgb2hed

import virtstain
from benchmarks.harness import Bench
from virtstain import Box, InferOptions, SensitivityOptions, TrainOptions
from virtstain.nets.devices import precision_of

PRESETS = ("cyclegan", "paper", "default")
SIZES = {
    "gpu": {"width": 64, "crop_size": 128, "steps": 10_000},
    "cpu": {"width": 24, "crop_size": 96, "steps": 2400},
    "quick": {"width": 4, "crop_size": 32, "steps": 4},
}
MPP, SPLIT, TILE = 3.48, 400, 128
_LOWERED = 16
"""Holdouts grow to multiples of 32 px. Rows added on top put the split on one."""


def run(bench: Bench) -> None:
    if (data := bench.real_data()) is None:
        return
    size = SIZES["quick" if bench.quick else "gpu" if bench.on_gpu else "cpu"]
    print(f"Width {size['width']}, {size['steps']:,} steps of 4 crops of {size['crop_size']} px")
    he, real = _aligned(data / "landmarks")
    tissue = _held_out_tissue(he)
    bench.report(
        "Marker correlation of the H&E's darkness", _correlation(-he.mean(2), _dab(real), tissue), ""
    )
    Image.fromarray(he[SPLIT:]).save(held_out := bench.folder / "held-out.png")
    for preset in PRESETS:
        result = train(bench, data / "landmarks", preset, size)
        print(
            f"\n{preset}"
            + (f": trained in {result.seconds / 60:.0f} min" if not result.resumed_steps else "")
        )
        virtual = _stain(bench, he, result.model)
        Image.fromarray(virtual).save(bench.kept / f"{preset}.png")
        least = 0.75 if bench.on_gpu and preset == "default" else None
        bench.report("  marker correlation", _correlation(_dab(virtual), _dab(real), tissue), "", least)
        fields = [b.slices for b in Box(0, SPLIT, he.shape[1], 256).split(256) if b.width == 256]
        scores = [virtstain.cw_ssim(real[f], virtual[f], levels=4) for f in fields]
        chance = [virtstain.cw_ssim(real[f], virtual[g], levels=4) for f in fields for g in fields if f != g]
        bench.report("  CW-SSIM", np.mean(scores), "")
        bench.report("    between other places (chance)", np.mean(chance), "")
        bench.report(
            "  brightness correlation with the H&E", result.scores["brightness_correlation"] or 0, ""
        )
        for name, options in (
            ("the paper's tiles", {"statistics": "tile", "overlap": 0}),
            ("infer's default", {}),
        ):
            # Two sizes put the windows' edges at other places.
            a, b = (
                _stain(bench, he, result.model, tile_size=n + 128 * (not options), **options)
                for n in (TILE, 192)
            )
            bench.report(
                f"  seams, mean change between two grids: {name}", cv2.absdiff(a, b)[tissue].mean(), "levels"
            )
        probe = SensitivityOptions(
            slide_mpp=MPP, tile_size=TILE, tiles=4 if bench.quick else 100, device=str(bench.target.device)
        )
        responses = virtstain.sensitivity(result.model, held_out, options=probe).responses
        for change in ("contrast", "brightness", "colour"):
            chosen = [r for r in responses if r.change == change]
            bench.report(f"  embedding MSE, {change}", np.mean([r.mse for r in chosen]), "")
            bench.report(
                "    as a share of its variance", 100 * np.mean([r.relative_mse for r in chosen]), "%"
            )


def run_marker_family(bench: Bench) -> None:
    """The same pair and score for the marker preset, as it comes."""
    if (data := bench.real_data()) is None:
        return
    he, real = _aligned(data / "landmarks")
    result = train(bench, data / "landmarks", "marker", {"steps": 4} if bench.quick else {})
    virtual = _stain(bench, he, result.model)
    Image.fromarray(virtual).save(bench.kept / "marker.png")
    correlation = _correlation(_dab(virtual), _dab(real), _held_out_tissue(he))
    bench.report(
        f"The marker preset, in {result.seconds / 60:.0f} min: marker correlation", correlation, "", 0.85
    )


def _held_out_tissue(he: np.ndarray) -> np.ndarray:
    tissue = cv2.blur(he.min(2), (9, 9)) < 220
    tissue[:SPLIT] = False
    return tissue


def train(bench: Bench, landmarks: Path, preset: str, size: dict[str, int]) -> virtstain.TrainResult:
    he = np.asarray(Image.open(landmarks / "kidney-he.jpg"))
    Image.fromarray(np.pad(he, ((_LOWERED, 0), (0, 0), (0, 0)), "edge")).save(bench.folder / "he.png")
    pairs = bench.folder / "pairs.csv"
    pairs.write_text(f'source,target\nhe.png,"{landmarks.resolve() / "kidney-panck.jpg"}"\n')
    options = TrainOptions(
        preset=preset,
        slide_mpp=MPP,
        holdout=Box(0, SPLIT + _LOWERED, *he.shape[1::-1]),
        batch_size=None if preset == "marker" else 4,
        keep_going=True,
        **size,
        **_where(bench),
    )
    return virtstain.train(
        pairs=pairs, out=bench.kept / f"{preset}-{size.get('steps', 'all')}", options=options
    )


def _where(bench: Bench) -> dict[str, str]:
    return {"device": str(bench.target.device)} | (
        {} if bench.on_gpu else {"precision": precision_of(bench.target)}
    )


def _stain(bench: Bench, he: np.ndarray, model: Path, **options: object) -> np.ndarray:
    Image.fromarray(he).save(source := bench.folder / "source.png", compress_level=1)
    chosen = InferOptions(
        slide_mpp=MPP,
        mask=False,
        overwrite=True,
        preview=False,
        device=str(bench.target.device),
        precision="fp32",
        **options,
    )
    return np.asarray(Image.open(virtstain.infer(source, bench.folder / "v.png", chosen, model=model).output))


def _aligned(landmarks: Path) -> tuple[np.ndarray, np.ndarray]:
    """The H&E, and the real section on it by a thin-plate spline."""
    names = ("kidney-he", "kidney-panck")
    he, real = (np.asarray(Image.open(landmarks / f"{name}.jpg")) for name in names)
    here, there = (np.loadtxt(landmarks / f"{name}.csv", delimiter=",", skiprows=1) for name in names)
    count = min(len(here), len(there))
    spline = RBFInterpolator(here[:count], there[:count], smoothing=1000)
    where = spline(np.indices(he.shape[:2])[::-1].reshape(2, -1).T).reshape(*he.shape[:2], 2)
    return he, cv2.remap(
        real, where.astype(np.float32), None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )


def _dab(pixels: np.ndarray) -> np.ndarray:
    return rgb2hed(pixels)[..., 2]


def _correlation(a: np.ndarray, b: np.ndarray, tissue: np.ndarray) -> float:
    return float(np.corrcoef(*(cv2.GaussianBlur(x, (0, 0), 4)[tissue] for x in (a, b)))[0, 1])
