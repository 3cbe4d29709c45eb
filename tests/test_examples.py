import subprocess
import sys
from pathlib import Path


def test_stain_and_score(tmp_path):
    script = Path(__file__).parent.parent / "examples/stain_and_score.py"
    printed = subprocess.run(
        [sys.executable, script, tmp_path], capture_output=True, text=True, check=True
    ).stdout
    assert printed.startswith("CW-SSIM 0.")
    assert (tmp_path / "report/report.html").is_file()
