"""What other programs' files may hold, by their formats' descriptions."""

import json
import shutil
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import yaozarrs
from PIL import Image

import virtstain
from tests.helpers import bioformats, psnr, read_all, tissue, tool, worst, write_tiff
from tests.slides import scanners
from virtstain import Box, open_slide
from virtstain.errors import SlideError
from virtstain.registration.annotations import read_annotations
from virtstain.slides.mask_files import read_mask

PIXELS = tissue(320, 192)
HALF = scanners.halved(PIXELS)
LABEL = ~PIXELS[:90, :70]


def refused(path, cause):
    with pytest.raises(SlideError, match=cause):
        read_all(path)


@pytest.mark.parametrize("version", ["0.3", "0.4", "0.5"])
def test_each_ngff_version_is_read(tmp_path, version):
    path = scanners.write_ngff(tmp_path / "a.zarr", PIXELS, version)
    if version != "0.3":
        yaozarrs.validate_zarr_store(path)
    with open_slide(path) as slide:
        assert slide.mpp == (None if version == "0.3" else 0.5)
        assert np.array_equal(slide.scaled(2).read(Box.of_shape(HALF.shape)), HALF)
    assert np.array_equal(read_all(path), PIXELS)


@pytest.mark.parametrize("version", ["0.3", "0.4", "0.5"])
def test_bioformats2raw_gives_the_scan_and_not_the_label(tmp_path, version):
    images = {"label": (LABEL, 9), "overview": (HALF[:80], 8), "20x": (PIXELS, 0.25)}
    path = scanners.write_bioformats2raw(tmp_path / "a.zarr", images, version)
    assert np.array_equal(read_all(path), PIXELS)
    assert open_slide(path).mpp == 0.25


def test_one_of_several_scans_is_named_by_its_folder(tmp_path):
    path = scanners.write_bioformats2raw(tmp_path / "a.zarr", {"a": (PIXELS, 0.5), "b": (LABEL, 0.25)}, "0.3")
    refused(path, "2 separate scans, in the folders 0, 1")
    assert np.array_equal(read_all(path / "1"), LABEL)
    assert open_slide(path / "1").mpp == 0.25
    shutil.rmtree(path / "OME")
    refused(path, "2 separate scans")


def test_channels_go_by_their_names(tmp_path):
    names, planes = ["Blue", "Red", "Green"], PIXELS[..., [2, 0, 1]]
    scanners.write_ngff(tmp_path / "a.zarr", planes, omero={"channels": [{"label": name} for name in names]})
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    write_tiff(tmp_path / "a.ome.tif", np.moveaxis(planes, 2, 0), photometric="minisblack", metadata=metadata)
    assert all(np.array_equal(read_all(tmp_path / name), PIXELS) for name in ("a.zarr", "a.ome.tif"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dimension_separator": "."}, "unfinished"),
        ({"chunks": [1, 1, 1, 1, 1]}, "too many"),
        ({"chunks": [1, 1, 1, 10**6, 10**6]}, "gigapixel"),
    ],
)
def test_doubtful_zarr_arrays_are_refused(tmp_path, fields, cause):
    scanners.edit_json(scanners.write_ngff(tmp_path / "a.zarr", PIXELS) / "0/.zarray", **fields)
    refused(tmp_path / "a.zarr", cause)


def test_a_conversion_that_stopped_is_not_a_black_slide(tmp_path):
    shutil.rmtree(scanners.write_ngff(tmp_path / "a.zarr", PIXELS) / "1/0")
    refused(tmp_path / "a.zarr", "unfinished")


@pytest.mark.parametrize(
    "fields", [{"dtype": "<u2"}, {"shape": [1, 3, 1, 96, 320]}, {"shape": [1, 1, 1, 96, 160]}]
)
def test_a_zarr_level_of_another_kind_is_passed_over(tmp_path, fields):
    scanners.edit_json(scanners.write_ngff(tmp_path / "a.zarr", PIXELS) / "1/.zarray", **fields)
    assert len(open_slide(tmp_path / "a.zarr").levels) == 1


