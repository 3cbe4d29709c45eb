from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from tests.stypath.tiles import write_images
from virtstain import AugmentOptions, VirtstainError
from virtstain.splits import split_named
from virtstain.stypath.dataset import check_images, list_dataset, no_progress
from virtstain.stypath.images import encode
from virtstain.stypath.pairs import draw_pairs
from virtstain.stypath.samples import Sample


def described(source, **options):
    return {
        s.name: (s.label, s.group, s.split) for s in list_dataset(source, AugmentOptions(**options)).samples
    }


@pytest.mark.parametrize(
    "layout",
    [
        {"a.png": ("", "train"), "b.JPG": ("", "train")},
        {"tumour é/a.png": ("tumour é", "train"), "testis/slide 1/b.png": ("testis", "train")},
        {"images/x/a.png": ("x", "train"), "images/y/b.png": ("y", "train")},
        {"Train/x/a.png": ("x", "train"), "val/X/b.png": ("x", "validation"), "Test Set/c.png": ("", "test")},
        {"x/train/a.png": ("x", "train"), "x/test/b.png": ("x", "test"), "y/train/a.png": ("y", "train")},
        {"train/x/a.png": ("x", "train"), "train/valid/x/a.png": ("x", "validation")},
        {"train/a.png": ("", "train"), "hospital B/b.png": ("", "other")},
        {"train_20x/x/a.png": ("x", "train"), "lung_test/x/b.png": ("x", "test")},
        {"x/a.png": ("x", "train"), "holdout/x/b.png": ("x", "test")},
    ],
)
def test_classes_and_splits_come_from_folders(tmp_path, layout):
    found = described(write_images(tmp_path, layout))
    assert {name: (label, split) for name, (label, _, split) in found.items()} == layout


@pytest.mark.parametrize("name", ["testis", "valve", "pap test positive", "strain", "invalid", "devitalised"])
def test_class_names_are_not_taken_for_splits(name):
    assert split_named(name) is None


def test_stray_files_are_listed_and_hidden_ones_ignored(tmp_path):
    names = "x/a.png", "y/b.png", "overview.png", "x/._a.png", ".cache/c.png", "x/a.stypath-00001.png"
    write_images(tmp_path, names)
    (tmp_path / "x/notes.txt").write_text("hello")
    (tmp_path / "scores.csv").write_text("file,focus\nx/a.png,2\n")
    (tmp_path / "y/loop").symlink_to(tmp_path)
    dataset = list_dataset(tmp_path, AugmentOptions())
    assert [sample.name for sample in dataset.samples] == ["x/a.png", "y/b.png"]
    assert {s.name for s in dataset.skipped} == {"overview.png", "x/notes.txt", "scores.csv", names[-1]}


@pytest.mark.parametrize(
    "text",
    [
        "path,label,patient,split\nx/a.png,G3,P1,train\nx/b é.png,G3,P1,test\n",
        "\ufeffMy study\r\n\r\nFile Name;Class;Patient ID;Set\r\n"
        "x\\a.png;G3;P1;Training\r\n;;;\r\nx/b é.png;g3;p1;TEST",
        "slide\timage\tlabel\tpatient\tis_test\n1\t./x/a.png\t G3\tP1\tFalse\n2\tx/b é.png\tG3\tP1\t1\n",
        "path,label,slide,split\nx/a.png,G3,P1,train\nx/a.png,G3,P1,train\nROOT/x/b é.png,G3,P1,test\n",
    ],
)
@pytest.mark.parametrize("name", ["Labels.CSV", "metadata.csv"])
def test_tables_are_read_as_people_save_them(tmp_path, text, name):
    (tmp_path / name).write_text(text.replace("ROOT", str(tmp_path)), "utf-8")
    expected = {"x/a.png": ("G3", "P1", "train"), "x/b é.png": ("G3", "P1", "test")}
    assert described(tmp_path) == described(tmp_path / name) == expected


def test_a_split_is_known_by_its_values_and_a_patient_by_its_number(tmp_path):
    (tmp_path / "labels.csv").write_text("path,label,group,slide\na.png,1,train,007\nb.png,1.0,test,7.0")
    assert described(tmp_path) == {"a.png": ("1", "007", "train"), "b.png": ("1", "007", "test")}


