"""An installed copy works away from the checkout. Dependencies are borrowed from this environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
    assert (report["status"], report["model"]) == ("done", "he-ck7")
