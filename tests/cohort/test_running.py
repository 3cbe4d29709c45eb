import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import virtstain
from tests.cohort.cohorts import run, slides, statuses, table
from tests.helpers import EXACT, cli, identity_generator, load, save_generator, stain, tissue, write_tiff
from virtstain.cohort.members import Member
from virtstain.cohort.station import Order, Station
from virtstain.errors import OutputError, SlideError, UsageError
from virtstain.files import Workspace
from virtstain.inference.run import Run
from virtstain.nets.integers import cpu_has_int8
from virtstain.slides.readers.vendor import dicom_series


def test_bad_slides_are_named_and_only_they_are_redone(tiny, long_slide, tmp_path):
    folder, out = tmp_path / "slides", tmp_path / "out"
    good, _ = slides(folder, "good.tif", "=Zoë 2.TIF")
    (folder / "truncated.tif").write_bytes(long_slide.read_bytes()[:200_000])
    (folder / "empty.svs").touch()
    (folder / "mislabelled.ndpi").write_text("a shopping list")
    (folder / "notes.docx").write_text("not a slide, and not named like one")
    write_tiff(folder / "blank.tif", np.full((300, 300, 3), 244, np.uint8))
    Image.fromarray(tissue(120, 90)).save(folder / "no size.png")
    command = "infer", folder, "--out", out, "--model", tiny["fixed"], "--device", "cpu", "--json"

    first = cli(*command)
    rows = table(out / "summary.csv")
    assert (first.returncode, json.loads(first.stdout)["counts"]) == (
        3,
        {"done": 2, "no-tissue": 1, "failed": 4},
    )
    causes = {
        "truncated": "truncated",
        "empty": "is empty",
        "mislabelled": "not a slide",
        "no size": "no pixel size",
    }
    for name, cause in causes.items():
        assert cause in rows[name]["error"].replace(f"/{name}.", "")
        assert rows[name]["error"] in first.stderr
    assert (rows["blank"]["status"], rows["blank"]["tissue_mm2"], rows["'=Zoë 2"]["status"]) == (
        "no-tissue",
        "0",
        "done",
    )

    stamps = {path: path.stat().st_mtime_ns for path in out.glob("*.ome.tiff")}
    os.utime(good, (0, 0))  # as copying would
    shutil.copy(long_slide, folder / "truncated.tif")
    for name in ("empty.svs", "mislabelled.ndpi"):
        (folder / name).unlink()
    second = cli(*command, "--fallback-mpp", 1)
    assert (second.returncode, json.loads(second.stdout)["counts"]) == (0, {"up-to-date": 3, "done": 2})
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    again = table(out / "summary.csv")
    assert (again["good"], again["blank"], len(again)) == (rows["good"], rows["blank"], 5)
    runs = [json.loads(path.read_text()) for path in (out / "records/runs").iterdir()]
    assert sorted(record["slides"]["no size"] for record in runs) == ["done", "failed"]


@pytest.mark.skipif(not cpu_has_int8(), reason="needs a CPU with AVX-512 VNNI")
def test_slides_that_share_the_cores_keep_their_own_pixels(tmp_path):
    wide = np.tile(tissue(500, 40), (1, 22, 1))
    given = [write_tiff(tmp_path / f"{n}.tif", wide[:, 100 * n :: (-1) ** n]) for n in range(4)]
    run(given, tmp_path / "out", "he-ck7-fast", precision="int8")
    for path in given:
        alone = stain(path, path.with_suffix(".png"), "he-ck7-fast", precision="int8")
        assert np.array_equal(load(tmp_path / f"out/{path.stem}.ome.tiff"), alone)


@pytest.mark.parametrize("norm", ["fixed", "instance"])
def test_each_output_is_that_of_the_slide_alone(tiny, small_slide, tmp_path, norm):
    given = [small_slide, *slides(tmp_path, "a.tif", "b.tif", "c.tif")]
    run(given, tmp_path / "out", tiny[norm])
    for path in given:
        assert (
            load(tmp_path / f"out/{path.stem}.ome.tiff")
            == stain(path, tmp_path / f"{path.stem}.png", tiny[norm])
        ).all()


def test_the_next_slide_is_prepared_while_this_one_runs(tiny, tmp_path, monkeypatch):
    both, prepare, prepared = threading.Event(), Run.prepare, []

    def count(self):
        prepare(self)
        prepared.append(self)
        if len(prepared) == 2:
            both.set()

    def wait(state):
        assert both.wait(60)

    monkeypatch.setattr(Run, "prepare", count)
    result = run(slides(tmp_path, "a.tif", "b.tif"), tmp_path / "out", tiny["fixed"], progress=wait)
    assert statuses(result) == {"a": "done", "b": "done"}
    assert prepared[0].stainer is prepared[1].stainer


