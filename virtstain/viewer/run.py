"""Starting and stopping a viewer."""

import os
import sys
import threading
import warnings
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from virtstain.files import StrPath, as_paths
from virtstain.registration.storage import load_transform
from virtstain.viewer.app import Site
from virtstain.viewer.layout import lay_out
from virtstain.viewer.options import ViewOptions
from virtstain.viewer.page import Shown, describe, draw_page
from virtstain.viewer.roles import open_members
from virtstain.viewer.server import HOST, Server, listen
from virtstain.viewer.tiles import Tiles


@dataclass(frozen=True)
class Viewer:
    """Use it as a context manager, or `close` it."""

    url: str
    """Whoever has it, on this machine, can see the slides."""
    port: int
    slides: list[Shown]
    _server: Server = field(repr=False)
    _resources: ExitStack = field(repr=False)

    def wait(self) -> None:
        """Block until Ctrl-C, or until another thread closes the viewer."""
        self._server.wait()

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> "Viewer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def view(
    slides: StrPath | Sequence[StrPath] = (),
    options: ViewOptions | None = None,
    *,
    warn: Callable[[str], None] = warnings.warn,
) -> Viewer:
    """Serve `slides`, and those that `options` names, to a browser on this machine. Returns at once.

    `warn` is told, from another thread, when a slide turns out to be damaged.
    """
    options = options or ViewOptions()
    with ExitStack() as resources:
        listener = resources.enter_context(listen(options.port))
        port = listener.getsockname()[1]
        members = open_members(slides, options, resources)
        groups = lay_out(members, {file: load_transform(file) for file in as_paths(options.transform)})
        panes, shown = [pane for group in groups for pane in group.panes], describe(groups)
        tiles = [Tiles(pane, warn) for pane in panes]
        site = Site(draw_page(panes, shown), tiles)
        server = resources.enter_context(closing(Server(site.app, listener)))
        for each in tiles:  # closed before the server, which would wait for their work
            resources.callback(each.pyramid.close)
        root = f"http://{HOST}:{port}/"
        if options.browser and _has_screen():
            # Some browsers' commands return only when their window is closed.
            threading.Thread(target=webbrowser.open, args=(root + site.issue_ticket(),), daemon=True).start()
        return Viewer(f"{root}{site.token}/", port, shown, server, resources.pop_all())


def _has_screen() -> bool:
    """Without one, `webbrowser` would give the terminal to a text browser."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
