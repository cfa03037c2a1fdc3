"""The console: its files, the state that it shows, and the route that its form posts to."""

import time
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response

from app.api import inference
from app.http.parameters import may_see_secrets
from app.http.responses import json_response
from app.http.routing import Endpoint, RouteNotFound, Surface, server_of
from app.metrics.model import ModelMetrics
from app.service.access import Access
from workers import __version__
from workers.pools.pool import Pool
from workers.scheduling.worker import Worker

FILES = Path(__file__).resolve().parent.parent / "console"
# Not left to `mimetypes`: it reads the host's tables, and browsers refuse a script with the wrong type.
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {"content-security-policy": POLICY, "x-content-type-options": "nosniff"}


async def page(request: Request) -> Response:
    """The console, a web page. It holds no data, so it needs no key."""
    if request.scope.get("raw_path", b"").endswith(b"/"):
        return RedirectResponse("../console")  # Its links are relative, for proxies that add a prefix.
    return FileResponse(FILES / "index.html", media_type="text/html", headers=HEADERS)


async def asset(request: Request) -> Response:
    """One of the console's files."""
    for file in FILES.iterdir():
        if file.name == request.path_params["name"] and file.suffix in MEDIA_TYPES:
            return FileResponse(file, media_type=MEDIA_TYPES[file.suffix], headers=HEADERS)
    raise RouteNotFound("The console has no such file")


async def state(request: Request) -> Response:
    """Models, workers, totals and failures, as the console shows them.

    Failures can be long, so they are given only for the version that `model` names, as `name/version`.
    """
    server = server_of(request)
    registry = server.registry
    detailed = may_see_secrets(request)
    selected = request.query_params.get("model")
    models = [
        {
            "name": model.name,
            "version": model.version,
            "default": registry.is_default(model),
            "totals": _totals(server.metrics.of(model.spec)),
            **({"failures": _failures(model.pool, detailed)} if model.spec.label == selected else {}),
            **_pool(model.pool),
        }
        for model in sorted(registry.models(), key=lambda model: model.name)
    ]
    return json_response(
        {
            "version": __version__,
            "time": time.time(),
            "draining": server.health.draining,
            "tracebacks": detailed,
            "startup_errors": registry.startup_errors,
            "models": models,
        }
    )


def _pool(pool: Pool) -> dict[str, Any]:
    return {
        "status": pool.status.name,
        "batch_size": pool.spec.batch_size,
        "max_batch_delay_ms": pool.spec.max_batch_delay_ms,
        "response_timeout": pool.spec.response_timeout_s,
        "restarts": pool.restarts,
        "queue": {"depth": len(pool.queue), "limit": pool.queue.limit},
        "workers": [_worker(worker) for worker in pool.workers],
    }


def _worker(worker: Worker) -> dict[str, Any]:
    return {
        "id": worker.id,
        "state": worker.state.name,
        "busy": worker.busy,
        "isolation": worker.placement.isolation,
        "reason": worker.placement.reason,
        "device": worker.device,
        "pid": worker.pid,
        "started_at": worker.started_at,
    }


def _failures(pool: Pool, detailed: bool) -> list[dict[str, Any]]:
    folder = f"{pool.spec.model_dir}/"  # Usually a long temporary name, which only buries the file's own.
    return [
        {
            "time": failure.time,
            "kind": failure.kind,
            "type": failure.type,
            "message": failure.message,
            "summary": failure.summary.replace(folder, ""),
            "traceback": failure.traceback.replace(folder, "") if detailed else "",
        }
        for failure in reversed(pool.failures)
    ]


def _totals(metrics: ModelMetrics) -> dict[str, Any]:
    return {
        "requests": sum(metrics.latency.counts),
        "latency_s": metrics.latency.value,
        "latency_bounds": metrics.latency.bounds,
        "latency_counts": metrics.latency.counts,
        "batches": sum(metrics.batch_size.counts),
        "batched_requests": metrics.batch_size.value,
    }


routes = [
    Endpoint(path, handler, methods=[method], surface=Surface.MANAGEMENT, access=access)
    for method, path, handler, access in [
        ("GET", "/console", page, Access.OPEN),
        ("GET", "/console/assets/{name}", asset, Access.OPEN),
        ("GET", "/console/state", state, Access.READ),
        # For the form: the inference API may be on a listener that the browser cannot reach.
        ("POST", "/console/predictions/{model_name}/{model_version}", inference.predict, Access.PREDICT),
    ]
]
