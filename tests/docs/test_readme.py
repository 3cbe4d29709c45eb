"""The README's commands run as they are written, one after another, in an empty folder."""

import json
import os
import shlex
import signal
import subprocess
import tomllib
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tests.docs.pages import README, ROOT, shell_commands, tokens
from tests.helpers import COMMAND, cli, tissue, write_tiff

# They need the network, or would run this suite again. test_install.py installs the package.
NOT_RUN = {
    "python3 -m venv .venv",
    ". .venv/bin/activate",
    "pip install .",
    "pip install '.[classify]'",
    ".venv/bin/pip install -c requirements-lock.txt -e '.[test]'",
    ".venv/bin/pytest",
}
DOWNLOAD = "curl -LO https://openslide.cs.cmu.edu/download/openslide-testdata/Aperio/CMU-1-Small-Region.svs"


def view_until_ctrl_c(arguments, **options):
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal, **options
    ) as process:
        try:
            url = urlsplit(process.stdout.readline().strip())
            assert url.hostname == "127.0.0.1"
            with closing(HTTPConnection(url.netloc)) as connection:
                connection.request("GET", f"{url.path}tiles/1/0/0/0.jpg")
                assert connection.getresponse().getheader("Content-Type") == "image/jpeg"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_the_commands_run_and_give_what_the_text_says(offline_hub, tmp_path):
    assert {token.info for token in tokens(README) if token.type in ("fence", "code_block")} == {"sh"}
    options = {"cwd": tmp_path, "env": os.environ | offline_hub | {"BROWSER": "true"}}
    said, passed_over = {}, set()
    for words in shell_commands(README):
        line = shlex.join(words)
        if words[:2] == ["virtstain", "view"]:
            view_until_ctrl_c(words[1:], **options)
        elif words[0] == "virtstain":
            done = cli(*words[1:], **options)
            assert done.returncode == 0, f"{line}\n{done.stderr}"
            said[words[1], words[2]] = done.stderr
        elif line == DOWNLOAD:
            stand_in = {"mpp": None, "description": "Aperio Image Library\n|MPP = 0.499", "metadata": None}
            write_tiff(tmp_path / line.rpartition("/")[2], tissue(800, 600), **stand_in)
        else:
            assert line in NOT_RUN, f"This test does not know how to run: {line}"
            passed_over.add(line)
    assert passed_over == NOT_RUN

    assert "Checks: passed" in said["infer", "sample.ome.tiff"]
    for folder in ("virtual", "report", "experiment"):
        assert (tmp_path / "study" / folder / "report.html").is_file()
    scores = json.loads((tmp_path / "study/report/summary.json").read_text())
    assert len(scores["patients"]) == 3
    assert scores["markers"]["DAB"]["correlation"] > 0.8


def test_the_extras_that_the_install_commands_name_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = {word[2:-1] for words in shell_commands(README) for word in words if word.startswith(".[")}
    assert set() < named <= extras.keys()
