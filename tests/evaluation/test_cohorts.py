import csv
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import virtstain
from tests.helpers import tissue
from virtstain.cli.app import app
from virtstain.errors import TableError

ALIGNED = virtstain.EvalOptions(register=False)
NAMES = ["a", "b", "c é", "=d", "<i>e&\"'"]


@pytest.fixture
def tiles(tmp_path):
    """Model `good` is off by 2 px. Model `poor` is off by 30, but exact on the first tile."""
    for folder, shift in (("real", 0), ("good", 2), ("poor", 30)):
        (tmp_path / folder).mkdir()
        for n, name in enumerate(NAMES):
            x = 250 * n + (0 if (folder, n) == ("poor", 0) else shift)
            path = tmp_path / folder / (f"{name}.png" if folder == "real" else f"{name.upper()}.TIF")
            Image.fromarray(tissue(1400, 224)[:, x : x + 240]).save(path)
    return tmp_path


def table(tiles, patients="PPQRr"):
    with (tiles / "pairs.csv").open("w", newline="") as stream:
        rows = [
            (p, f"real\\{n}.png", *(f"{m}/{n.upper()}.TIF" for m in ("poor", "good")))
            for p, n in zip(patients, NAMES, strict=True)
        ]
        csv.writer(stream, delimiter=";").writerows(
            [("Study",), ("Patient ID", "Real", "Virtual poor", "virtual_good"), *rows]
        )
    return tiles / "pairs.csv"


def test_folders_are_paired_by_name(tiles):
    for stray in ("real/alone.png", "real/notes.txt", "good/._A.TIF", "good/A.TIF.preview.png"):
        (tiles / stray).touch()
    summary = virtstain.evaluate(tiles / "real", tiles / "good", options=ALIGNED).summary
    assert sorted(summary["slides"]) == sorted(summary["patients"]) == sorted(NAMES)
    assert summary["cwssim"]["mean"] > 0.95
    assert re.fullmatch(r"1 files have no partner.*alone\.png", summary["warnings"][0])


def test_models_are_compared_by_patient(tiles):
    evaluation = virtstain.evaluate_table(table(tiles), ALIGNED)
    poor, good = (np.array([f.cwssim for f in evaluation.fields if f.model == m]) for m in ("poor", "good"))
    summary, (comparison,) = evaluation.summary, evaluation.summary["comparisons"]
    assert summary["cwssim"] == pytest.approx(
        {"mean": poor.mean(), "median": np.median(poor), "std": poor.std(ddof=1)}
    )
    assert {name: group["fields"] for name, group in summary["patients"].items()} == {"P": 2, "Q": 1, "R": 2}
    assert comparison["relative_gain"] == pytest.approx(good.mean() / poor.mean() - 1)
    gains = [good[part].sum() / poor[part].sum() - 1 for part in np.s_[:2, 2:3, 3:]]
    assert (comparison["patients"], comparison["patients_improved"]) == (3, 1)
    # Drawing one of three patients thrice has a chance of 1 in 27, so the extremes are the interval's ends.
    assert comparison["interval_95"] == pytest.approx([min(gains), max(gains)])


def test_a_missing_patient_is_refused(tiles):
    with pytest.raises(TableError, match="line 4 has nothing under patient"):
        virtstain.evaluate_table(table(tiles, ["P", "", "Q", "R", "R"]), ALIGNED)


def test_the_command_goes_on_after_a_bad_case_and_writes_text_as_text(tiles):
    (tiles / "good/B.TIF").write_text("broken")
    arguments = ["eval", "--pairs", str(table(tiles)), "--no-register", "--out", str(tiles / "out"), "--json"]
    result = CliRunner().invoke(app, arguments)
    summary = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, summary["fields"], list(summary["failed"])) == (3, 4, ["b"])
    assert summary == json.loads((tiles / "out/summary.json").read_text())
    with (tiles / "out/fields.csv").open() as stream:
        assert {row["slide"] for row in csv.DictReader(stream)} == {"a", "c é", "'=d", NAMES[4]}
    page = (tiles / "out/report.html").read_text()
    assert "&lt;i&gt;e&amp;" in page
    assert "<i>" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert "--overwrite" in CliRunner().invoke(app, arguments).stderr


def test_register_then_eval_by_command(pair, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0
        return result.stdout

    found = json.loads(
        run("register", "--fixed", pair.ihc, "--moving", pair.he, "--out", tmp_path / "t.json", "--json")
    )
    assert (found["pieces"], Image.open(found["overlay"]).width) == (1, 1200)
    shown = run(
        "eval", "--real", pair.ihc, "--virtual", pair.he, "--transform", found["out"], "--out", tmp_path
    )
    assert "by chance" in shown
    assert (tmp_path / "report.html").read_text().count("<img") >= 5
    assert virtstain.load_transform(tmp_path / "transforms/1-ihc.json").evidence == (found["evidence"],)


def test_a_new_report_drops_the_old_ones_transforms_but_no_input_and_no_other_file(pair, tmp_path):
    def report(transform, *names):
        rows = "".join(
            f"{name},{pair.ihc},{shutil.copy(pair.he, tmp_path / f'{name}.tif')},{transform}\n"
            for name in names
        )
        (tmp_path / "pairs.csv").write_text(f"slide,real,virtual,transform\n{rows}")
        virtstain.save_report(virtstain.evaluate_table(tmp_path / "pairs.csv"), tmp_path / "out", True)
        return sorted(path.name for path in transforms.iterdir())

    transforms = tmp_path / "out/transforms"
    assert report(pair.file, "a", "b", "c") == ["1-a.json", "2-b.json", "3-c.json"]
    (transforms / "4-mine.json").touch()
    assert report(transforms / "3-c.json", "b") == ["1-b.json", "3-c.json", "4-mine.json"]