def test_any_file_of_a_dicom_series_gives_the_slide(tmp_path):
    files = [
        scanners.write_dicom(tmp_path / "label", LABEL[:64, :64], 9, 0, "LABEL"),
        scanners.write_dicom(tmp_path / "low", HALF, 1, 1),
        scanners.write_dicom(tmp_path / "top", PIXELS, 0.5, 2),
    ]
    assert len({open_slide(file).fingerprint for file in files}) == 1
    with open_slide(files[0]) as slide:
        assert np.array_equal(slide.at(0.5).read(slide.bounds), PIXELS)
        assert np.array_equal(slide.at(1).read(Box.of_shape(HALF.shape)), HALF)
    whole = files[2].read_bytes()
    for length in (450, len(whole) // 2):
        files[2].write_bytes(whole[:length])
        for file in files[1:]:
            refused(file, "damaged|cannot be decoded")


@pytest.fixture(params=["mrxs", "scn"])
def offset_slide(request, tmp_path):
    write = scanners.write_mirax if request.param == "mrxs" else scanners.write_leica
    return write(tmp_path / f"a.{request.param}", PIXELS, (384, 640))


def test_a_scanned_area_keeps_its_place_on_white(offset_slide):
    with open_slide(offset_slide) as slide:
        assert (slide.bounds, slide.scanned, slide.mpp) == (Box(0, 0, 1024, 1024), Box(384, 640, 320, 192), 1)
    pixels = read_all(offset_slide)
    assert psnr(pixels[slide.scanned.slices], PIXELS) > 38
    pixels[slide.scanned.slices] = 255
    assert (pixels == 255).all()


def test_annotations_in_qupaths_cropped_frame_are_refused(offset_slide, tmp_path, tiny):
    ring, path = np.array([[10, 10], [200, 10], [200, 150], [10, 10]]), tmp_path / "a.geojson"
    cohort = virtstain.CohortOptions(annotations=path)
    with open_slide(offset_slide) as slide:
        uses = (
            lambda: read_mask(path, slide.at(1)),
            lambda: read_annotations(path, slide),
            lambda: virtstain.infer(
                slide.path, tmp_path / "a.png", virtstain.InferOptions(region=path), model=tiny["fixed"]
            ),
        )
        path.write_text(json.dumps({"type": "Polygon", "coordinates": [ring.tolist()]}))
        for use in uses:
            with pytest.raises(SlideError, match="Add 384 to x and 640 to y"):
                use()
        virtstain.infer_cohort([offset_slide], tmp_path / "out", cohort=cohort, model=tiny["fixed"])
        assert "Add 384 to x" in (tmp_path / "out/summary.csv").read_text()
        path.write_text(json.dumps({"type": "Polygon", "coordinates": [np.add(ring, (384, 640)).tolist()]}))
        for use in uses:
            use()


def test_fluorescent_mirax_is_refused(tmp_path):
    refused(scanners.write_mirax(tmp_path / "a.mrxs", PIXELS, (0, 0), "FLUORESCENCE"), "fluorescence")


def test_a_cut_leica_file_does_not_give_its_macro_image(tmp_path):
    path = scanners.write_leica(tmp_path / "a.scn", PIXELS, (0, 0))
    with tifffile.TiffFile(path) as file:
        end = file.pages[1].offset
    path.write_bytes(path.read_bytes()[:end])
    refused(path, "truncated")


@pytest.mark.parametrize("suffix", ["scn", "tif"])
def test_tiles_far_larger_than_the_image_are_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    scanners.write_leica(path, PIXELS, (0, 0)) if suffix == "scn" else write_tiff(path, PIXELS)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in ("TileWidth", "TileLength"):
            file.pages[-1].tags[name].overwrite(32_000)
    refused(path, "claims tiles")


def test_a_leading_label_is_not_the_slide(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(LABEL)
        writer.write(PIXELS, tile=(64, 64))
    assert np.array_equal(read_all(tmp_path / "a.tif"), PIXELS)


def test_associated_alpha_is_not_multiplied_twice(tmp_path):
    rgba = np.dstack((PIXELS // 2, np.full(PIXELS.shape[:2], 128, np.uint8)))
    path = write_tiff(tmp_path / "a.tif", rgba, extrasamples=["assocalpha"])
    assert worst(read_all(path), PIXELS // 2 + 127) == 0


def test_other_jpeg_codes_are_converted_once(tmp_path):
    path = write_tiff(tmp_path / "a.tif", PIXELS, compression="jpeg")
    expected = read_all(path)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(33007)
    assert worst(read_all(path), expected) <= 1


@pytest.mark.parametrize(
    ("attributes", "mpp"),
    [
        ('PhysicalSizeX="0,25"', None),
        ('PhysicalSizeX="0.25" PhysicalSizeY="250" PhysicalSizeYUnit="nm"', 0.25),
    ],
)
def test_ome_pixel_sizes(tmp_path, attributes, mpp):
    path = write_tiff(tmp_path / "a.ome.tif", PIXELS, mpp=None)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("<Pixels ", f"<Pixels {attributes} "))
    assert open_slide(path).mpp == mpp


@pytest.mark.parametrize("name", ["SizeZ", "PlaneCount"])
def test_billions_of_planes_are_not_listed(tmp_path, name):
    path = write_tiff(tmp_path / "a.ome.tif", PIXELS)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace(f'{name}="1"', f'{name}="4000000000"'))
    refused(path, "claims .* planes")


def test_metadata_that_libvips_carried_over_counts_only_at_the_same_size(tmp_path):
    source = write_tiff(tmp_path / "a.ome.tif", PIXELS, metadata={"PhysicalSizeX": 0.5})
    tool("vips", "copy", source, f"{tmp_path}/same.tif[tile,pyramid]")
    tool("vips", "resize", source, tmp_path / "half.tif", 0.5)
    with open_slide(tmp_path / "same.tif") as same:
        assert (same.mpp, [level.downsample for level in same.levels]) == (0.5, [1, 2, 4])
    assert open_slide(tmp_path / "half.tif").mpp is None


@pytest.mark.parametrize("suffix", ["ndpi", "scn", "dcm", "png", "zarr"])
def test_content_counts_and_not_the_suffix(tmp_path, suffix):
    assert np.array_equal(read_all(write_tiff(tmp_path / f"a.{suffix}", PIXELS)), PIXELS)


def test_a_renamed_ndpi_is_still_fluorescence(shared, tmp_path):
    refused(shutil.copy(shared / "data/slides/test3-TRITC.ndpi", tmp_path / "a.tif"), "fluorescence")


def test_the_advice_for_several_scans_works(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for pixels in (PIXELS, LABEL):
            writer.write(pixels, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    refused(tmp_path / "a.ome.tif", "bfconvert -noflat -series 0")
    bioformats("ImageConverter", "-noflat", "-series", 1, tmp_path / "a.ome.tif", tmp_path / "b.ome.tif")
    assert np.array_equal(read_all(tmp_path / "b.ome.tif"), LABEL)


def test_what_pillow_would_fill_in_is_refused(tmp_path):
    jpeg, png = bytes(imagecodecs.jpeg8_encode(PIXELS)), bytes(imagecodecs.png_encode(PIXELS))
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + png[24:29]
    cases = {
        "a.jpg": (jpeg[: len(jpeg) // 2] + b"\xff\xd9", "premature end"),
        "b.jpg": (
            jpeg.replace(struct.pack(">HH", 192, 320), struct.pack(">HH", 30_000, 30_000), 1),
            "premature end",
        ),
        "c.png": (png[:-40] + bytes(20) + png[-20:], "checksum"),
        "d.png": (png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:], "too short"),
        "e.png": (imagecodecs.png_encode(PIXELS * np.uint16(16)), "16-bit"),
    }
    for name, (data, cause) in cases.items():
        (tmp_path / name).write_bytes(data)
        refused(tmp_path / name, cause)
    (tmp_path / "padded.jpg").write_bytes(jpeg[:-2] + bytes(300) + jpeg[-2:])
    assert np.array_equal(read_all(tmp_path / "padded.jpg"), Image.open(tmp_path / "padded.jpg"))


def test_an_opaque_grey_mask_marks_only_its_white(tmp_path):
    marked = np.zeros((12, 20), np.uint8)
    marked[3:5, 7:11] = 1
    layers = np.dstack((marked, np.ones_like(marked))) * 255
    tifffile.imwrite(tmp_path / "a.tif", layers, photometric="minisblack", extrasamples=["unassalpha"])
    with open_slide(write_tiff(tmp_path / "slide.tif", PIXELS)) as slide:
        assert np.array_equal(read_mask(tmp_path / "a.tif", slide.at(1)).grid, marked)
