import numpy as np
import pytest
import tifffile
import torch
import zarr
from ome_types import from_tiff

import virtstain
from tests.helpers import bioformats, load, read_all, run, run_infer, tissue, worst, write_tiff
from virtstain import Box, InferOptions
from virtstain.errors import OutputError, UsageError
from virtstain.nets.integers import cpu_has_int8
from virtstain.nets.pixels import to_input

PRECISIONS = ["fp32", pytest.param("int8", marks=pytest.mark.skipif(not cpu_has_int8(), reason="no VNNI"))]


def both(slide, folder, model, progress=None, **options):
    result = run_infer(slide, folder / "v.tif", model, progress, marker_map=folder / "m.tif", **options)
    return result, np.dstack((load(result.output), load(result.marker_map)))


@pytest.mark.parametrize("name", ["m.ome.tiff", "m.tif", "m.ome.zarr", "m.png"])
def test_the_map_is_the_probability_in_one_lossless_channel(tiny_marker, tmp_path, name):
    pixels = tissue(1100, 301)
    run_infer(
        write_tiff(tmp_path / "a.tif", pixels),
        tmp_path / "v.tif",
        tiny_marker,
        marker_map=tmp_path / name,
        compression="jpeg",
    )
    padded = torch.from_numpy(np.pad(pixels, ((128, 128), (128, 128), (0, 0)), "reflect"))
    logits = virtstain.load_model(tiny_marker).generator.logits(to_input(padded[None]))[0, 128:-128, 128:-128]
    found = zarr.open(tmp_path / name / "0")[0] if name.endswith("zarr") else load(tmp_path / name)
    assert worst(found, (logits.sigmoid() * 255).round().numpy()) <= 1
    with virtstain.open_slide(tmp_path / name) as slide:
        assert (slide.provenance.kind, slide.mpp, slide.provenance.synthetic) == ("marker-map", 1, True)
        assert len(slide.levels) == (1 if name.endswith("png") else 3)
    assert worst(read_all(tmp_path / name)[..., 0], found) == 0


def test_other_readers_see_one_named_channel_and_glass_is_zero(tiny_marker, small_slide, tmp_path):
    path = run_infer(
        small_slide, tmp_path / "v.tif", tiny_marker, marker_map=tmp_path / "m.ome.tiff"
    ).marker_map
    assert [channel.name for channel in from_tiff(path).images[0].pixels.channels] == ["Marker probability"]
    assert not tifffile.imread(path)[:20, :20].any()
    said = bioformats("ImageInfo", "-nopix", "-noflat", path)
    assert "SizeC = 1" in said
    assert "Resolutions = 2" in said


@pytest.mark.parametrize("precision", PRECISIONS)
def test_tiles_regions_and_resuming_change_nothing(long_slide, tmp_path, precision):
    slide, most = write_tiff(tmp_path / "a.tif", load(long_slide)[:, :4300]), int(precision == "fp32")
    _, whole = both(slide, tmp_path / "whole", "he-panck", precision=precision)
    assert 0.05 < (whole[..., 3] > 127).mean() < 0.95
    assert (
        worst(both(slide, tmp_path / "tiled", "he-panck", precision=precision, tile_size=700)[1], whole)
        <= most
    )
    region = Box(1951, 13, 333, 171)
    assert (
        worst(
            both(slide, tmp_path / "part", "he-panck", precision=precision, region=region)[1],
            whole[region.slices],
        )
        <= most
    )

    def interrupt(state):
        if state.stage == "stain" and state.done > 2048 * 203:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        both(slide, tmp_path / "cut", "he-panck", interrupt, precision=precision)
    assert not list((tmp_path / "cut").glob("*.tif"))
    result, resumed = both(slide, tmp_path / "cut", "he-panck", precision=precision)
    assert result.resumed_pixels
    assert worst(resumed, whole) <= most


@pytest.mark.parametrize("lost", ["v.tif", "m.tif"])
def test_only_the_missing_file_is_written(tiny_marker, small_slide, tmp_path, lost):
    _, first = both(small_slide, tmp_path, tiny_marker)
    assert both(small_slide, tmp_path, tiny_marker)[0].status == "up-to-date"
    (tmp_path / lost).unlink()
    (kept,) = tmp_path.iterdir()
    stamp = kept.stat().st_mtime_ns
    result, again = both(small_slide, tmp_path, tiny_marker)
    assert (result.status, worst(again, first), kept.stat().st_mtime_ns) == ("done", 0, stamp)


def test_a_map_replaces_nothing(tiny, tiny_marker, small_slide, tmp_path):
    out, other = tmp_path / "v.tif", write_tiff(tmp_path / "other.tif", tissue(64, 64))
    for path, error, cause in (
        (tmp_path / "V.TIF", UsageError, "take the place"),
        (tmp_path / "v.tif.preview.png", UsageError, "take the place"),
        (small_slide, OutputError, "change the input"),
        (other, OutputError, "already exists"),
    ):
        with pytest.raises(error, match=cause):
            run_infer(small_slide, out, tiny_marker, marker_map=path)
    with pytest.raises(UsageError, match="marker family"):
        run_infer(small_slide, out, tiny["fixed"], marker_map=tmp_path / "m.tif")
    with pytest.raises(UsageError, match="stored statistics"):
        run_infer(small_slide, out, tiny_marker, statistics="local")
    assert list(tmp_path.iterdir()) == [other]


def test_a_cohorts_areas_agree_with_its_maps(tmp_path):
    for seed in (0, 1):
        virtstain.write_sample(tmp_path / f"in/{seed}.tif", virtstain.Specimen(900, 700, seed=seed))
    options = InferOptions(marker_map=tmp_path / "maps", device="cpu")
    for record in virtstain.infer_cohort(tmp_path / "in", tmp_path / "out", options).slides:
        marked = (load(tmp_path / "maps" / record.output) > 127).sum() * 1.05**2 / 1e6
        assert record.areas.positive_mm2["DAB"] == pytest.approx(marked, rel=0.05)
    again = virtstain.infer_cohort([tmp_path / "in", tmp_path / "maps"], tmp_path / "out", options)
    assert [record.status for record in again.slides] == ["up-to-date"] * 2
    for path, cause in ((tmp_path / "m.tif", "need a folder"), (tmp_path / "out", "same folder")):
        done = run("infer", tmp_path / "in", "--out", tmp_path / "out", "--marker-map", path)
        assert (done.exit_code, cause in done.stderr) == (2, True)


def test_one_slide_takes_a_folder_for_its_map(tiny_marker, small_slide, tmp_path):
    assert (
        run_infer(small_slide, tmp_path / "v.tif", tiny_marker, marker_map=tmp_path / "maps").marker_map
        == tmp_path / "maps/small.ome.tiff"
    )
