"""The page at /docs, which shows /openapi.json and lets a reader try each route. It needs no other host."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response

from app.api import console
from app.config.listen import Surface
from app.http.routing import Endpoint, RouteNotFound
from app.service.access import Access

_OWN = Path(__file__).with_name("static")
_ASSETS = {
    **{name: console.FILES / name for name in ("dom.js", "fields.js", "icon.svg", "theme.css")},
    **{name: _OWN / name for name in ("docs.css", "docs.js", "send.js")},
}


async def docs(request: Request) -> Response:
    """This description as a web page, from which each route can be tried."""
    if request.scope.get("raw_path", b"").endswith(b"/"):
        return RedirectResponse("../docs")  # Its links are relative, for proxies that add a prefix.
    return FileResponse(_OWN / "index.html", media_type="text/html", headers=console.HEADERS)


async def docs_asset(request: Request) -> Response:
    """One of that page's files."""
    if (file := _ASSETS.get(request.path_params["name"])) is None:
        raise RouteNotFound("The page has no such file")
    return FileResponse(file, media_type=console.MEDIA_TYPES[file.suffix], headers=console.HEADERS)


routes = [
    Endpoint(
        path, handler, methods=["GET"], surface=Surface.INFERENCE | Surface.MANAGEMENT, access=Access.OPEN
    )
    for path, handler in [("/docs", docs), ("/docs/assets/{name}", docs_asset)]
]
