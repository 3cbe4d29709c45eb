"""A training step beside a plain one, how fast crops arrive, and the built-in student beside its teacher."""

from itertools import count
from pathlib import Path

import numpy as np

import virtstain
from benchmarks.harness import Bench
from benchmarks.inputs import scan
from benchmarks.limits import flops, peak_flops
from benchmarks.plain_step import PlainStep
from benchmarks.staining import file_to_file
from virtstain import Box, InferOptions, Specimen, TrainOptions
from virtstain.inference.transfer import Transfer
from virtstain.metrics.markers import GRAIN
from virtstain.nets.devices import choose_training_target, cpu_has_bf16, tuned_for
from virtstain.slides.mask import CELL
from virtstain.slides.tissue import find_tissue
from virtstain.threads import ahead
from virtstain.training.batches import Batches
from virtstain.training.crops import Cutter, Places
from virtstain.training.cyclegan import CycleGan, compiles_well
from virtstain.training.dataset import two_stains
from virtstain.training.fidelity import fidelity
from virtstain.training.listing import list_both
from virtstain.training.options import Preset, Reporter
from virtstain.training.ranks import Ranks
from virtstain.training.recipes import PRESETS
from virtstain.training.shelf import Shelf

HELD_OUT_ARM = Box(9728, 7680, 3584, 3584)


def run(bench: Bench) -> None:
    _steps(bench)
    side = 1024 if bench.quick else 40960 if bench.on_gpu else 8192
    student = file_to_file(bench, scan(bench.folder, side, 1), "he-ck7-fast")
    teacher = file_to_file(bench, scan(bench.folder, side // (1 if bench.on_gpu else 2), 1), "he-ck7")
    bench.report("he-ck7-fast, file to closed pyramid", student, "MP/s", 1000 if bench.on_gpu else None)
    bench.report("  against he-ck7", student / teacher, "x", None if bench.on_gpu else 12)
    if (data := bench.real_data()) is not None:
        _fidelity(bench, data / "sections/pancreas-he.svs")


def _steps(bench: Bench) -> None:
    sizes = {"width": 4, "crop_size": 32} if bench.quick else {} if bench.on_gpu else {"crop_size": 128}
    recipe = PRESETS[Preset.DEFAULT].model_copy(update=sizes | {"guide_pool": 32})
    ranks, quiet = Ranks(choose_training_target(str(bench.target.device))), Reporter(None)
    specimen = Specimen(*(2 * [2048 if bench.quick else 6144]), mpp=0.5)
    for stain in ("he", "ihc"):
        virtstain.write_sample(bench.folder / f"{stain}.tiff", specimen, stain)
    (pairs := bench.folder / "pairs.csv").write_text("source,target\nhe.tiff,ihc.tiff\n")
    data = two_stains(list_both(None, None, pairs, False), TrainOptions(), 1, bench.folder, quiet)
    with Shelf() as shelf:
        cutters = tuple(
            Cutter(Places(s, recipe.crop_size), shelf, quiet) for s in (data.sources, data.targets)
        )
        batches = Batches(cutters, recipe, range(recipe.batch_size), Transfer(ranks.target.device))

        def read() -> None:
            with ahead(batches, range(64)) as results:
                list(results)

        reading, batch = bench.seconds(read) / 64, batches(0)
    compiled = compiles_well(ranks.target.device) and not bench.quick
    gan, numbers, steps = CycleGan(recipe, ranks, list, compiled=compiled), count(), 20 if bench.on_gpu else 1
    plain_step = PlainStep(gan, recipe)
    plain = bench.seconds(lambda: [plain_step(batch) for _ in range(steps)], 3) / steps
    with tuned_for(ranks.target):
        ours = bench.seconds(lambda: [gan.step(next(numbers), batch) for _ in range(steps)], 3) / steps
    limit = flops(lambda: plain_step(batch)) / peak_flops(bench)
    print(f"Width {recipe.width}, {recipe.batch_size} crops of {recipe.crop_size} px")
    bench.report("A plain fp32 step", 1000 * plain, "ms")
    bench.report("virtstain's step", 1000 * ours, "ms")
    bench.against("  against its arithmetic", ours, limit)
    bench.report(
        "  against the plain one", plain / ours, "x", 3 if bench.on_gpu else 1.5 if cpu_has_bf16() else None
    )
    bench.report(
        "Reading its crops and guides from a 20x pair", 1000 * reading, "ms", most=round(1000 * ours)
    )


def _fidelity(bench: Bench, slide: Path) -> None:
    options = InferOptions(region=HELD_OUT_ARM, device=str(bench.target.device), preview=False)
    images = []
    for model in ("he-ck7", "he-ck7-fast"):
        with virtstain.open_slide(
            virtstain.infer(slide, bench.folder / f"{model}.png", options, model=model).output
        ) as s:
            images.append(s.overview(1).read(s.bounds))
    with virtstain.open_slide(slide) as source:
        view = source.at(1.05)
        cells = find_tissue(source, view).tissue(view.covering(HELD_OUT_ARM)) > 0
    tissue = np.kron(cells, np.ones((CELL // GRAIN,) * 2, bool))
    scores = fidelity(images[:1], images[1:], [tissue], virtstain.load_model("he-ck7").card)
    bench.report("  from he-ck7, on the held-out arm's tissue", scores["psnr_db"], "dB", 28)
    for marker in ("red", "DAB"):
        bench.report(f"  {marker} Dice with he-ck7", scores[f"{marker}_dice"], "", 0.9)
