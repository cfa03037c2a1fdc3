"""The two web pages, /console and /docs, which need no other host, and the state that the console shows."""

import contextlib
import math
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, RedirectResponse, Response

from app.api.openapi import operation_for
from app.config.address import Address
from app.config.listen import Surface
from app.failures.recorder import OVERVIEW_TIMEOUT_S, Overview
from app.failures.store import Store
from app.failures.stored import StoredFailure
from app.failures.tables import StoreError
from app.http.parameters import may_see_secrets
from app.http.responses import json_response
from app.http.routing import MethodNotAllowed, RouteNotFound, server_of, surfaces_of
from app.metrics.catalog import FINE_SECONDS
from app.registry.model import Model
from app.server import Server
from app.service.documents import WITHHELD, describe_causes, describe_warnings
from app.service.rollouts import report
from workers import __version__, clock
from workers.errors import Unavailable
from workers.failures import summarise
from workers.pools.pool import Pool
from workers.scaling.usage import usage_of
from workers.scheduling.worker import WorkerView

FILES = Path(__file__).resolve().parent.parent / "console"
_DOCS_FILES = Path(__file__).with_name("openapi") / "static"
# Not left to `mimetypes`: it reads the host's tables, and browsers refuse a script with the wrong type.
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; media-src blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
MAX_FAILURES = 10  # In each list.
CRASHES_SHOWN_S = 86_400
_CAUSE = ("kind", "type", "message", "location", "traceback", "missing_package")
HEADERS = {"content-security-policy": POLICY, "x-content-type-options": "nosniff"}


async def page(request: Request) -> Response:
    """The console, a web page. It holds no data, so it needs no key."""
    return _page(request, "console", FILES)


async def docs(request: Request) -> Response:
    """This description as a web page, from which each route can be tried."""
    return _page(request, "docs", _DOCS_FILES)


def _page(request: Request, name: str, folder: Path) -> Response:
    if request.scope["path"].endswith("/"):
        return RedirectResponse(f"../{name}")  # Its links are relative, for proxies that add a prefix.
    return FileResponse(folder / "index.html", media_type="text/html", headers=HEADERS)


def way_in(request: Request) -> Response | None:
    """For a browser that opens the server's bare address."""
    if "text/html" not in request.headers.get("accept", ""):
        return None
    if Surface.MANAGEMENT in surfaces_of(request.scope):
        return RedirectResponse(f"{quote(request.scope.get('root_path', '').rstrip('/'))}/console")
    port = Address.parse(server_of(request).settings.management_address or "").port
    where = f", port {port}" if port else ""
    return PlainTextResponse(
        f"This is relight. Its console is at /console on the management listener{where}.\n"
    )


async def root(request: Request) -> Response:
    """Sends a browser to the console."""
    if response := way_in(request):
        return response
    raise MethodNotAllowed("This path takes OPTIONS; a browser is sent to /console", ["OPTIONS"])


async def asset(request: Request) -> Response:
    """One of the page's files."""
    for file in *FILES.iterdir(), *_DOCS_FILES.iterdir():
        if file.name == request.path_params["name"] and file.suffix in MEDIA_TYPES:
            return FileResponse(file, media_type=MEDIA_TYPES[file.suffix], headers=HEADERS)
    raise RouteNotFound("The page has no such file")


async def state(request: Request) -> Response:
    """Models, workers, totals and failures, as the console shows them.

    Failures and schemas can be long, so they come only for the `name/version` that `model` gives.
    """
    server = server_of(request)
    registry = server.registry
    detailed = may_see_secrets(request)
    overview = await server.failures.overview()
    label = request.query_params.get("model")
    selected = next((model for model in registry.models() if model.spec.label == label), None)
    details = await _details(server, selected, overview, detailed) if selected else {}
    storing = {"the store of failures": overview.warning} if overview.warning else {}
    crashes = [each for each in overview.failures if each.kind in ("crash", "freeze")]
    totals, jobs = server.metrics.totals(), server.jobs.counts()
    models = [
        {
            "name": model.name,
            "version": model.version,
            "default": registry.is_default(model),
            "totals": totals[model.name, model.version],
            "streak": (streak := server.metrics.of(model.spec).streak) and asdict(streak),
            "jobs": jobs.get(model.name, {}),
            **(details if model is selected else {}),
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
            "startup_errors": describe_causes(registry.startup_errors, detailed),
            "warnings": describe_warnings(registry.warnings | storing, detailed),
            "started_at": server.failures.started_at,
            "last_end": (overview.server.get("lastEnd") or {}).get("how"),
            "crashes": [
                _failure(server, each, detailed)
                for each in crashes[:MAX_FAILURES]
                if time.time() - each.time < CRASHES_SHOWN_S
            ],
            "latency_bounds": FINE_SECONDS,
            "traffic": report.of_all(server.predictions.rollouts, secrets=detailed),
            "models": models,
        }
    )


