import hashlib
import json
import queue
import signal
import socket
import subprocess
import sys
import webbrowser
from importlib.resources import files
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

from tests.viewer.served import get, start, tile
from virtstain.cli.app import app
from virtstain.viewer.server import listen

TILE = "tiles/0/0/0/0.jpg"


@pytest.fixture(scope="module")
def viewer(small_slide):
    with start(small_slide) as started:
        yield started


def test_it_listens_on_loopback_only():
    with listen(0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize("path", ["", TILE, "damaged.json", "viewer.js"])
def test_everything_needs_the_token_and_a_local_host_name(viewer, path):
    token = urlsplit(viewer.url).path.strip("/")
    assert len(token) >= 32
    for host in (f"127.0.0.1:{viewer.port}", "localhost:9000"):
        reply = get(viewer, path, Host=host)
        assert (reply.status, reply.headers["Cache-Control"]) == (200, "no-store")
    for host in ("example.test", "localhost.example.test"):
        assert get(viewer, path, Host=host).status == 400
    for wrong in (token[:-1], token + "a", "%C3%A9"):
        assert get(viewer, f"/{wrong}/{path}").status == 403
    assert get(viewer, f"/{path}").status in (307, 404)
    assert get(viewer, path, "POST").status == 405


def test_nothing_else_is_served(viewer, small_slide):
    beyond = ("1/0/0/0", "0/2/0/0", "0/0/2/0", "0/0/0/2", "0/-1/0/0", f"0/{10**30}/0/0", f"0/0/{10**30}/0")
    paths = ("small.tiff", f".{small_slide}", "app.py", "../app.py", "..%2Fapp.py", "static/viewer.js")
    for path in (*paths, *(f"tiles/{place}.jpg" for place in beyond)):
        assert get(viewer, path).status == 404, path


def test_the_vendored_script_is_the_one_that_its_note_names(viewer):
    note = (files("virtstain.viewer") / "vendor/openseadragon/README.md").read_text()
    script = get(viewer, "openseadragon.min.js").body
    assert hashlib.sha256(script).hexdigest() in note
    assert script.split()[2].decode() in note.splitlines()[0]


def test_the_browser_is_given_an_address_that_works_once(small_slide, viewer, monkeypatch):
    opened = queue.Queue()
    monkeypatch.setattr(webbrowser, "open", opened.put)
    monkeypatch.setenv("DISPLAY", ":0")
    with start(small_slide, browser=True) as second:
        ticket, page = urlsplit(opened.get(timeout=60)).path, urlsplit(second.url).path
        assert page not in ticket
        assert page != urlsplit(viewer.url).path
        assert get(second, ticket[:-1]).status == 403
        assert get(second, ticket).headers["Location"] == page
        assert get(second, ticket).status == 403
    assert get(viewer, "/open/None").status == 403


def test_a_port_is_taken_refused_while_busy_and_given_back(small_slide):
    with start(small_slide) as first:
        assert get(first).status == 200
        result = CliRunner().invoke(
            app, ["view", str(small_slide), "--port", str(first.port), "--no-browser"]
        )
        assert (result.exit_code, result.stdout) == (1, "")
        assert f"Port {first.port} cannot be used" in result.stderr
    with start(small_slide, port=first.port) as second:
        assert second.url.startswith(f"http://127.0.0.1:{first.port}/")
        assert get(second).status == 200


def test_the_command_serves_without_torch_and_ends_on_ctrl_c(pair, tmp_path):
    # A job in the background inherits an ignored SIGINT.
    main = "from signal import *; signal(SIGINT, default_int_handler); import virtstain.__main__"
    arguments = "view", "--source", pair.he, pair.ihc, "--transform", pair.file, "--no-browser", "--json"
    command = [sys.executable, "-X", "importtime", "-c", main, *arguments]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            viewer = SimpleNamespace(**json.loads(process.stdout.readline()))
            assert [(slide["role"], slide["group"]) for slide in viewer.slides] == [
                ("source", 0),
                ("real", 0),
            ]
            assert tile(viewer, 1, 0, 1, 1).std() > 10
            with socket.create_connection(("127.0.0.1", viewer.port)):  # a browser keeps some open
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == 130
        finally:
            process.kill()
    messages = (tmp_path / "log").read_text()
    assert "The viewer has stopped." in messages
    assert "starlette" in messages
    assert "torch" not in messages
    assert "Traceback" not in messages
