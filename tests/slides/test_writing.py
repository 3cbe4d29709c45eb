import re

import cv2
import numpy as np
import ome_types
import openslide
import pytest
import tifffile
import yaozarrs
import zarr
from PIL import Image

from tests.helpers import GLASS, bioformats, load, psnr, read_all, tissue, tool, worst
from virtstain import open_slide
from virtstain.errors import OutputError, UsageError
from virtstain.slides.provenance import Provenance
from virtstain.slides.writers.container import Canvas
from virtstain.slides.writers.output import Output
from virtstain.slides.writers.pyramid import BLOCK

NAME = 'SYNTHETIC <b>"é" & µ</b>'
PIXELS = tissue(4301, 1111)
PIXELS[:, BLOCK : 2 * BLOCK] = GLASS
FLOOR = {"jpeg": 32, "jpeg-rgb": 35, "deflate": 99}


def canvas(job="job"):
    return Canvas(4301, 1111, GLASS, Provenance(kind="sample", name=NAME, mpp=1.0532, job=job))


def write(path, compression=None, overwrite=False):
    Output(path, compression, overwrite).write(canvas(), lambda b: None if b.x == BLOCK else PIXELS[b.slices])
    return path


def level(number):
    """The expected pixels, without a last row or column that is only partly covered."""
    step = 2**number
    whole = PIXELS[: 1111 // step * step, : 4301 // step * step]
    return cv2.resize(whole, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)


def assert_level(pixels, number, compression):
    assert pixels.shape == (-(-1111 // 2**number), -(-4301 // 2**number), 3)
    expected = level(number)
    floor = FLOOR[compression] if number == 0 else min(FLOOR[compression], 45) - 3
    assert psnr(pixels[: len(expected), : expected.shape[1]], expected) > floor


@pytest.fixture(scope="module", params=FLOOR)
def ome(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp("out") / "a.ome.tiff", request.param), request.param


def test_tifffile_reads_one_rgb_pyramid(ome):
    with tifffile.TiffFile(ome[0]) as file:
        (series,) = file.series
        assert (series.kind, series.axes, series.name, len(series.levels)) == ("ome", "YXS", NAME, 5)
        for number, stored in enumerate(series.levels):
            assert_level(stored.asarray(), number, ome[1])


def test_the_ome_xml_validates(ome):
    xml = tifffile.tiffcomment(ome[0])
    ome_types.validate_xml(xml)
    (image,) = ome_types.from_xml(xml).images
    assert (image.name, image.pixels.physical_size_x, image.pixels.physical_size_y) == (NAME, 1.0532, 1.0532)


def test_bioformats_reads_one_rgb_pyramid(ome, tmp_path):
    report = bioformats("ImageInfo", "-nopix", "-noflat", "-novalid", "-omexml", ome[0])
    for line in ("Series count = 1", "Resolutions = 5", "RGB = true (3)", 'PhysicalSizeX="1.0532"'):
        assert line in report
    for number in (0, 3):
        bioformats("ImageConverter", "-series", number, ome[0], tmp_path / f"{number}.tif")
        converted = load(tmp_path / f"{number}.tif")
        assert_level(converted if converted.shape[2] == 3 else np.moveaxis(converted, 0, 2), number, ome[1])


def test_libvips_reads_one_rgb_pyramid(ome, tmp_path):
    header = tool("vipsheader", "-a", ome[0])
    assert "n-subifds: 4" in header
    assert 1000 / float(re.search(r"xres: (\S+)", header)[1]) == pytest.approx(1.0532, rel=1e-4)
    for number in (0, 3):
        tool("vips", "copy", f"{ome[0]}[subifd={number - 1}]", tmp_path / "level.tif")
        assert_level(load(tmp_path / "level.tif"), number, ome[1])


@pytest.mark.parametrize("compression", FLOOR)
def test_openslide_reads_the_plain_tiff_as_a_pyramid(tmp_path, compression):
    with openslide.OpenSlide(write(tmp_path / "a.tif", compression)) as slide:
        assert slide.level_count == 5
        assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(1.0532)
        assert "SYNTHETIC" in slide.properties["openslide.comment"]
        for number, size in enumerate(slide.level_dimensions):
            assert_level(np.array(slide.read_region((0, 0), number, size))[..., :3], number, compression)


def test_the_zarr_store_validates_and_holds_the_pyramid(tmp_path):
    path = write(tmp_path / "a.ome.zarr")
    yaozarrs.validate_zarr_store(str(path))
    ome_types.validate_xml(path / "OME/METADATA.ome.xml")
    group = zarr.open_group(path, mode="r")
    for number, dataset in enumerate(group.attrs["multiscales"][0]["datasets"]):
        assert dataset["coordinateTransformations"][0]["scale"] == [1, *[1.0532 * 2**number] * 2]
        assert_level(np.moveaxis(group[dataset["path"]][:], 0, 2), number, "deflate")


def test_the_png_has_its_pixel_size_and_name(tmp_path):
    with Image.open(write(tmp_path / "a.png")) as image:
        assert (25400 / image.info["dpi"][0], image.info["Title"]) == (pytest.approx(1.0532), NAME)
        assert worst(np.array(image), PIXELS) == 0


@pytest.mark.parametrize("name", ["a.OME.TIF", "a.tiff", "a.zarr", "a.png"])
def test_our_outputs_open_with_their_record(tmp_path, name):
    path = write(tmp_path / name, "deflate")
    assert open_slide(path).provenance == canvas().provenance
    assert np.array_equal(read_all(path), PIXELS)
    assert [entry.name for entry in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["a.ome.tiff", "a.zarr"])
def test_an_output_is_replaced_only_on_request_and_once_whole(tmp_path, name):
    path = write(tmp_path / name, "deflate")
    with pytest.raises(OutputError, match="--overwrite"):
        write(path)
    with pytest.raises(ZeroDivisionError):
        Output(path, overwrite=True).write(canvas("new"), lambda b: ~PIXELS[b.slices] if not b.x else 1 / 0)
    assert np.array_equal(read_all(path), PIXELS)
    Output(path, "deflate", overwrite=True).write(canvas("newer"), lambda b: ~PIXELS[b.slices])
    assert np.array_equal(read_all(path), ~PIXELS)
    assert [entry.name for entry in tmp_path.iterdir()] == [name]


def test_a_store_caught_between_renames_comes_back(tmp_path):
    (tmp_path / "a.zarr.virtstain-partial").mkdir()
    write(tmp_path / "a.zarr.old.zarr").rename(tmp_path / "a.zarr.virtstain-partial/replaced")
    with pytest.raises(OutputError, match="--overwrite"):
        write(tmp_path / "a.zarr")
    assert np.array_equal(read_all(tmp_path / "a.zarr"), PIXELS)


def test_inputs_and_foreign_folders_are_never_replaced(tmp_path):
    store, slide = write(tmp_path / "in.zarr"), write(tmp_path / "in.tif")
    (tmp_path / "link.tif").symlink_to(slide)
    (tmp_path / "hard.tif").hardlink_to(slide)
    for path in (slide, tmp_path / "link.tif", tmp_path / "hard.tif", store, store / "0/a.png"):
        with pytest.raises(OutputError, match="would change the input"):
            Output(path, overwrite=True, inputs=[slide, store])
    zarr.open_group(tmp_path / "theirs.zarr", mode="w", zarr_format=2, attributes={"a": 1})
    (store / "labels").mkdir()
    for path in (tmp_path / "theirs.zarr", store):
        with pytest.raises(OutputError, match="did not write"):
            Output(path, overwrite=True)


@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_work_that_a_power_cut_damaged_is_redone(tmp_path, name):
    output, drawn = Output(tmp_path / name, "deflate"), []
    with pytest.raises(ZeroDivisionError):
        output.write(canvas(), lambda b: PIXELS[b.slices] if b.x < 2 * BLOCK else 1 / 0)
    (work,) = tmp_path.glob("*/job")
    victim = work / ("tiles" if name == "a.tif" else "store/0/1/0/0")
    victim.write_bytes(victim.read_bytes()[:-9] + bytes(9))
    with (work / "journal").open("ab") as journal:
        journal.write(b'\n{"x":4096,"y":0,"til')
    output.write(canvas(), lambda b: drawn.append(b.x) or PIXELS[b.slices])
    assert sorted(drawn) == [0, 2 * BLOCK]
    assert np.array_equal(read_all(output.path), PIXELS)


def test_formats_that_cannot_hold_the_result_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"does not write \.jpg"):
        Output(tmp_path / "a.jpg")
    with pytest.raises(UsageError, match="always lossless"):
        Output(tmp_path / "a.png", "jpeg")
    with pytest.raises(UsageError, match="PNG is limited"):
        Output(tmp_path / "a.png").write(Canvas(20000, 20000, GLASS, canvas().provenance), lambda _: None)
