"""An installed copy works away from the checkout. Dependencies are borrowed from this environment."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_stains_with_the_default_model(tmp_path, source):
    def run(*command, **options):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True, **options
        ).stdout

    pip, flags = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        run(*pip, "wheel", *flags, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(*pip, "install", *flags, "--target", "site", package)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    folder = run(sys.executable, "-c", "import virtstain; print(virtstain.load_model().folder)", env=env)
    assert Path(folder.strip()).is_relative_to(tmp_path / "site")
    run("site/bin/virtstain", "sample", "--out", "a.tif", "--size", "300", env=env)
    report = json.loads(run("site/bin/virtstain", "infer", "a.tif", "--out", "b.ome.tiff", "--json", env=env))
    assert (report["status"], report["model"]) == ("done", "he-panck")


def test_the_lock_file_pins_every_requirement_and_the_package_has_only_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements-lock.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    for text in chain(project["dependencies"], *project["optional-dependencies"].values()):
        wanted = Requirement(text)
        assert {bound.operator for bound in wanted.specifier} <= {">="}
        versions = [bound.version for pin in pins if pin.name == wanted.name for bound in pin.specifier]
        assert versions or wanted.name == "virtstain", f"Run .ci/lock: {text} is not locked"
        assert all(version in wanted.specifier for version in versions), f"Run .ci/lock for {text}"