def test_an_interrupted_cohort_says_what_is_left(tiny, tmp_path):
    def stop(state):
        if state.message:
            raise KeyboardInterrupt

    given = slides(tmp_path, *(f"{n}.tif" for n in range(8)))
    with pytest.raises(KeyboardInterrupt):
        run(given, tmp_path / "out", tiny["fixed"], progress=stop)
    assert [row["status"] for row in table(tmp_path / "out/summary.csv").values()] == [
        "done",
        *["pending"] * 7,
    ]
    assert not (tmp_path / "out/7.ome.tiff").exists()
    run(given, tmp_path / "out", tiny["fixed"])
    assert all(float(row["tissue_mm2"]) > 0 for row in table(tmp_path / "out/summary.csv").values())


def test_another_slide_or_model_never_passes_for_finished(tiny, tmp_path):
    given = slides(tmp_path, "a.tif", "b.tif")
    run(given, tmp_path / "out", tiny["fixed"])
    write_tiff(given[0], tissue(200, 150)[::-1])
    assert statuses(run(given, tmp_path / "out", tiny["fixed"])) == {"a": "failed", "b": "up-to-date"}
    assert all(
        "--overwrite" in slide.error for slide in run(given, tmp_path / "out", tiny["instance"]).slides
    )
    rows = table(tmp_path / "out/summary.csv")
    assert (rows["b"]["status"], rows["b"]["model"], "A later run failed" in rows["b"]["error"]) == (
        "done",
        "fixed",
        True,
    )
    run(given[0], tmp_path / "out", tiny["instance"], overwrite=True)
    assert statuses(run(given, tmp_path / "out", tiny["instance"], overwrite=True)) == {
        "a": "up-to-date",
        "b": "done",
    }
    assert [row["error"] for row in table(tmp_path / "out/summary.csv").values()] == ["", ""]
    with pytest.raises(UsageError, match="would get the output of"):
        run(slides(tmp_path / "later", "a.tif"), tmp_path / "out", tiny["instance"], overwrite=True)


def test_an_output_never_replaces_another_slide(tiny, tmp_path):
    slides(tmp_path, "1.ome.tiff", "2.ome.tiff")
    (tmp_path / "s.csv").write_text("slide,name\n1.ome.tiff,2\n2.ome.tiff,3\n")
    with pytest.raises(UsageError, match="would replace the input"):
        run(tmp_path / "s.csv", tmp_path, tiny["fixed"], overwrite=True)


def test_what_is_passed_over_is_said(tiny, tmp_path):
    slides(tmp_path / "in", "a.tif")
    Image.fromarray(tissue(90, 90)).save(tmp_path / "in/a_Label.jpg")
    (tmp_path / "in/share").symlink_to(tmp_path / "unmounted")
    result = run(tmp_path / "in", tmp_path / "out", tiny["fixed"], {"fallback_mpp": 1})
    assert statuses(result) == {"a": "done", "share": "failed"}
    assert "a_Label.jpg" in result.warnings[0]


def test_a_slide_waits_for_a_worker_that_is_letting_go(tiny, tmp_path):
    order, (slide,) = Order(tmp_path, EXACT, None), slides(tmp_path, "a.tif")
    model, member = virtstain.load_model(tiny["fixed"]), Member(slide, "a")
    with ThreadPoolExecutor(1) as pool:
        with Workspace(order.output(member)):
            patient = pool.submit(Station(model, order, patience=60).process, member)
            assert "another run" in Station(model, order).process(member).error
        assert patient.result().status == "done"


def test_jobs_that_run_at_once_leave_one_whole_summary(tiny, tmp_path):
    given = slides(tmp_path, *(f"{n}.tif" for n in range(9)))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: run(given, tmp_path / "out", tiny["fixed"], {"shard": f"{n}/3"}), range(3)))
    assert [row["status"] for row in table(tmp_path / "out/summary.csv").values()] == ["done"] * 9


@pytest.mark.parametrize("inner", ["", "virtual"])
@pytest.mark.parametrize("format_", ["ome.tiff", "png", "ome.zarr"])
def test_our_outputs_are_never_inputs(tiny, tmp_path, inner, format_):
    slides(tmp_path, "a.tif")
    virtstain.write_sample(tmp_path / "b.tiff", virtstain.Specimen(200, 150))
    for status, given in (("done", tmp_path), ("up-to-date", tmp_path), ("up-to-date", None)):
        given = given or [path for path in tmp_path.iterdir() if path.name.startswith(("a.", "b."))]
        result = run(given, tmp_path / inner, tiny["fixed"], format=format_, preview=True)
        assert statuses(result) == {"a": status, "b": status}


