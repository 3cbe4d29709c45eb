import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.helpers import write_outlines, write_png
from virtstain import Box
from virtstain.errors import SlideError, UsageError
from virtstain.slides.labels import Frame, positive_for, read_labels

FRAME, WHOLE = Frame(203, 121, downsample=3), Box(0, 0, 203, 121)
CODES = np.random.default_rng(0).choice(np.array((0, 1, 255), np.uint8), (121, 203))


def test_a_mask_is_read_in_any_grid(tmp_path):
    labels = read_labels(write_png(tmp_path / "m.png", CODES), FRAME)
    assert np.array_equal(labels.read(WHOLE, 1), CODES)
    assert np.array_equal(labels.read(Box(2, 1, 20, 10), 3, (30, 9)), CODES[13:43:3, 37:97:3])


@pytest.mark.parametrize("form", ["rgb", "palette", "16-bit", "half", "virtual"])
def test_masks_as_programs_save_them(tmp_path, form):
    path, codes = tmp_path / "m.png", np.zeros((121, 203), np.uint8)
    codes[24:60, 48:120], codes[96:] = 1, 255
    if form == "16-bit":
        tifffile.imwrite(path := tmp_path / "m.TIF", codes.astype(np.uint16))
    elif form == "palette":
        image = Image.fromarray(codes).convert("P")
        image.putpalette([255, 255, 255, 200, 0, 0] + [0, 0, 99] * 254)
        image.save(path)
    else:
        write_png(
            path,
            {"rgb": np.dstack([codes] * 3), "half": codes[::2, ::2], "virtual": codes[1::3, 1:201:3]}[form],
        )
    assert (read_labels(path, FRAME).read(WHOLE, 1) != codes).mean() < (
        0.03 if form in ("half", "virtual") else 1e-9
    )


def test_white_is_the_marker_only_if_no_mask_has_a_one(tmp_path):
    white, coded = (write_png(tmp_path / f"{n}.png", m) for n, m in enumerate((255 * (CODES == 1), CODES)))
    drawn = write_outlines(tmp_path / "a.geojson", ("Immune cells", WHOLE))
    assert positive_for([white], [])[0] == ["255"]
    assert positive_for([white, drawn], ["immune cells"])[0] == ["immune cells", "255"]
    assert positive_for([white, coded], []) == ([], [])
    assert positive_for([white], ["1"]) == (["1"], [])
    assert np.array_equal(read_labels(white, FRAME, ["255"]).read(WHOLE, 1), CODES == 1)


def test_outlines_leave_the_rest_unknown_and_the_inner_one_counts(tmp_path):
    areas = (
        ("tumor", Box(20, 20, 30, 30)),
        ("Stroma", Box(10, 10, 100, 100)),
        ("Ignore*", Box(70, 70, 20, 20)),
        ("Region*", Box(0, 0, 200, 120)),
        (None, Box(150, 10, 20, 20)),
        ("Tumor: Negative", Box(150, 60, 20, 20)),
    )
    path = write_outlines(tmp_path / "a.geojson", *areas)
    points = [35, 60, 80, 115, 20, 70], [35, 60, 80, 130, 160, 160]
    assert read_labels(path, FRAME).read(WHOLE, 1)[points].tolist() == [1, 0, 255, 255, 255, 0]
    assert read_labels(path, FRAME, ["STROMA"]).read(WHOLE, 1)[points].tolist() == [0, 1, 255, 255, 255, 0]
    assert read_labels(path, FRAME).read(Box(1, 1, 1, 1), 10, (20, 20)).item() == 1


@pytest.mark.parametrize(
    ("kind", "positive", "code"),
    [
        (None, [], 1),
        ("Tumor: Positive", ["Tumor"], 1),
        ("Tumor: Negative", ["Tumor"], 0),
        ("3", ["3"], 1),
        ("Tumor", ["255"], 1),
    ],
)
def test_what_one_class_means(tmp_path, kind, positive, code):
    path = write_outlines(tmp_path / "a.geojson", (kind, WHOLE))
    assert (read_labels(path, FRAME, positive).read(WHOLE, 1) == code).all()


@pytest.mark.parametrize("name", ["Tumour", "2"])
def test_a_positive_that_no_file_holds_is_refused(tmp_path, name):
    paths = write_outlines(tmp_path / "a.geojson", ("Tumor", WHOLE)), write_png(tmp_path / "m.png", CODES)
    with pytest.raises(UsageError, match=f"--positive {name} is no class.*classes are: Tumor"):
        positive_for(paths, [name])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (np.full((121, 203), 255), "is empty"),
        (CODES[:, :200], "200 x 121 px, but its slide is 203 x 121"),
        (CODES.T, "121 x 203 px"),
        (np.where(CODES == 1, 2, CODES), "holds the value 2"),
        (np.dstack((CODES, CODES, 0 * CODES)), "picture in colours"),
        ((), "is empty"),
        ((("Ignore*", WHOLE),), "is empty"),
        ((("Tumor", Box(400, 300, 50, 50)),), "lies outside its slide"),
        ((("Tumor", Box(100, 60, 700, 400)),), "lies outside its slide"),
        ((("Vessel", WHOLE),), "class 'Vessel'.*--positive"),
    ],
)
def test_bad_labels_are_refused_with_their_cause(tmp_path, content, cause):
    is_mask = isinstance(content, np.ndarray)
    path = (
        write_png(tmp_path / "m.png", content)
        if is_mask
        else write_outlines(tmp_path / "m.geojson", *content)
    )
    with pytest.raises(SlideError, match=cause):
        read_labels(path, FRAME)
