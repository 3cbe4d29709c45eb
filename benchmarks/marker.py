"""The default model on slides that it never saw: where it marks, how steadily, and what it doubts.

`cmu_outlines.geojson` holds model-labelled outlines of CMU-1's living epithelium and dermis. They were drawn
on the H&E alone, before any model was run on it.
"""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from skimage.color import rgb_from_hed

import virtstain
from benchmarks.harness import Bench
from virtstain import Box

OUTLINES = Path(__file__).with_name("cmu_outlines.geojson")
CMU, PANCREAS = "slides/CMU-1-Small-Region.svs", "sections/pancreas-he.svs"
HE_FIELDS = {
    # The pixel size, if the slide records none, and a box of level-0 pixels.
    CMU: (None, Box(0, 0, 2220, 2967)),
    PANCREAS: (None, Box(9728, 7680, 3584, 3584)),
    "sections/biopsy-he.jpg": (1.011, Box(2200, 2800, 1792, 1792)),
}
OTHER_HE = {
    "sections/node-he.jpg": 1,
    "slides/OS-1-detail.ome.tif": None,
    "slides/tcga-cr-7395-01a-01-ts1.svs": 0.5,
}
NOT_HE = {
    "sections/node-panck.jpg": 1,
    "sections/pancreas-ck7-p40.tif": None,
    "slides/OS-2-ndpi.ome.tif": None,
}


def run(bench: Bench) -> None:
    _generated(bench)
    if (data := bench.real_data()) is None or bench.quick:
        return
    stained = _infer(bench, data / CMU)
    scores = virtstain.evaluate_labels(OUTLINES, stained.output, data / CMU).summary
    bench.report("CMU-1: epithelium marked", 100 * scores["sensitivity"], "%", least=90)
    bench.report("CMU-1: collagen clear", 100 * scores["specificity"], "%", least=97)
    nodes = virtstain.infer_cohort(
        [data / "sections/node-he.jpg"], bench.folder / "nodes", bench.infer_options(slide_mpp=1, mask=True)
    )
    bench.report("Lymph nodes in fat: tissue marked", 100 * nodes.slides[0].areas.share("DAB"), "%", most=2)
    fields = {name: _field(data / name, *where) for name, where in HE_FIELDS.items()}
    _steadiness(bench, fields)
    _doubt(bench, data, fields)


def _infer(bench: Bench, slide: Path, **options: object) -> virtstain.InferResult:
    options = bench.infer_options(preview=False, marker_map=bench.folder / "map.tiff", **options)
    return virtstain.infer(slide, bench.folder / "virtual.ome.tiff", options)


def _infer_pixels(bench: Bench, pixels: np.ndarray, mpp: float) -> virtstain.InferResult:
    Image.fromarray(pixels).save(path := bench.folder / "field.png", compress_level=1)
    return _infer(bench, path, slide_mpp=mpp)


def _marked(result: virtstain.InferResult) -> np.ndarray:
    with virtstain.open_slide(result.marker_map) as slide:
        return slide.scaled(1).read(slide.bounds)[..., 0] > 127


def _field(path: Path, mpp: float | None, box: Box) -> tuple[np.ndarray, float]:
    with virtstain.open_slide(path, mpp) as slide:
        return slide.scaled(1).read(Box(box.x, box.y, box.width // 4 * 4, box.height // 4 * 4)), slide.mpp


def _dice(a: np.ndarray, b: np.ndarray) -> float:
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def _generated(bench: Bench) -> None:
    specimen = virtstain.Specimen(512, 512) if bench.quick else virtstain.Specimen()
    result = _infer_pixels(bench, specimen.render(specimen.bounds), specimen.mpp)
    bench.report(
        "The generated sample: Dice", _dice(_marked(result), specimen.marker(specimen.bounds)), "", 0.9
    )


def _in_density(matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A linear change of optical density, which leaves the glass as it is."""

    def change(pixels: np.ndarray) -> np.ndarray:
        density = -np.log((pixels.astype(np.float32) + 1) / 246)
        return (246 * np.exp(-density @ matrix.astype(np.float32)) - 1).clip(0, 255).astype(np.uint8)

    return change


def _jpeg(pixels: np.ndarray) -> np.ndarray:
    return cv2.imdecode(cv2.imencode(".jpg", pixels[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 50))[1], 1)[
        ..., ::-1
    ]


def _steadiness(bench: Bench, fields: dict[str, tuple[np.ndarray, float]]) -> None:
    changes = {
        "paler, at 0.7 of the density": _in_density(0.7 * np.eye(3)),
        "darker, at 1.4 of it": _in_density(1.4 * np.eye(3)),
        "bluer, with 1.25 of the haematoxylin and 0.8 of the eosin": _in_density(
            np.linalg.inv(rgb_from_hed) @ np.diag((1.25, 0.8, 1)) @ rgb_from_hed
        ),
        "a JPEG of quality 50": _jpeg,
        "turned by 90 degrees": np.rot90,
        "enlarged to twice the magnification": lambda x: cv2.resize(
            x, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC
        ),
    }
    plain = {name: _marked(_infer_pixels(bench, *field)) for name, field in fields.items()}
    for what, change in changes.items():
        found = []
        for name, (pixels, mpp) in fields.items():
            changed = np.ascontiguousarray(change(pixels))
            marked = _marked(_infer_pixels(bench, changed, mpp * (pixels.size / changed.size) ** 0.5))
            found.append(_dice(plain[name], np.rot90(marked, -1) if change is np.rot90 else marked))
        bench.report(f"Dice with itself, {what}: {np.round(found, 3)}; worst", min(found), "", 0.95)


def _doubt(bench: Bench, data: Path, fields: dict[str, tuple[np.ndarray, float]]) -> None:
    def report(name: str, result: virtstain.InferResult, is_ordinary: bool) -> None:
        quality = result.quality
        bounds = {"most": 25} if is_ordinary else {"least": 25}
        label = f"{name}: {quality.verdict} {' '.join(quality.flags)}; unfamiliar"
        bench.report(label, 100 * (quality.unfamiliar_share or 0), "%", **bounds)

    for name, mpp in ({name: mpp for name, (mpp, _) in HE_FIELDS.items()} | OTHER_HE | NOT_HE).items():
        report(Path(name).name, _infer(bench, data / name, slide_mpp=mpp), name not in NOT_HE)
    for name, (pixels, mpp) in fields.items():
        short = Path(name).name
        report(f"{short}, pixels said to be 4x smaller", _infer_pixels(bench, pixels, mpp / 4), False)
        middle = pixels[Box.of_shape(pixels.shape).grow(-min(pixels.shape[:2]) // 4).slices]
        report(f"{short}, pixels said to be 4x larger", _infer_pixels(bench, middle, mpp * 4), False)
        blurred = cv2.GaussianBlur(pixels, (0, 0), 3 / mpp)
        report(f"{short}, blurred by 3 µm", _infer_pixels(bench, blurred, mpp), False)
