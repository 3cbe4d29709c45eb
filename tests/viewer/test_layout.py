from dataclasses import replace
from itertools import permutations

import cv2
import numpy as np
import pytest
from PIL import Image

import virtstain
from tests.helpers import identity_generator, load, psnr, run_infer, save_generator, write_tiff
from tests.viewer.served import mosaic, offset, shown, start, write_virtual
from virtstain import Box
from virtstain.errors import RegistrationError, SlideError, UsageError
from virtstain.registration.frames import Frame
from virtstain.registration.storage import save_transform
from virtstain.registration.transform import Side, Transform
from virtstain.registration.warp import Scaling, Warp, lattice

REGION = Box(300, 200, 800, 600)


@pytest.fixture(scope="module")
def virtual(pair, tmp_path_factory):
    return write_virtual(tmp_path_factory.mktemp("virtual") / "v.ome.tiff", pair.he, REGION, 2)


def resampled(viewer, pane, level, where):
    """The pane's pixels at points of its group, by the place that the page is given."""
    slide = viewer.slides[pane]
    index = (where - (slide.x, slide.y)) / (slide.scale * 2**level) - 0.5
    return cv2.remap(mosaic(viewer, pane, level), index.astype(np.float32), None, cv2.INTER_CUBIC)


def save_by_hand(path, slides, labels, warps):
    """A transform between two slides at 2 µm/px, with labels in squares of 100 px."""
    with virtstain.open_slide(slides[0]) as fixed, virtstain.open_slide(slides[1]) as moving:
        frames = Frame.of(fixed, 2), Frame.of(moving, 2)
    sides = [Side(frame, own, Scaling(scale=100)) for frame, own in zip(frames, labels, strict=True)]
    save_transform(path, Transform(*sides, tuple(warps), (9.0,) * len(warps)))
    return path


def test_roles_come_from_the_records_in_any_order(pair, virtual):
    for order in list(permutations((pair.he, virtual, pair.ihc)))[::2]:
        source, stain, real = slides = shown(*order)
        assert [(s.name, s.role, s.group) for s in slides] == [
            ("he.tif", "source", 0),
            ("v.ome.tiff", "virtual", 0),
            ("ihc.tif", "real", 1),
        ]
        assert [s.synthetic for s in slides] == [None, "CK7 by m. A test. Not for diagnosis.", None]
        assert (source.mpp, stain.mpp, real.mpp) == (2, 4, 2)
        assert source.warnings == stain.warnings == ()
        assert "Not aligned with he.tif" in real.warnings[0]


def test_without_a_stain_roles_are_only_those_that_were_said(pair):
    assert [s.role for s in shown(pair.he, pair.ihc)] == ["slide", "slide"]
    assert [(s.name, s.role) for s in shown(pair.he, real=pair.ihc)] == [
        ("he.tif", "source"),
        ("ihc.tif", "real"),
    ]


def test_a_stained_region_at_another_pixel_size_lies_on_its_source(pair, tmp_path):
    model = save_generator(tmp_path / "m", identity_generator(), mpp=3.1)
    out = run_infer(
        pair.he, tmp_path / "v.ome.tiff", model, region=Box(333, 217, 700, 500), mask=False
    ).output
    where = lattice((400.5, 300.5), 1, (300, 500))
    with start(out, pair.he) as viewer:
        assert viewer.slides[1].scale == pytest.approx(1.55, abs=0.02)
        assert offset(load(pair.he)[300:600, 400:900], resampled(viewer, 1, 0, where)) < 0.2


def test_virtual_slides_lie_on_one_another_without_their_source_and_keep_distinct_names(
    pair, virtual, tmp_path
):
    other = write_virtual(tmp_path / "v.ome.tiff", pair.he, Box(500, 300, 200, 100))
    first, second = shown(virtual, other)
    assert (second.group, second.x, second.y, second.scale) == (0, 100, 50, 0.5)
    assert [first.name, second.name] == [str(p.relative_to(p.parents[1])) for p in (virtual, other)]


@pytest.mark.parametrize("made", ["real fixed", "real moving", "against the virtual slide", "no source"])
def test_a_transform_lays_the_real_section_on_the_source(pair, virtual, tmp_path, made):
    file = tmp_path / "t.json"
    if made == "real moving":
        virtstain.register(pair.he, pair.ihc, file)
    elif made == "against the virtual slide":
        with virtstain.open_slide(pair.ihc) as real, virtstain.open_slide(virtual) as stain:
            save_transform(file, pair.transform.for_slides(real, stain))
    else:
        file = pair.file
    truth = replace(pair.specimen, rotation=0, bend=0).render(Box(450, 350, 500, 300), "ihc")
    where = lattice((450.5, 350.5), 1, (300, 500))
    if made == "no source":
        where = (where - (REGION.x, REGION.y)) / 2
    source = None if made == "no source" else pair.he
    with start(pair.ihc, virtual, source=source, transform=file) as viewer:
        real = viewer.slides[-1]
        assert (real.role, real.group, real.warnings) == ("real", 0, ())
        assert real.mpp == pytest.approx(2, rel=0.03)
        assert real.width * real.mpp == pytest.approx(1600 if "against" in made else 2800, abs=2)
        for level in (0, 1):
            assert offset(truth, resampled(viewer, len(viewer.slides) - 1, level, where)) < 2