def test_clashes_and_mistakes_are_caught_before_any_work(tiny, tmp_path):
    slides(tmp_path / "in/one", "Café.tif")
    slides(tmp_path / "in/two", "cafe\u0301.tiff", "other.tif")
    with pytest.raises(UsageError, match="same output"):
        run(tmp_path / "in", tmp_path / "out", tiny["fixed"])
    two = tmp_path / "in/two"
    for wrong in (
        {"region": virtstain.Box(0, 0, 9, 9)},
        {"mask": two / "other.tif"},
        {"slide_mpp": 0},
        {"tile_size": 20},
    ):
        with pytest.raises(UsageError):
            run(two, tmp_path / "out", tiny["fixed"], **wrong)
    with pytest.raises(UsageError, match="needs a folder"):
        run(two, tmp_path / "out.ome.tiff", tiny["fixed"])
    (tmp_path / "none").mkdir()
    with pytest.raises(SlideError, match="no slide"):
        run(tmp_path / "none", tmp_path / "out", tiny["fixed"])
    assert not (tmp_path / "out").exists()
    (tmp_path / "none/summary.csv").write_text("the user's own")
    with pytest.raises(OutputError, match="already exists"):
        run(two, tmp_path / "none", tiny["fixed"])


@pytest.mark.parametrize(
    "text",
    [
        "slide,mpp,name,patient\nx/a.tif,0.5,,P1\ny/a.tif,,b,P2",
        "Study\n\nSlide;Pixel size (µm);Name;Patient ID\nx\\a.tif;0,5;;P1\n;;;\ny/a.tif;;b;P2",
    ],
)
def test_a_table_gives_pixel_sizes_names_and_patients(tiny, tmp_path, text):
    for folder in "xy":
        slides(tmp_path / folder, "a.tif")
    (tmp_path / "slides.csv").write_text(text)
    rows = table(run(tmp_path / "slides.csv", tmp_path / "out", tiny["fixed"]).summary)
    assert {name: row["patient"] for name, row in rows.items()} == {"a": "P1", "b": "P2"}
    assert [load(tmp_path / f"out/{name}.ome.tiff").shape[1] for name in "ab"] == [100, 200]


def test_a_dicom_series_or_an_mrxs_set_is_one_slide(shared, tiny, tmp_path):
    for folder in ("in/case 7", "in/set"):
        (tmp_path / folder).mkdir(parents=True)
    source = shared / "data/slides/sm_image.dcm"
    series = dicom_series(source).encode()
    for name in ("set.mrxs", "set/Slidedat.ini", "set/Data0000.dat"):
        (tmp_path / "in" / name).write_text("damaged")
    # The first series' number is the start of the second's.
    for name in ("1.dcm", "2.dcm"):
        (tmp_path / "in/case 7" / name).write_bytes(source.read_bytes().replace(series, series[:-1] + b"\0"))
    first = statuses(run(tmp_path / "in", tmp_path / "out", tiny["fixed"], mask=False))
    assert first == {"case 7-1": "done", "set": "failed"}
    shutil.copy(source, tmp_path / "in/case 7/IM3")
    second = statuses(run(tmp_path / "in/case 7", tmp_path / "out", tiny["fixed"], mask=False))
    assert second == {"case 7-1": "up-to-date", "case 7-IM3": "done"}
    named = tmp_path / "in/case 7/2.dcm"
    assert statuses(run(named, tmp_path / "out", tiny["fixed"], mask=False)) == {"case 7-1": "up-to-date"}


@pytest.mark.parametrize("numbers", [range(3), range(1, 4)])
def test_shards_cover_each_slide_once_while_slides_are_added(tiny, tmp_path, numbers):
    names, done = [f"{n}.tif" for n in range(12)], []
    for count, number in zip((8, 10, 12, 12, 12, 12), [*numbers, *numbers], strict=True):
        slides(tmp_path / "in", *names[:count])
        result = run(tmp_path / "in", tmp_path / "out", tiny["fixed"], {"shard": f"{number}/3"})
        done += [(slide.name, slide.status, number) for slide in result.slides]
    assert sorted(f"{name}.tif" for name, status, _ in done if status == "done") == sorted(names)
    assert len({(name, number) for name, _, number in done}) == 12
    assert [row["status"] for row in table(result.summary).values()] == ["done"] * 12
    assert len(list((tmp_path / "out/records/runs").iterdir())) == 6


