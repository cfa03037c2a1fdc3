"""Health checks and metrics. They read the server's state and never wait on a worker."""

from starlette.requests import Request
from starlette.responses import Response

from app.api import console
from app.http.responses import json_response
from app.http.routing import server_of
from app.metrics.series import CONTENT_TYPE
from app.service.rollouts import report


async def ping(request: Request) -> Response:
    """TorchServe's check: fails when a model has no worker because its last load failed."""
    return _verdict(server_of(request).health.failed_models(), "Healthy", "Unhealthy", 500)


async def livez(request: Request) -> Response:
    """Fails only when restarting the server is the remedy."""
    return _verdict(server_of(request).health.why_not_live(), "Live", "Not live", 500)


async def root(request: Request) -> Response:
    """The verdict of /livez, where KServe's clients ask for it."""
    if response := console.way_in(request):
        return response
    return _verdict(server_of(request).health.why_not_live(), "alive", "not alive", 500)


async def readyz(request: Request) -> Response:
    """Fails until the start-up models have loaded, and while a model has failed."""
    return _verdict(server_of(request).health.why_not_ready(), "Ready", "Not ready", 503)


async def scrape(request: Request) -> Response:
    """Metrics in Prometheus's text format."""
    server = server_of(request)
    more = [*server.jobs.readings(), *report.readings(server.predictions.rollouts)]
    body = await server.metrics.scrape(server.manager, request.query_params.getlist("name[]"), more)
    return Response(body, media_type=CONTENT_TYPE)


def _verdict(reasons: list[str], good: str, bad: str, status: int) -> Response:
    if reasons:
        return json_response({"status": bad, "reasons": reasons}, status)
    return json_response({"status": good})
