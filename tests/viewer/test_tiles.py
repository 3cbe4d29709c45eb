import io
import json
import threading
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

import virtstain
from tests.helpers import damage_tile, psnr, tissue, worst, write_tiff
from tests.viewer.served import get, mosaic, offset, start
from virtstain.errors import SlideError
from virtstain.slides.readers.base import Level, Reader
from virtstain.slides.slide import Slide
from virtstain.viewer.pyramid import FullPyramid

WIDTH, HEIGHT = 1303, 701


def reduced(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def as_jpeg(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=85)
    return np.asarray(Image.open(stream))


@pytest.fixture(scope="module")
def pixels():
    return tissue(WIDTH, HEIGHT)


@pytest.mark.parametrize("kind", ["tiles", "strips", "png", "thirds"])
def test_every_level_is_the_slide_halved(tmp_path, pixels, kind):
    path = tmp_path / ("a.png" if kind == "png" else "a.tif")
    if kind == "png":
        Image.fromarray(pixels).save(path, compress_level=0)
    else:
        write_tiff(path, pixels, **({"tile": None, "rowsperstrip": 50} if kind == "strips" else {}))
    if kind == "thirds":
        write_tiff(path, reduced(pixels, 3), append=True, subfiletype=1)
    with start(path) as viewer:
        assert viewer.slides[0].levels == 3
        assert worst(mosaic(viewer, 0)[:512, :512], as_jpeg(pixels[:512, :512])) == 0
        for level in range(3):
            served, expected = mosaic(viewer, 0, level), reduced(pixels, 2**level)
            assert psnr(served, as_jpeg(expected)) > (27 if (kind, level) == ("thirds", 2) else 35)
            assert offset(served, expected) < 0.2


def test_a_real_scan_matches_openslide_and_shows_nothing_of_its_metadata(shared):
    path = shared / "data/slides/CMU-1-Small-Region.svs"
    with start(path) as viewer, openslide.OpenSlide(path) as other:
        expected = np.asarray(other.read_region((0, 0), 0, other.dimensions).convert("RGB"))
        assert psnr(mosaic(viewer, 0, 2), as_jpeg(reduced(expected, 4))) > 30
        page = get(viewer).body.decode()
        assert "Aperio" not in page
        assert other.properties["aperio.ScanScope ID"] not in page


def test_an_unreadable_tile_is_hatched_at_every_level_and_the_rest_shows(tmp_path, pixels):
    path, warnings = write_tiff(tmp_path / "a.tif", pixels), []
    damage_tile(path, 7)
    with start(path, warn=warnings.append) as viewer:
        assert json.loads(get(viewer, "damaged.json").body) == [False]
        for level in (2, 0):
            served, expected = mosaic(viewer, 0, level).copy(), as_jpeg(reduced(pixels, 2**level))
            lost = np.s_[256 >> level : 512 >> level, 256 >> level : 512 >> level]
            assert served[lost].mean((0, 1)) == pytest.approx((110, 110, 110), abs=4)
            served[lost] = expected[lost]
            assert psnr(served, expected) > 35
        assert json.loads(get(viewer, "damaged.json").body) == [True]
    (warning,) = warnings
    assert "a.tif cannot be decoded at x=256, y=256" in warning


def test_a_truncated_plain_image_is_refused_at_the_start(tmp_path, pixels):
    Image.fromarray(pixels).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:20000])
    with pytest.raises(SlideError, match=r"a\.jpg cannot be decoded"):
        start(path)


def test_a_label_image_is_never_served(tmp_path, pixels):
    path = write_tiff(tmp_path / "a.tif", pixels, description="Patient Jane Roe")
    tifffile.imwrite(path, np.zeros((HEIGHT // 4, WIDTH // 4, 3), np.uint8), append=True, description="label")
    with start(path) as viewer:
        assert psnr(mosaic(viewer, 0, 2), reduced(pixels, 4)) > 22
        assert b"Roe" not in get(viewer).body
        assert str(tmp_path).encode() not in get(viewer).body


class Counting(Reader):
    """A large grey slide without a pyramid."""

    format = "test"

    def __init__(self, width, height):
        super().__init__(Path("flat"))
        self.levels, self.areas = [Level(width, height, 1)], []

    def read(self, level, box, shrink):
        self.areas.append(box.area)
        return np.full((*box.shape, 3), 99, np.uint8)

    def close(self):
        pass


def test_a_slide_without_a_pyramid_is_read_once_for_all_its_small_levels():
    reader = Counting(8192, 2048)
    pyramid = FullPyramid(Slide(reader, None), print)
    with ThreadPoolExecutor(4) as pool:
        tiles = list(pool.map(lambda level: pyramid.read(level, virtstain.Box(0, 0, 512, 128)), (4, 3, 2, 1)))
    assert (np.array(tiles) == 99).all()
    assert sum(reader.areas) == 8192 * 2048
    pyramid.close()
    with pytest.raises(CancelledError):
        pyramid.read(4, virtstain.Box(0, 0, 512, 128))


def test_memory_does_not_grow_with_what_was_looked_at():
    pyramid, held = FullPyramid(Slide(Counting(200_000, 200_000), None), print), []
    tracemalloc.start()
    for row in range(3):
        for column in range(60):
            pyramid.read(0, virtstain.Box(column, row, 1, 1).scale(512))
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[2] < 1.05 * held[0] < 50e6


def test_the_first_view_of_a_slide_without_a_pyramid_is_read_on_all_cores(monkeypatch):
    monkeypatch.setattr("virtstain.threads.worker_count", lambda: 4)
    reader, together = Counting(2048, 2048), threading.Barrier(4, timeout=60)
    alone = reader.read

    def read(*place):
        together.wait()
        return alone(*place)

    reader.read = read
    assert (FullPyramid(Slide(reader, None), print).read(2, virtstain.Box(0, 0, 512, 512)) == 99).all()
    assert sum(reader.areas) == 2048 * 2048