@pytest.mark.parametrize("real_is_fixed", [False, True])
def test_each_fragment_moves_on_its_own(pair, tmp_path, real_is_fixed):
    pixels = load(pair.he)[300:700, 300:1100]
    slides = (
        write_tiff(tmp_path / "a.tif", pixels, 2),
        write_tiff(tmp_path / "b.tif", np.roll(pixels, 400, 1), 2),
    )
    halves = np.array([[1] * 4 + [2] * 4] * 4, np.uint8)
    warps = [Warp(np.array([[1.0, 0, shift], [0, 1, 0]])) for shift in (400, -400)]
    order = slides[::-1] if real_is_fixed else slides
    file = save_by_hand(tmp_path / "t.json", order, (halves, 3 - halves), warps)
    with start(source=slides[0], real=slides[1], transform=file) as viewer:
        for level in (0, 1):
            assert psnr(mosaic(viewer, 1, level), mosaic(viewer, 0, level)) > 45


def test_a_slide_that_register_warped_needs_no_transform(pair, virtual, tmp_path):
    options = virtstain.RegisterOptions(transform=pair.file, warped=tmp_path / "w.tif")
    virtstain.register(pair.ihc, virtual, options=options)
    stain, real = shown(pair.ihc, tmp_path / "w.tif")
    assert (stain.role, real.role, real.group, real.x, real.scale) == ("virtual", "real", 0, 0, 1)
    assert "CK7 by m" in stain.synthetic


def test_a_transform_for_other_slides_is_refused(pair, virtual, small_slide):
    for slides in ([pair.he, small_slide], [small_slide, pair.ihc], [pair.he, virtual]):
        with pytest.raises(RegistrationError, match=r"transform\.json aligns none of these slides"):
            start(*slides, transform=pair.file)


def test_another_programs_stain_is_labelled_and_placed_by_its_size(pair, tmp_path):
    Image.fromarray(load(pair.he)).reduce(4).save(whole := tmp_path / "whole.png")
    Image.fromarray(load(pair.he)[:100, :400]).save(part := tmp_path / "part.png")
    source, placed, apart = shown(pair.he, virtual=[whole, part])
    assert (source.role, placed.group, placed.scale, placed.mpp) == ("source", 0, 4, 8)
    assert "size alone" in placed.warnings[0]
    assert (apart.group, apart.mpp) == (1, None)
    assert "Not aligned" in apart.warnings[0]
    assert "records no pixel size. Pass --virtual-mpp" in apart.warnings[1]
    assert placed.synthetic == apart.synthetic == "Virtual stain by an unknown model. Not for diagnosis."


def test_a_source_that_the_record_does_not_name_is_doubted(pair, virtual, small_slide, tmp_path):
    copy = write_tiff(tmp_path / "copy.tif", load(pair.he), 2, compression=None)
    _, stain = shown(virtual, source=copy)
    assert (stain.group, stain.x, stain.y, stain.scale) == (0, 300, 200, 2)
    assert "size alone" in stain.warnings[0]
    _, stain = shown(virtual, source=small_slide)
    assert stain.group == 1
    assert "comes from another scan" in stain.warnings[0]


def test_pixel_sizes_are_given_else_taken_from_the_stains_record(pair, virtual, tmp_path):
    Image.fromarray(load(pair.he)[:200, :300]).save(bare := tmp_path / "bare.png")
    assert [(s.role, s.mpp) for s in shown(bare)] == [("slide", None)]
    assert [s.mpp for s in shown(bare, write_virtual(tmp_path / "v.tif", bare))] == [2, 2]
    assert [s.mpp for s in shown(virtual, bare, slide_mpp=0.5)] == [4, 0.5]
    source, stain, real = shown(pair.he, virtual, pair.ihc, source_mpp=1, real_mpp=3)
    assert (source.mpp, stain.mpp, real.mpp) == (1, 2, 3)
    assert "Its own pixel size, 4 µm, disagrees" in stain.warnings[0]


def test_generated_samples_are_labelled(tmp_path):
    (sample,) = shown(virtstain.write_sample(tmp_path / "s.tif", virtstain.Specimen(64, 64)))
    assert sample.synthetic == "sample H&E: generated, not tissue"


def test_bad_input_names_its_cause(pair, virtual, tmp_path):
    cases = [
        ((), {}, UsageError, "nothing to show"),
        ([f"{n}.svs" for n in range(9)], {}, UsageError, "at most 8 slides"),
        ([pair.he], {"source": pair.he}, UsageError, "named twice"),
        ((), {"real": virtual}, UsageError, "no real section"),
        ([pair.he], {"real_mpp": 1}, UsageError, "no slide is the real one"),
        ([virtual], {"virtual_mpp": -1}, UsageError, "microns per pixel"),
        ([pair.he], {"port": 70000}, UsageError, "--port 70000"),
        ([tmp_path / "gone.svs"], {}, SlideError, "does not exist"),
        ([pair.he, pair.ihc], {"transform": pair.he}, RegistrationError, "not a valid transform"),
    ]
    for slides, options, error, words in cases:
        with pytest.raises(error, match=words):
            start(*slides, **options)
