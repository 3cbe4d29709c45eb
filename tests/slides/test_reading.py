import shutil
import struct

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import bioformats, damage_tile, psnr, read_all, tissue, tool, worst, write_tiff
from virtstain import Box, open_slide
from virtstain.errors import SlideError
from virtstain.slides.readers.vendor import VendorReader

PIXELS = tissue(613, 421)


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    """Aperio's layout, with sizes that make the levels' ratios 4.002 and 16.04."""
    path, pixels = tmp_path_factory.mktemp("slides") / "pyramid.svs", tissue(2415, 1807)
    with tifffile.TiffWriter(path) as writer:
        for step in (1, 4, 16):
            whole = pixels[: 1807 // step * step, : 2415 // step * step]
            level = cv2.resize(whole, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
            text = "Aperio Image Library\n2415x1807 |MPP = 0.25|Patient = Secret"
            writer.write(level, tile=(240, 240), compression="jpeg", description=text, metadata=None)
    return path


@given(
    mpp=st.sampled_from([0.04, 0.11, 0.2, 0.25, 0.37, 0.5, 0.6, 0.75, 1.0, 1.4, 2.0, 4.0, 5.3]),
    cut=st.builds(Box, st.integers(0, 90), st.integers(0, 90), st.integers(1, 100), st.integers(1, 100)),
    outside=st.sampled_from(["white", "reflect"]),
    at_end=st.booleans(),
)
def test_pieces_read_separately_equal_the_whole(pyramid, mpp, cut, outside, at_end):
    with open_slide(pyramid) as slide:
        view = slide.at(mpp)
        whole = Box(-40, -30, 200, 200)
        whole = whole.shift(view.bounds.right - 100, view.bounds.bottom - 100) if at_end else whole
        piece = cut.shift(whole.x, whole.y)
        assert np.array_equal(view.read(piece, outside), view.read(whole, outside)[piece.within(whole)])


@pytest.mark.parametrize(
    ("wanted", "true", "level"),
    [(1.05, 1.0, 1), (0.53, 0.5, 0), (4.2, 4.0, 2), (0.375, 0.375, 0), (0.1, 0.1, 0)],
)
def test_a_view_snaps_to_stored_pixels_and_lies_over_the_source(pyramid, wanted, true, level):
    with open_slide(pyramid) as slide:
        view = slide.at(wanted)
        assert (view.level, view.mpp) == (level, pytest.approx(true, rel=0.01))
        box, scale = Box(0, 0, 100, 100), 1 / view.downsample
        method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        expected = cv2.resize(tissue(2415, 1807), None, fx=scale, fy=scale, interpolation=method)
        assert psnr(view.read(box), expected[box.slices]) > 32


def test_reflection_is_numpys(tmp_path):
    with open_slide(write_tiff(tmp_path / "a.tif", PIXELS[:25, :20])) as slide:
        mirrored = slide.at(1).read(slide.bounds.grow(64), "reflect")
    assert np.array_equal(mirrored, np.pad(PIXELS[:25, :20], ((64, 64), (64, 64), (0, 0)), "reflect"))


@pytest.mark.parametrize(
    "options",
    [
        {"tile": None, "rowsperstrip": 7},
        {"tile": None, "compression": None},
        {"compression": "lzw", "predictor": True},
        {"planarconfig": "separate"},
        {"ome": True, "planarconfig": "separate"},
        {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
    ],
)
def test_tiff_layouts_give_the_same_pixels(tmp_path, options):
    by_channel = "planarconfig" in options or "photometric" in options
    path = write_tiff(tmp_path / "a b é.TIF", np.moveaxis(PIXELS, 2, 0) if by_channel else PIXELS, **options)
    assert np.array_equal(read_all(path), PIXELS)


def test_aperio_ycbcr_jpeg2000_matches_openslide(tmp_path):
    ycbcr = np.array(Image.fromarray(PIXELS[:256, :256]).convert("YCbCr"))
    tile = imagecodecs.jpeg2k_encode(ycbcr, codecformat="j2k", mct=False)
    layout = {"shape": ycbcr.shape, "dtype": "uint8", "description": "Aperio x", "metadata": None}
    path = write_tiff(tmp_path / "a.svs", iter([tile]), compression=33003, **layout)
    expected = np.array(openslide.OpenSlide(path).read_region((0, 0), 0, (256, 256)))[..., :3]
    assert worst(read_all(path), expected) <= 1


@pytest.mark.parametrize(
    "name",
    ["slides/CMU-1-Small-Region.svs", "slides/tcga-cr-7395-01a-01-ts1.svs", "sections/pancreas-he.svs"],
)
def test_the_direct_path_equals_openslide(shared, name):
    path, box = shared / "data" / name, Box(901, 1203, 700, 500)
    box = box.shift(10000, 8000) if "pancreas" in name else box
    with open_slide(path) as slide:
        assert [(v.width, v.height) for v in slide.levels] == list(openslide.OpenSlide(path).level_dimensions)
        assert all(level.exact for level in slide.levels)
        assert np.array_equal(slide.overview(1).read(box), VendorReader(path).read(0, box, 1))


def test_ome_tiffs_from_qupath_have_their_colours_and_pixel_size(shared):
    path = shared / "data/slides/OS-1-detail.ome.tif"
    assert worst(read_all(path), tifffile.imread(path)) <= 1
    assert open_slide(path).mpp == pytest.approx(0.2271, abs=1e-4)


@pytest.mark.parametrize("version", [2, 3])
def test_other_writers_ome_zarr_is_read(tmp_path, version):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=version)
    array = group.create_array("s0", shape=(1, 3, 1, 421, 613), dtype="u1", chunks=(1, 1, 1, 100, 100))
    array[0, :, 0] = np.moveaxis(PIXELS, 2, 0)
    dataset = {"path": "s0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1, 500, 500]}]}
    axes = [{"name": name, "unit": "nanometer"} for name in "tczyx"]
    metadata = {"multiscales": [{"axes": axes, "datasets": [dataset]}]}
    group.attrs.update(metadata if version == 2 else {"ome": metadata})
    assert open_slide(tmp_path / "a.zarr").mpp == 0.5
    assert np.array_equal(read_all(tmp_path / "a.zarr"), PIXELS)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_transparency_is_white(tmp_path, suffix):
    rgba = np.dstack((PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)))
    rgba[:100] = 0
    Image.fromarray(rgba).save(tmp_path / f"a.{suffix}")
    pixels = read_all(tmp_path / f"a.{suffix}")
    assert (pixels[:100] == 255).all()
    assert np.array_equal(pixels[100:], PIXELS[100:])


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0)
    assert psnr(read_all(tmp_path / "a.jpg"), np.rot90(PIXELS, -1)) > 38


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({}, "no pixel size"),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, "352.8"),
        ({"resolution": (1e4, 2e4), "resolutionunit": "centimeter"}, "not square"),
    ],
)
def test_a_doubtful_pixel_size_is_asked_for(tmp_path, tags, cause):
    path = write_tiff(tmp_path / "a.tif", PIXELS, mpp=None, **tags)
    with pytest.raises(SlideError, match=f"{cause}.*--slide-mpp"):
        open_slide(path).at(1)
    assert open_slide(path, mpp=0.5).at(1).bounds == Box(0, 0, 306, 210)


