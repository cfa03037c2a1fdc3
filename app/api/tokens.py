"""Renewing TorchServe's tokens."""

from starlette.requests import Request
from starlette.responses import Response

from app.http.routing import Endpoint, Surface, server_of
from app.service.access import Access


async def renew_token(request: Request) -> Response:
    """Replace the inference or management key in key_file.json. Needs the API key."""
    # On the event loop, so that two renewals cannot cross; the file is a few hundred bytes.
    server_of(request).keys.renew(request.query_params.get("type", ""))
    return Response()


routes = [Endpoint("/token", renew_token, methods=["GET"], surface=Surface.MANAGEMENT, access=Access.TOKEN)]
