"""The Prometheus endpoint."""

from starlette.requests import Request
from starlette.responses import Response

from app.config.listen import Surface
from app.http.routing import Endpoint, server_of
from app.metrics.series import CONTENT_TYPE
from app.service.access import Access


async def scrape(request: Request) -> Response:
    """Metrics in Prometheus's text format."""
    server = server_of(request)
    body = await server.metrics.scrape(server.manager, request.query_params.getlist("name[]"))
    return Response(body, media_type=CONTENT_TYPE)


routes = [Endpoint("/metrics", scrape, methods=["GET"], surface=Surface.METRICS, access=Access.METRICS)]
