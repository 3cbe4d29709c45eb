"""Pages in headless Chromium. A conftest.py that imports `chromium` and `tab` offers them as fixtures."""

import io
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from PIL import Image

AWKWARD = "é \"q\" 'ü' <img src=x onerror=alert(1)> &amp;"
"""For file names. If a page took it for markup, `Tab.problems` would show a request or a dialog."""

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")


@dataclass
class Tab:
    page: Any
    """Playwright's."""
    problems: list[str] = field(default_factory=list)
    """Console errors, exceptions, dialogs, and requests beyond the page's address. Any left fail the test."""
    address: str = ""

    def __post_init__(self):
        self.page.on("console", lambda line: line.type == "error" and self.problems.append(line.text))
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.problems.append(dialog.message), dialog.dismiss()))
        self.page.on("request", self._check)

    def open(self, target):
        """Load a file or an address, and give the page."""
        self.address = target.resolve().as_uri() if isinstance(target, Path) else target
        self.page.goto(self.address)
        return self.page

    def pixels(self):
        """What the user sees, as RGB."""
        return np.asarray(Image.open(io.BytesIO(self.page.screenshot())).convert("RGB"))

    def _check(self, request):
        if not request.url.startswith((self.address, "data:")):
            self.problems.append(f"request for {request.url}")


@pytest.fixture(scope="module")
def chromium():
    """For one module: while Playwright runs, the main thread can start no other event loop."""
    program = os.environ.get("VIRTSTAIN_TEST_CHROMIUM") or next(
        filter(None, map(shutil.which, _PROGRAMS)), None
    )
    if program is None:
        pytest.skip("Chromium is not on PATH, and VIRTSTAIN_TEST_CHROMIUM does not name it")
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    with api.sync_playwright() as playwright:
        # No name resolves, so nothing can leave the machine.
        flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def tab(chromium):
    with chromium.new_context(viewport={"width": 1206, "height": 640}) as context:
        opened = Tab(context.new_page())
        yield opened
        assert opened.problems == []
