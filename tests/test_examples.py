import csv
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import virtstain
from tests.cohort.cohorts import slides, table
from virtstain import CohortOptions
from virtstain.slides.geojson import read_regions

EXAMPLES = Path(__file__).parent.parent / "examples"


def printed(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_example_is_run_here():
    tests = Path(__file__).read_text()
    assert [p.name for p in EXAMPLES.iterdir() if p.is_file() and f'EXAMPLES / "{p.name}"' not in tests] == []


def test_augment_and_test(offline_hub, tmp_path):
    said = printed(sys.executable, EXAMPLES / "augment_and_test.py", tmp_path, env=os.environ | offline_hub)
    assert "mutual_information=" in said
    assert len(list(tmp_path.glob("tiles-stypath/*/*.stypath-*.png"))) == 4
    assert (tmp_path / "experiment/report.html").is_file()


def test_stain_and_score(tmp_path):
    assert printed(sys.executable, EXAMPLES / "stain_and_score.py", tmp_path).startswith("CW-SSIM 0.")
    assert (tmp_path / "report/report.html").is_file()


def test_a_barely_trained_model_does_not_replace_the_built_in_one(shared, tmp_path):
    script, size = EXAMPLES / "retrain_he_ck7.py", ("--preset", "tiny", "--width", 4, "--steps", 3)
    lines = printed(sys.executable, script, shared / "data/sections", tmp_path, *size).splitlines()
    assert [line.split()[0] for line in lines] == ["built-in:", "retrained:", "Keep"]


def test_the_table_that_rebuilds_the_default_model_leaves_out_whole_collections(
    shared, tmp_path, monkeypatch
):
    """Its trainings take an hour, so only what it gives them is tested."""
    script = runpy.run_path(EXAMPLES / "rebuild_he_panck.py")
    monkeypatch.setattr(virtstain, "train", lambda pairs, **_: SimpleNamespace(model=pairs))
    rows = list(csv.DictReader(script["train"](shared / "data", tmp_path, "colon", None, "new").open()))
    held = {row["collection"] for row in rows if row["split"] == "validation"}
    assert held == set(script["RUNS"]["colon"])
    assert not held & {row["collection"] for row in rows if row["split"] == "train"}
    assert not [
        row for row in rows for name in ("CMU", "node-he", "pancreas", "kidney-he") if name in row["source"]
    ]
    outlined = [Path(row["labels"]) for row in rows if row["labels"].endswith(".geojson")]
    drawn = json.loads((EXAMPLES / "he_panck_outlines.json").read_text())
    assert sum(len(read_regions(path)) for path in outlined) == len(drawn)


def test_a_job_of_the_slurm_array_stains_its_shard(tiny, tmp_path):
    slides(tmp_path / "in", *(f"{n}.tif" for n in range(16)))
    job = {
        "SLURM_ARRAY_TASK_ID": "3",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    arguments = tmp_path / "in", tmp_path / "out", "--model", tiny["fixed"]
    printed("bash", EXAMPLES / "cohort.sbatch", *arguments, env=os.environ | job)
    done = {name for name, row in table(tmp_path / "out/summary.csv").items() if row["status"] == "done"}
    assert done == {str(n) for n in range(16) if CohortOptions(shard="3/8").is_in_shard(str(n))} != set()
