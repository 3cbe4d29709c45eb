import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import virtstain
from tests.helpers import damage_tile, tissue, write_tiff
from tests.training.runs import SMALL
from virtstain import Box, TrainOptions
from virtstain.errors import RegistrationError, SlideError, TableError, UsageError
from virtstain.files import write_whole
from virtstain.training import shelf as shelves
from virtstain.training.crops import Cutter, Places, find_places
from virtstain.training.dataset import two_stains
from virtstain.training.fields import held_out_fields
from virtstain.training.listing import Entry, list_both, list_slides
from virtstain.training.options import Reporter
from virtstain.training.sections import PLOT, Scan, Section
from virtstain.training.shelf import Shelf


def load(folder, source=None, target=None, pairs=None, reporter=None, **options):
    options = TrainOptions(**options)
    listing = list_both(source, target, pairs, options.aligned)
    return two_stains(listing, options, options.mpp, folder / "transforms", reporter or Reporter(None))


def held(sections):
    return sorted(s.scan.entry.path.name for s in sections if s.held.any())


def tiles(folder, names, side=64):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(list(str(folder / name).encode()))
        Image.fromarray(rng.integers(80, 200, (side, side, 3), dtype=np.uint8)).save(folder / name)
    return folder


@given(st.integers(40, 300), st.integers(40, 300), st.sampled_from([32, 36, 64, 100]), st.integers(0, 999))
def test_crops_stay_inside_and_never_touch_held_out_squares(width, height, size, seed):
    rng, bounds = np.random.default_rng(seed), Box(0, 0, width + size, height + size)
    kept, shown = (rng.random(bounds.cells(PLOT).shape) < share for share in (0.03, 0.6))
    places = Places([Section(Scan(Entry(None), 1, 0, ""), 1, 1, bounds, 1, shown, kept, kept)], size)
    for _ in range(100 * len(places.used)):
        box = places.draw(rng, 0.3).box
        assert box.clip(bounds) == box
        assert not kept[box.cells(PLOT).slices].any()


def test_a_table_names_splits_as_stypaths_do_and_a_folder_hides_system_files(tmp_path):
    (tmp_path / "t.csv").write_text("slide,split\na.tif,Training set\nb.tif,hold-out\nc.tif,\n")
    assert [entry.held_out for entry in list_slides(tmp_path / "t.csv")] == [False, True, False]
    for name in "he/a.png", "he/@eaDir/a.png/SYNOPHOTO_THUMB_XL.jpg":
        write_whole(tmp_path / name, b"")
    assert [entry.path for entry in list_slides(tmp_path / "he")] == [tmp_path / "he/a.png"]


def test_one_pair_is_split_by_region_on_both_sections(pair, pairs, tmp_path):
    data = load(tmp_path, pairs=pairs)
    (source,), (target,) = data.sources, data.targets
    assert 0.15 < source.held[source.tissue & source.trusted].mean() < 0.3
    fields, rng = held_out_fields(data.sources, 100), np.random.default_rng(0)
    inside = np.zeros(source.bounds.grow(1000).shape, bool)
    for field in fields:
        inside[field.box.within(source.bounds.grow(1000))] = True
    for section, to_he in ((source, np.asarray), (target, pair.specimen.to_he)):
        places = Places([section], 64)
        boxes = [places.draw(rng, 0).box for _ in range(3000)]
        corners = to_he([(x, y) for b in boxes for x in (b.x, b.right - 1) for y in (b.y, b.bottom - 1)])
        x, y = (corners + 1000).astype(int).T
        assert not inside[y, x].any()


def test_guides_show_the_marker_where_the_source_has_it(pair, pairs, tmp_path):
    data, rng, truths, reds = load(tmp_path, pairs=pairs), np.random.default_rng(0), [], []
    he = pair.specimen.render(pair.specimen.bounds)
    with Shelf() as shelf:
        cutter = Cutter(Places(data.sources, 64), shelf, Reporter(None))
        for seed in rng.integers(1000, size=40):
            box = cutter.places.draw(np.random.default_rng(seed), 0).box
            crop, guide = cutter.cut(np.random.default_rng(seed), 0, pool=16)
            assert (crop == he[box.slices]).all()
            trusted = guide[..., 3] > 0
            truths += list(pair.specimen.marker(box).reshape(4, 16, 4, 16).mean((1, 3))[trusted])
            reds += list((guide[..., 0].astype(int) - guide[..., 1])[trusted])
    assert len(truths) > 400
    assert np.corrcoef(truths, reds)[0, 1] > 0.95


