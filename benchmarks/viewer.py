"""The viewer's start and its tiles over HTTP, against decoding the stored tiles and encoding one JPEG."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import numpy as np
import simplejpeg
import tifffile

from benchmarks.harness import Bench
from benchmarks.inputs import scan
from virtstain.threads import worker_count
from virtstain.viewer.pyramid import TILE

Fetch = Callable[[int, int, int], None]
"""Takes a tile's level, column and row."""

_LEVELS = (1, 4, 16)


def run(bench: Bench) -> None:
    side = 8192 if bench.quick else 32768
    _pyramid(bench, scan(bench.folder, side, 1, steps=_LEVELS), side)
    _flat(bench, scan(bench.folder, side, 1, steps=(1,)), side)


def _pyramid(bench: Bench, slide: Path, side: int) -> None:
    started = time.perf_counter()
    with _serving(slide) as (fetch, top):
        fetch(top, 0, 0)
        bench.report(
            f"view, start to first tile, {side**2 / 1e6:,.0f} MP", time.perf_counter() - started, "s"
        )
        for level in range(4):
            # From the far corner, and each once, so that none comes from the cache.
            places = [*np.ndindex((side // TILE >> level,) * 2)][-64:]
            seconds = median(bench.seconds(partial(fetch, level, *place)) for place in places)
            limit = _limit(bench, slide, level // 2, 2 ** (level % 2))
            bench.report(f"A tile at 1/{2**level}", seconds * 1000, "ms")
            bench.report("  against decoding and encoding alone", seconds / limit, "x", most=2)


def _flat(bench: Bench, slide: Path, side: int) -> None:
    with _serving(slide) as (fetch, top):
        fetch(0, 0, 0)  # the server is up
        seconds = bench.seconds(partial(fetch, top, 0, 0))
    limit = _limit(bench, slide, 0, 8) * (side / 8 / TILE) ** 2 / worker_count()
    bench.report("The first view of that slide without a pyramid", seconds, "s")
    bench.report("  against decoding alone, on all cores", seconds / limit, "x", most=2)


def _limit(bench: Bench, slide: Path, page: int, shrink: int) -> float:
    """Seconds to decode the stored tiles under one of the viewer's, from memory, and to encode that."""
    with tifffile.TiffFile(slide) as file:
        stored = file.pages[page]
        side = stored.tilewidth // shrink
        across, columns = TILE // side, stored.imagewidth // stored.tilewidth
        places = list(np.ndindex(across, across))
        indices = [row * columns + column for row, column in places]
        offsets, sizes = ([all_[i] for i in indices] for all_ in (stored.dataoffsets, stored.databytecounts))
        streams = [data for data, _ in file.filehandle.read_segments(offsets, sizes)]
    tile = np.empty((across, side, across, side, 3), np.uint8)

    def work() -> None:
        for (row, column), data in zip(places, streams, strict=True):
            tile[row, :, column] = simplejpeg.decode_jpeg(data, min_width=side, min_height=1)
        simplejpeg.encode_jpeg(tile.reshape(TILE, TILE, 3), 85, colorsubsampling="420")

    return bench.seconds(work, 20)


@contextmanager
def _serving(slide: Path) -> Iterator[tuple[Fetch, int]]:
    """A `virtstain view` process, on one connection, and the level that one tile holds."""
    command = [sys.executable, "-m", "virtstain", "view", str(slide), "--no-browser", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            viewer = json.loads(process.stdout.readline())
            url = urlsplit(viewer["url"])
            with closing(HTTPConnection(url.netloc)) as connection:

                def fetch(level: int, column: int, row: int) -> None:
                    connection.request("GET", f"{url.path}tiles/0/{level}/{column}/{row}.jpg")
                    if not simplejpeg.is_jpeg(reply := connection.getresponse().read()):
                        raise RuntimeError(reply)

                yield fetch, viewer["slides"][0]["levels"] - 1
        finally:
            process.terminate()
