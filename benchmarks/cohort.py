"""What many small slides cost beyond their pixels, and what the quality checks cost."""

import shutil
import time
from pathlib import Path
from unittest.mock import patch

import virtstain
from benchmarks.harness import Bench
from benchmarks.inputs import scan
from benchmarks.staining import file_to_file
from virtstain.inference.quality import Inspector
from virtstain.threads import worker_count


def run(bench: Bench) -> None:
    """A small slide is one second of the default model on a CPU, and about as small as a biopsy on a GPU."""
    side, count = (256, 3) if bench.quick else (8192 if bench.on_gpu else 1024, 200)
    slide, folder = scan(bench.folder, side, 1), bench.folder / "slides"
    folder.mkdir()
    for number in range(count):
        shutil.copy(slide, folder / f"{number}.svs")
    options = bench.infer_options()
    for model, most in (("he-ck7", 20), ("he-ck7-fast", None)):
        rate, checking = _large(bench, scan(bench.folder, (4 if most else 8) * side, 1), model)
        result = virtstain.infer_cohort(folder, bench.folder / model, options, model=model)
        assert sum(slide.stained_pixels for slide in result.slides) == count * side**2
        bench.report(f"{model}: one large slide", rate, "MP/s")
        bench.report("  quality checks, of all the cores' time", 100 * checking, "%", most=5)
        bench.report(f"  {count} slides of {side} px", result.seconds, "s")
        extra = result.seconds * rate * 1e6 / (count * side**2) - 1
        bench.report("    beyond their pixels at that rate", 100 * extra, "%", most=most)
        again = virtstain.infer_cohort(folder, bench.folder / model, options, model=model)
        bench.report("    the same command again", again.seconds, "s")


def _large(bench: Bench, slide: Path, model: str) -> tuple[float, float]:
    """Megapixels a second, and the checks' share of the time."""
    note, spent, pixels = Inspector.note, [], []

    def timed(inspector: Inspector, block: virtstain.Box, *rest: object) -> str:
        started, text = time.thread_time(), note(inspector, block, *rest)
        spent.append(time.thread_time() - started)
        pixels.append(block.area)
        return text

    with patch.object(Inspector, "note", timed):
        rate = file_to_file(bench, slide, model)
    return rate, sum(spent) / worker_count() / (sum(pixels) / rate / 1e6)