async def _details(server: Server, model: Model, overview: Overview, detailed: bool) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    operation = operation_for(model, "model", {"responses": {}}, schemas)
    takes = operation.get("requestBody", {}).get("content", {})
    schema = {
        "takes": takes,
        "parameters": operation.get("parameters", []),
        "components": {"schemas": schemas},
    }
    failures, total = await _failures(server, model, overview)
    shown = [_failure(server, each, detailed, f"{model.spec.model_dir}/") for each in failures[:MAX_FAILURES]]
    # Its counters began when it was registered, and it may have failed to load before that was done.
    counted_from = min([model.opened_at, *(each.time for each in model.pool.failures)])
    return {
        "failures": [each for each in shown if each["time"] >= counted_from],
        "earlier_failures": [each for each in shown if each["time"] < counted_from],
        "counted_from": counted_from,
        "more_failures": total - len(shown),
        "schema": schema,
    }


def _pool(pool: Pool) -> dict[str, Any]:
    return {
        "status": pool.status.name,
        "unready_s": _since(pool.unready_since, clock.now()),
        "batch_size": pool.spec.batch_size,
        "max_batch_delay_ms": pool.spec.max_batch_delay_ms,
        "response_timeout": pool.spec.response_timeout_s,
        "restarts": pool.restarts,
        "idle_timeout": pool.spec.idle_timeout_s,
        "autoscale": pool.spec.autoscale,
        "min_workers": pool.min_workers,
        "max_workers": pool.max_workers,
        **usage_of(pool)._asdict(),
        "queue": {"depth": pool.backlog, "limit": pool.queue.limit},
        "workers": [_worker(worker) for worker in pool.all_workers],
    }


def _worker(worker: WorkerView) -> dict[str, Any]:
    return {
        "id": worker.id,
        "state": worker.state.name,
        "busy": worker.busy,
        "silent_s": _since(worker.silent_since, time.monotonic()),
        "isolation": worker.placement.isolation,
        "reason": worker.placement.reason,
        "device": worker.device,
        "pid": worker.pid,
        "started_at": worker.started_at,
    }


def _since(moment: float, now: float) -> float:
    return 0 if math.isinf(moment) else max(now - moment, 0)


async def _failures(server: Server, model: Model, overview: Overview) -> tuple[list[StoredFailure], int]:
    """The latest first, and how many there are."""
    found = [each for each in overview.failures if (each.model, each.version) == (model.name, model.version)]
    unlisted = 0
    if overview.total > len(overview.failures):  # Other models' may have pushed its own out.
        with contextlib.suppress(StoreError, Unavailable):
            query = partial(Store.search, model=model.name, version=model.version, limit=MAX_FAILURES)
            page = await server.failures.read(query, OVERVIEW_TIMEOUT_S)
            found, unlisted = page.failures, page.total - len(page.failures)
    by_id = {each.id: each for each in found}
    # The pool has its last few even if the store cannot be written, and with what they quote of a request.
    for each in model.pool.failures:
        text = {name: getattr(each, name) for name in _CAUSE}
        known = by_id.get(each.id) or StoredFailure(id=each.id, time=each.time, first_time=each.time, **text)
        by_id[each.id] = known.model_copy(update=text | {"time": max(known.time, each.time)})
    return sorted(by_id.values(), key=lambda each: -each.time), len(by_id) + unlisted


def _failure(server: Server, failure: StoredFailure, detailed: bool, folder: str = "") -> dict[str, Any]:
    """The model's folder is left out of the text. It is usually long, and buries the file's own name."""
    facts = {"id", "model", "version", "kind", "type", "time", "first_time", "count", "role", "not_kept"}
    document = failure.model_dump(include=facts) | {"request_id": next(iter(failure.request_ids), None)}
    can_replay = failure.kept or (failure.kind == "load" and failure.origin)
    if not detailed:
        hidden = {"message": "", "summary": f"{failure.type}. {WITHHELD}", "traceback": ""}
        return document | hidden | {"replay": can_replay and f"relight replay {failure.id}"}
    folder = f"{failure.origin.folder}/" if failure.origin else folder
    summary = summarise(failure.type, failure.message, failure.location, failure.missing_package)
    return document | {
        "message": failure.message,
        "summary": summary.replace(folder, ""),
        "traceback": failure.traceback.replace(folder, ""),
        "replay": can_replay and server.failures.replay_command(failure.id),
    }