@pytest.mark.parametrize(
    ("shape", "dtype", "metadata", "what"),
    [
        ((5, 40, 40), "u2", {"axes": "CYX"}, "5-channel 16-bit"),
        ((3, 40, 40), "u1", {"axes": "CYX", "Channel": {"Name": ["DAPI", "a", "b"]}}, "fluorescence"),
        ((40, 40), "u1", {"axes": "YX"}, "greyscale"),
        ((2, 3, 40, 40), "u1", {"axes": "ZCYX"}, "2 focal planes"),
    ],
)
def test_other_kinds_of_image_are_refused_by_name(tmp_path, shape, dtype, metadata, what):
    tifffile.imwrite(
        tmp_path / "a.ome.tif", np.zeros(shape, dtype), photometric="minisblack", metadata=metadata
    )
    with pytest.raises(SlideError, match=what):
        open_slide(tmp_path / "a.ome.tif")


def test_broken_files_are_refused_by_cause(tmp_path):
    whole = write_tiff(tmp_path / "whole.tif", PIXELS).read_bytes()
    Image.fromarray(PIXELS).save(tmp_path / "whole.jpg")
    jpeg = (tmp_path / "whole.jpg").read_bytes()
    cases = {
        "a.svs": (b"", "empty"),
        "b.svs": (b"just some text", "not a slide"),
        "c.tif": (whole[: len(whole) // 2], "truncated"),
        "d.tif": (whole[:9], "damaged"),
        "e.jpg": (jpeg[: len(jpeg) // 2], "cannot be decoded"),
        "f.mrxs": (jpeg, "data folder"),
        "g.jpg": (jpeg.replace(struct.pack(">HH", 421, 613), b"\xfd" * 4, 1), "gigapixel"),
    }
    for name, (data, cause) in cases.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(SlideError, match=cause):
            read_all(tmp_path / name)


def test_a_bad_tile_is_named_and_the_others_still_read(tmp_path):
    path = write_tiff(tmp_path / "a.tif", PIXELS, compression="jpeg")
    damage_tile(path, 4)
    with pytest.raises(SlideError, match="x=256, y=256"):
        read_all(path)
    vendor = VendorReader(path)
    with pytest.raises(SlideError, match="x=300, y=300"):
        vendor.read(0, Box(300, 300, 50, 50), 1)
    assert psnr(vendor.read(0, Box(0, 0, 50, 50), 1), PIXELS[:50, :50]) > 30


def test_a_fingerprint_follows_content_not_place(tmp_path):
    a, b = (write_tiff(tmp_path / name, pixels) for name, pixels in (("a.tif", PIXELS), ("b.tif", ~PIXELS)))
    copy = shutil.copy(a, tmp_path / "c.tif")
    assert open_slide(a).fingerprint == open_slide(copy).fingerprint != open_slide(b).fingerprint


def test_labels_are_passed_over_but_a_second_scan_is_not(tmp_path):
    for name in ("label image", "scene 2"):
        with tifffile.TiffWriter(tmp_path / f"{name}.ome.tif") as writer:
            writer.write(PIXELS[:300, :200], metadata={"Name": name, "PhysicalSizeX": 0.5})
            writer.write(PIXELS, metadata={"PhysicalSizeX": 0.5})
    assert np.array_equal(read_all(tmp_path / "label image.ome.tif"), PIXELS)
    with pytest.raises(SlideError, match="2 separate scans: series 0, 1"):
        open_slide(tmp_path / "scene 2.ome.tif")


def test_a_leading_thumbnail_is_not_the_slide(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(PIXELS[::8, ::8], subfiletype=1)
        writer.write(PIXELS, tile=(256, 256))
    assert np.array_equal(read_all(tmp_path / "a.tif"), PIXELS)


@pytest.mark.parametrize("writer", ["vips", "vips Q=95", "JPEG-2000", "JPEG-2000 Lossy"])
def test_other_writers_jpeg2000_keeps_its_colours(tmp_path, writer):
    source, path = write_tiff(tmp_path / "a.tif", PIXELS), tmp_path / "b.ome.tif"
    if writer.startswith("vips"):
        tool("vips", "copy", source, f"{path}[tile,compression=jp2k,{writer[5:] or 'Q=60'}]")
    else:
        bioformats("ImageConverter", "-compression", writer, source, path)
    assert psnr(read_all(path), PIXELS) > 28