@pytest.mark.parametrize("shard", ["4/3", "1/0", "0/0", "1", "a/b", "-1/3"])
def test_a_wrong_shard_is_refused(shard):
    with pytest.raises(UsageError, match="I/N"):
        virtstain.CohortOptions(shard=shard)


def test_marker_area_is_reported_by_slide_and_region(tmp_path):
    generator = identity_generator()
    generator.head.weight *= 1.5
    generator.head.bias *= 1.5
    model, pixels = save_generator(tmp_path / "m", generator), np.full((1200, 9000, 3), 250, np.uint8)
    pixels[200:1000, 200:8600], pixels[200:1000, 7400:8600] = (170, 175, 205), (150, 100, 70)
    slide = write_tiff(tmp_path / "s.tif", pixels, mpp=0.5)
    (tmp_path / "areas").mkdir()

    def feature(left, right, *holes, **properties):
        rings = [[[a, t], [b, t], [b, u], [a, u], [a, t]] for a, b, t, u in ((left, right, 0, 1200), *holes)]
        return {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": rings},
            "properties": properties,
        }

    features = [
        feature(7000, 9000, name="=edge", classification={"name": "Tumor"}),
        feature(1000, 3000, (1500, 2500, 200, 600)),
    ]
    turns = np.linspace(0, 2 * np.pi, 60)
    features.append(
        {
            "type": "Polygon",
            "coordinates": [(np.c_[np.cos(turns), np.sin(turns)] * 50 + (4003, 605)).tolist()],
        }
    )
    (tmp_path / "areas/S.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    options = {"region": virtstain.Box(104, 56, 9000, 1200)}
    whole = table(run(slide, tmp_path / "out", model, **options).summary)["s"]
    assert float(whole["tissue_mm2"]) == pytest.approx(4.2 * 0.4, rel=0.02)
    assert float(whole["dab_positive_share"]) == pytest.approx(1 / 7, rel=0.03)
    result = run(slide, tmp_path / "out", model, {"annotations": tmp_path / "areas"}, **options)
    assert statuses(result) == {"s": "up-to-date"}
    run(slide, tmp_path / "out", model, **options)
    edge, holed, disc = table(tmp_path / "out/regions.csv", "region").values()
    assert float(disc["tissue_mm2"]) == pytest.approx(np.pi * 0.025**2, rel=0.06)
    assert (edge["region"], edge["class"], holed["region"]) == ("'=edge", "Tumor", "2")
    assert float(edge["dab_positive_share"]) == pytest.approx(0.75, rel=0.02)
    assert (float(holed["tissue_mm2"]), holed["dab_positive_mm2"]) == (pytest.approx(0.3, rel=0.03), "0")


def test_tissue_is_counted_in_the_source_and_inside_a_given_mask(tmp_path):
    generator = identity_generator()
    generator.head.bias += 9
    model, mask = save_generator(tmp_path / "white", generator), np.zeros((32, 64), np.uint8)
    mask[:, 16:32] = 255
    Image.fromarray(mask).save(tmp_path / "mask.png")
    slide = write_tiff(tmp_path / "s.tif", tissue(1024, 512))
    for out, options, share in (("a", {}, 1), ("b", {"mask": tmp_path / "mask.png"}, 0.25)):
        (record,) = run(slide, tmp_path / out, model, **options).slides
        assert record.areas.tissue_mm2 == pytest.approx(share * 1.024 * 0.512, rel=0.02)


def test_a_dry_run_foretells_the_run_and_writes_nothing(tiny, small_slide, long_slide, tmp_path):
    (tmp_path / "empty.svs").touch()
    given, out = [small_slide, long_slide, tmp_path / "empty.svs"], tmp_path / "out"
    plan = virtstain.plan_cohort(given, out, EXACT, model=tiny["fixed"])
    assert not out.exists()
    assert [slide.status for slide in plan.slides] == ["failed", "to-do", "to-do"]
    assert plan.slides[1].tissue_mm2 == pytest.approx(8.301 * 0.203, rel=0.03)
    assert [p.pixels for p in plan.slides] == [
        s.stained_pixels for s in run(given, out, tiny["fixed"]).slides
    ]
    assert 0.5 < plan.bytes / sum(path.stat().st_size for path in out.glob("*.tiff")) < 2
    assert (
        virtstain.plan_cohort(small_slide, small_slide.with_name("v.tiff"), EXACT, model=tiny["fixed"])
        .slides[0]
        .status
        == "to-do"
    )
    shown = cli(
        "infer", *given, "--out", out, "--model", tiny["fixed"], "--compression", "deflate", "--dry-run"
    )
    assert (shown.returncode, shown.stdout.count("up-to-date")) == (3, 2)