def test_tissue_that_the_other_section_lacks_does_not_guide(pair, tmp_path):
    ihc = pair.specimen.render(pair.specimen.bounds, "ihc")
    ihc[:, 900:] = ihc[0, 0]
    write_tiff(tmp_path / "ihc.tif", ihc, 2)
    (tmp_path / "p.csv").write_text(f"source,target\n{pair.he},ihc.tif\n")
    (source,) = load(tmp_path, pairs=tmp_path / "p.csv").sources
    lost, kept = (tuple((pair.specimen.to_he([x, 550]) // PLOT).astype(int)[::-1]) for x in (1080, 600))
    assert [source.tissue[lost], source.trusted[lost], source.trusted[kept]] == [True, False, True]


def test_unrelated_pairs_are_refused(pair, tmp_path):
    other = virtstain.Specimen(1400, 1100, mpp=2, seed=5)
    write_tiff(tmp_path / "ihc.tif", other.render(other.bounds, "ihc"), 2)
    (tmp_path / "p.csv").write_text(f"source,target\n{pair.he},ihc.tif\n")
    with pytest.raises(RegistrationError, match="1 of 1 pairs"):
        load(tmp_path, pairs=tmp_path / "p.csv")


@pytest.mark.parametrize("header", ["source,target,patient", "My study\n\n Source ;TARGET;Patient ID"])
def test_a_patient_is_held_out_whole(tmp_path, header):
    tiles(tmp_path, [f"{stain} é{n}.png" for stain in "ab" for n in range(10)])
    rows = [f"a é{n}.png,b é{n}.png,{'Pp'[n % 2]}{n // 2}" for n in range(10)]
    separator = ";" if ";" in header else ","
    (tmp_path / "p.csv").write_text("\n".join((header, *rows)).replace(",", separator))
    data = load(tmp_path, pairs=tmp_path / "p.csv", aligned=True, mpp=1)
    assert data.held_out == "1 of 5 patients"
    first = int(held(data.sources)[0][3])
    assert first % 2 == 0
    assert held(data.sources + data.targets) == [f"{s} é{n}.png" for s in "ab" for n in (first, first + 1)]


@pytest.mark.parametrize(
    "name",
    [
        "case{}x_{}_512.png",
        "case_{}_x{}_y0.jpg",
        "S {}/{}.png",
        "slide{}_{}_0_HE.png",
        "slide{}_r{}c0.png",
        "S19-10{}_{}_0.png",
        "c{1}/s{0}_{1}_9_256_256.png",
        "s{}a [x={},y=0].PNG",
    ],
)
def test_tiles_are_held_out_by_their_slide(tmp_path, name):
    folders = [tiles(tmp_path / s, [name.format(n, k) for n in range(5) for k in range(4)]) for s in "ab"]
    data = load(tmp_path, *folders, mpp=1)
    for side in (data.sources, data.targets):
        kept = {s.scan.entry.path.relative_to(s.scan.entry.folder).as_posix() for s in side if s.held.all()}
        assert any(kept == {name.format(n, k) for k in range(4)} for n in range(5))


def test_a_class_or_a_large_group_is_not_held_out_whole(tmp_path):
    classes = tiles(tmp_path / "a", [f"{kind}/{n}.png" for kind in ("normal", "tumour") for n in range(10)])
    uneven = tiles(
        tmp_path / "b", [f"s{slide}_{n}_0.png" for slide, count in enumerate((3, 30)) for n in range(count)]
    )
    data = load(tmp_path, classes, uneven, mpp=1)
    assert (held(data.sources), "may adjoin" in data.held_out) == (["8.png", "8.png", "9.png", "9.png"], True)
    assert held(load(tmp_path, uneven, classes, mpp=1).sources) == [f"s0_{n}_0.png" for n in range(3)]


def test_slides_of_one_name_are_told_apart_in_any_order_and_place(tmp_path):
    tiles(tmp_path / "a", [f"case{n}/{stain}.png" for n in range(4) for stain in ("he", "ihc")])
    rows, found = [f"case{n}/he.png,case{n}/ihc.png\n" for n in range(4)], []
    for folder, order in ((tmp_path / "a", 1), (shutil.copytree(tmp_path / "a", tmp_path / "b"), -1)):
        (folder / "p.csv").write_text("source,target\n" + "".join(rows[::order]))
        found.append(load(tmp_path, pairs=folder / "p.csv", aligned=True, mpp=1))
    assert (found[0].held_out, found[0].identity) == ("1 of 4 slides", found[1].identity)


def test_cyclegan_folders_train_as_they_are(tmp_path):
    for name, count in (("trainA", 9), ("TrainB", 9), ("testA", 2), ("testB", 2)):
        tiles(tmp_path / "data" / name, [f"{n}.png" for n in range(count)])
    (tmp_path / "data/trainA/notes.txt").write_text("stray")
    (tmp_path / "data/trainA/broken.png").write_text("no image")
    shutil.copy(tmp_path / "data/testA/0.png", tmp_path / "data/trainA/copy.png")
    with pytest.raises(SlideError, match="Pass --mpp"):
        load(tmp_path, tmp_path / "data")
    data = load(tmp_path, tmp_path / "data", mpp=0.5, aligned=True)
    assert [s.scan.entry.folder.name for s in data.sources if s.held.any()] == ["testA"] * 2
    assert {entry.folder.name for entry in list_slides(tmp_path / "data")} == {"trainA", "testA"}
    assert (len(data.sources), data.pairs) == (11, 11)
    options = virtstain.TrainOptions(**vars(SMALL) | {"mpp": 0.5, "crop_size": None, "steps": 2})
    result = virtstain.train(tmp_path / "data", out=tmp_path / "m", options=options)
    card = virtstain.load_model(result.model).card
    assert (card.mpp, card.cell_px) == (0.5, 64)
    assert "broken.png" in result.warnings[0]


def test_slides_are_read_at_the_models_pixel_size(tmp_path):
    pixels = tissue(600, 400)
    write_tiff(tmp_path / "fine.tif", pixels.repeat(2, 0).repeat(2, 1), 0.5)
    data = load(tmp_path, tmp_path / "fine.tif", write_tiff(tmp_path / "b.tif", pixels[::-1], 1))
    with Shelf() as shelf:
        assert (shelf.read(data.sources[0], Box(33, 21, 64, 64)) == pixels[21:85, 33:97]).all()


def test_an_unreadable_tile_does_not_end_the_run(tmp_path, monkeypatch):
    paths = [write_tiff(tmp_path / f"{n}.tif", tissue(700 + n, 500)) for n in range(4)]
    data, reporter = load(tmp_path, paths[:3], paths[3]), Reporter(None)
    for path in paths:
        damage_tile(path, 0)
    monkeypatch.setattr(shelves, "BUDGET", 1)
    with Shelf() as shelf:
        cutter, rng = Cutter(find_places([data.sources], 64, 0)[0], shelf, reporter), np.random.default_rng(0)
        assert all(cutter.cut(rng)[0].std() > 5 for _ in range(60))
        assert len(shelf._views) == 1
    assert len(reporter.warnings) == 2


@pytest.mark.parametrize(
    ("rows", "error", "cause"),
    [
        ("source,target\n{he},{ihc}\n{he},{ihc}", TableError, "line 3 repeats"),
        ("source,target\n{he},\n,{ihc}", TableError, "no row with both"),
        ("source,target,split\n{he},{ihc},maybe", TableError, "train or validation"),
        ("source,target,holdout\n{he},{ihc},1 2 3", TableError, "X Y WIDTH HEIGHT"),
        ("source,target,holdout\n{he},{ihc},9000 0 5 5", SlideError, "lies outside"),
        ("source,target\n{he},gone.svs", SlideError, "gone.svs does not exist"),
        ("source,target,MPP (µm)\n{he},{ihc},0", UsageError, "line 2: mpp"),
        ("he,ihc\n{he},{ihc}", TableError, "source, target"),
    ],
)
def test_bad_tables_name_their_cause(pair, tmp_path, rows, error, cause):
    (tmp_path / "p.csv").write_text(rows.format(he=pair.he, ihc=pair.ihc))
    with pytest.raises(error, match=cause):
        load(tmp_path, pairs=tmp_path / "p.csv")


def test_data_that_cannot_teach_is_refused(pair, tmp_path):
    with pytest.raises(UsageError, match="both a source and a target"):
        load(tmp_path, pair.he, pair.he)
    with pytest.raises(UsageError, match="--source and --target"):
        load(tmp_path, pair.he)
    glass = write_tiff(tmp_path / "glass.tif", np.full((500, 500, 3), 245, np.uint8))
    with pytest.raises(SlideError, match=r"No 32 px crop of tissue fits in .*glass"):
        virtstain.train(glass, pair.ihc, out=tmp_path / "m", options=SMALL)
