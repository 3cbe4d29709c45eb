import json

import cv2
import numpy as np
import pytest

import virtstain
from tests.helpers import load, psnr, run_infer, write_tiff
from virtstain import Box, RegisterOptions, load_transform, open_slide
from virtstain.errors import OutputError, RegistrationError, TableError
from virtstain.registration.warp import lattice

POINTS = np.array([(500.0, 400), (820.5, 610), (700, 300)])


def reuse(pair, moving=None, **options):
    return virtstain.register(
        pair.ihc, moving or pair.he, options=RegisterOptions(transform=pair.file, **options)
    )


def test_a_stored_transform_is_the_same_and_maps_both_ways(pair):
    stored = load_transform(pair.file)
    assert stored.to_fixed(POINTS) == pytest.approx(pair.transform.to_fixed(POINTS), abs=0.01)
    assert stored.to_moving(stored.to_fixed(POINTS)) == pytest.approx(POINTS, abs=0.01)


def test_points_are_carried_with_their_other_columns(pair, tmp_path):
    (tmp_path / "in.csv").write_text("Name;Y;X\n=a;400;500\nb;610;820,5\n")
    reuse(pair, points=tmp_path / "in.csv", points_out=tmp_path / "out.csv")
    header, *rows = (line.split(",") for line in (tmp_path / "out.csv").read_text().split())
    assert (header, [row[0] for row in rows]) == (["Name", "y", "x"], ["'=a", "b"])
    moved = np.array([row[:0:-1] for row in rows], float)
    assert pair.specimen.to_he(moved) == pytest.approx(POINTS[:2], abs=5)


def test_annotations_are_carried_and_their_edges_bend(pair, tmp_path):
    ring = [*POINTS.tolist(), POINTS[0].tolist()]
    shapes = [("Polygon", [ring]), ("Point", ring[1]), ("MultiPolygon", [[ring]]), ("MultiPoint", ring)]
    features = [{"geometry": {"type": t, "coordinates": c}, "properties": {"name": "é"}} for t, c in shapes]
    (tmp_path / "in.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    reuse(pair, points=tmp_path / "in.geojson", points_out=tmp_path / "out.geojson")
    moved = json.loads((tmp_path / "out.geojson").read_text())["features"]
    (outline,), point, ((again,),), many = (feature["geometry"]["coordinates"] for feature in moved)
    assert all(feature["properties"] == {"name": "é"} for feature in moved)
    assert outline[0] == outline[-1] == many[0]
    assert (again, point, len(many)) == (outline, many[1], 4)
    assert len(outline) > 20
    assert pair.specimen.to_he(point) == pytest.approx(POINTS[1], abs=5)


def test_points_of_another_slide_are_refused(pair, tmp_path):
    (tmp_path / "in.csv").write_text("x,y\n9000,5\n")
    with pytest.raises(TableError, match="far outside"):
        reuse(pair, points=tmp_path / "in.csv", points_out=tmp_path / "out.csv")
    with pytest.raises(OutputError, match="input"):
        reuse(pair, points=tmp_path / "in.csv", points_out=tmp_path / "in.csv", overwrite=True)


def test_the_warped_slide_is_the_moving_one_in_the_fixed_frame(pair, tmp_path):
    reuse(pair, warped=tmp_path / "w.ome.tiff", compression="deflate")
    where = pair.transform.to_moving(lattice((0.5, 0.5), 1, (1100, 1400))).astype(np.float32) - 0.5
    expected, inner = cv2.remap(load(pair.he), where, None, cv2.INTER_CUBIC), np.s_[300:800, 400:1100]
    assert psnr(load(tmp_path / "w.ome.tiff")[inner], expected[inner]) > 33
    with open_slide(tmp_path / "w.ome.tiff") as warped:
        assert (warped.width, warped.height, warped.mpp, warped.provenance.synthetic) == (
            1400,
            1100,
            2,
            False,
        )


def test_a_transform_is_converted_for_a_virtual_stain_of_its_slide(pair, tiny, tmp_path):
    virtual = run_infer(pair.he, tmp_path / "v.tif", tiny["fixed"], region=Box(450, 250, 400, 400)).output
    converted = reuse(pair, virtual).transform
    assert converted.to_fixed((POINTS - (450, 250)) * 2) == pytest.approx(
        pair.transform.to_fixed(POINTS), abs=0.01
    )


def test_a_transform_is_refused_for_other_slides(pair, tmp_path):
    with pytest.raises(RegistrationError, match=r"not made with .* as its moving slide"):
        reuse(pair, write_tiff(tmp_path / "other.tif", load(pair.he)[::-1], mpp=2))
    with pytest.raises(RegistrationError, match="other way round"):
        pair.transform.for_slides(open_slide(pair.he), open_slide(pair.ihc))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.update(format_version=2), "newer virtstain"),
        (lambda file: file.pop("format"), "another kind"),
        (lambda file: file["fixed"]["labels"].update(rows=10**9), "too large"),
        (lambda file: file["fixed"]["labels"].update(rows=3), "does not fit"),
        (lambda file: file["pieces"][0].update(affine=[[0, 0, 0], [0, 0, 0]]), "folds"),
        (lambda file: file["pieces"][0]["offsets"].update(data="AAAA"), "not a valid transform"),
    ],
)
def test_a_damaged_transform_is_refused_by_cause(pair, tmp_path, damage, cause):
    file = json.loads(pair.file.read_text())
    damage(file)
    (tmp_path / "t.json").write_text(json.dumps(file))
    with pytest.raises(RegistrationError, match=cause):
        load_transform(tmp_path / "t.json")