def test_a_table_without_splits_takes_them_from_folders_and_never_names_a_way_out(tmp_path):
    table = tmp_path / "meta/list.csv"
    table.parent.mkdir()
    table.write_text("path,grade,who\n../all/train/a.png,3,A\n../all/val/b.png,,B\n")
    assert described(table, label_column="Grade", group_column="who") == {
        "train/a.png": ("3", "A", "train"),
        "val/b.png": ("", "B", "validation"),
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("path,grade,slide\na.png,3,1", "--label-column"),
        ("tile,label\na.png,3", "no column of images"),
        ("path,label\na.png,1\nb.png,", "line 3 has nothing under label"),
        ("path,label,patient\na.png,3,A\nb.png,3,", "line 3 has nothing under patient"),
        ("path,label,split\na.png,3,2", "Use train, validation or test"),
        ("path,label\na.png,3\n./a.png,4", "line 3 contradicts"),
        ("path,label\na,b.png,3", "more cells than the header"),
    ],
)
@pytest.mark.parametrize("name", ["labels.csv", "tiles.csv"])
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, text, words, name):
    (tmp_path / name).write_text(text)
    with pytest.raises(VirtstainError, match=words):
        described(tmp_path / name if "no column" in words else tmp_path)


def test_ambiguous_folders_are_refused(tmp_path):
    write_images(tmp_path, ["a.png", "b.png", "masks/a.png"])
    with pytest.raises(VirtstainError, match="2 loose images"):
        described(tmp_path)
    for name in "train.csv", "test.csv":
        (tmp_path / name).write_text("path,label\na.png,1")
    with pytest.raises(VirtstainError, match="several tables"):
        described(tmp_path)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=30), st.integers(1, 25), st.booleans()
)
def test_pairs_are_two_different_training_images_in_the_wanted_numbers(members, wanted, capped):
    members = [("a", True), ("b", True), *members]
    pool = [Sample(Path(), f"{n}.png", label, digest=str(n)) for n, (label, _) in enumerate(members)]
    training = [sample for sample, (_, kept) in zip(pool, members, strict=True) if kept]
    pairs, sizes = draw_pairs(pool, training, wanted, capped, 0), Counter(s.label for s in training)
    assert Counter(p.content.label for p in pairs) == {
        k: min(n, wanted) if capped else wanted for k, n in sizes.items()
    }
    assert all(p.content in training and p.style in training and p.content != p.style for p in pairs)
    assert len({pair.name for pair in pairs}) == len(pairs)
    assert set(pairs) <= set(draw_pairs(pool, training, wanted + 3, capped, 0))


@pytest.mark.parametrize(
    ("name", "text", "splits"),
    [
        ("annotations.csv", "Image Name,Label,Partition\na.png,x,train\nb.png,x,test", ["train", "test"]),
        ("labels.csv", "path,label,is_train\nimages/a.png,x,1\nimages/b.png,x,0", ["train", "other"]),
        ("labels.csv", "path,label,split\nimages/a.png,x,train\nimages/b.png,x,other", ["train", "other"]),
        ("test.csv", "path,label\nimages/b.png,x", ["test"]),
    ],
)
def test_held_out_images_are_recognised_however_a_table_says_it(tmp_path, name, text, splits):
    (write_images(tmp_path, ["images/a.png", "images/b.png"]) / name).write_text(text)
    assert [split for _, _, split in described(tmp_path).values()] == splits


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"labels.csv": "path,label\na.png,x", "folds.csv": "slide,set\ns1,test"}, "assigns splits"),
        ({"labels.csv": "path,label\na.png,#N/A"}, "label is #N/A"),
    ],
)
def test_tables_that_would_mislead_are_refused(tmp_path, tables, cause):
    for name, text in tables.items():
        (write_images(tmp_path, ["a.png"]) / name).write_text(text)
    with pytest.raises(VirtstainError, match=cause):
        described(tmp_path)


def test_a_patient_column_wins_however_it_is_titled(tmp_path):
    (write_images(tmp_path, ["a.png"]) / "labels.csv").write_text("path,label,slide,Patient No.\na.png,x,s,p")
    assert described(tmp_path)["a.png"][1] == "p"


def test_renamed_synthetic_and_16_bit_images_are_not_used(tmp_path):
    write_images(tmp_path, ["a.png"])
    (tmp_path / "b.png").write_bytes(encode(np.zeros((20, 20, 3), np.uint8), "b.stypath-00001.png"))
    tifffile.imwrite(tmp_path / "c.tif", np.full((20, 20, 3), 4000, np.uint16), photometric="rgb")
    found = check_images(list_dataset(tmp_path, AugmentOptions()), no_progress)
    assert [(s.name, s.is_failure) for s in found.skipped] == [("b.png", False), ("c.tif", True)]
