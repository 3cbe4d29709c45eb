"""What the viewer answers. Nothing in a request is ever used as a file's path."""

import secrets
from concurrent.futures import CancelledError
from importlib.resources import files

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from virtstain.slides.encoding import picture_bytes
from virtstain.viewer.tiles import Tiles

_ASSETS = {
    "viewer.css": ("static", "text/css"),
    "viewer.js": ("static", "text/javascript"),
    "pane.js": ("static", "text/javascript"),
    "openseadragon.min.js": ("vendor/openseadragon", "text/javascript"),
}
_HEADERS = {
    # OpenSeadragon adds a style element of its own.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",  # keeps patients' pixels out of the browser's disk cache
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Site:
    """Everything lies under `token`. `ticket` leads there once: a browser's command line is public."""

    def __init__(self, page: bytes, panes: list[Tiles]) -> None:
        self.token = secrets.token_urlsafe(24)
        self.ticket: str | None = None
        self._panes = panes
        self._files = {"": (page, "text/html")} | {
            name: ((files(__package__) / folder / name).read_bytes(), kind)
            for name, (folder, kind) in _ASSETS.items()
        }
        # Any port, since a tunnel can change it. A page that rebinds its own name to loopback is refused.
        hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
        routes = [
            Route("/open/{ticket}", self._redeem),
            Route("/{token}/tiles/{pane:int}/{level:int}/{column:int}/{row:int}.jpg", self._tile),
            Route("/{token}/damaged.json", self._damaged),
            Route("/{token}/", self._file),
            Route("/{token}/{name}", self._file),
        ]
        self.app = Starlette(routes=routes, middleware=[hosts])

    def issue_ticket(self) -> str:
        self.ticket = secrets.token_urlsafe(24)
        return f"open/{self.ticket}"

    async def _redeem(self, request: Request) -> Response:
        _require(request.path_params["ticket"], self.ticket)
        self.ticket = None
        return RedirectResponse(f"/{self.token}/", headers=_HEADERS)

    async def _file(self, request: Request) -> Response:
        _require(request.path_params["token"], self.token)
        if (name := request.path_params.get("name", "")) not in self._files:
            raise HTTPException(404)
        content, kind = self._files[name]
        return Response(content, headers=_HEADERS, media_type=kind)

    async def _damaged(self, request: Request) -> Response:
        _require(request.path_params["token"], self.token)
        return JSONResponse([tiles.pyramid.is_damaged for tiles in self._panes], headers=_HEADERS)

    def _tile(self, request: Request) -> Response:
        """Not async, so Starlette runs it on a thread."""
        _require(request.path_params["token"], self.token)
        pane, *place = (request.path_params[key] for key in ("pane", "level", "column", "row"))
        try:
            pixels = self._panes[pane].draw(*place) if pane < len(self._panes) else None
        except CancelledError:
            raise HTTPException(503) from None
        if pixels is None:
            raise HTTPException(404)
        return Response(picture_bytes(pixels, "JPEG"), headers=_HEADERS, media_type="image/jpeg")


def _require(given: str, secret: str | None) -> None:
    if secret is None or not secrets.compare_digest(given.encode(errors="replace"), secret.encode()):
        raise HTTPException(403, "This address is wrong or used up. Open the one virtstain view printed.")
