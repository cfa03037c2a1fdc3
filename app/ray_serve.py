"""The same app as Ray Serve replicas: `serve run app.ray_serve:build config=config.toml`."""

import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt
from ray import serve
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from app.api.table import ROUTES
from app.config.listen import own_addresses
from app.config.load import load_settings
from app.config.settings import Settings, SettingsError
from app.http.routing import Endpoint
from app.main import create_app
from app.server import Server
from app.service.access import Access
from app.service.health import is_healthy
from workers.errors import ServingError
from workers.failures import LoadFailed

log = logging.getLogger("relight.config")

_LISTENERS = ("management_address", "metrics_address", "grpc_inference_address", "grpc_management_address")
_JOBS_NEED_A_DATABASE = (
    "Ray's replicas take jobs only if they share them: set job_database to PostgreSQL's URL"
)


class Arguments(BaseModel):
    """What `serve run` takes as `key=value`."""

    model_config = ConfigDict(extra="forbid")

    config: Path | None = None
    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt = 8
    # Ray's own defaults, 2 and 5, would leave a replica too few requests to batch.
    target_ongoing_requests: PositiveInt = 16
    max_ongoing_requests: PositiveInt = 128
    num_cpus: NonNegativeFloat = 1
    num_gpus: NonNegativeFloat = 0


class Replica:
    """One whole server, behind Ray's proxy."""

    def __init__(self, settings: Settings, has_siblings: bool = True) -> None:
        self._has_siblings = has_siblings
        # Ray owns the ports, and a replica must be just like its siblings whenever it starts.
        alike = {**dict.fromkeys(_LISTENERS), "snapshots": False, "reload": False}
        self._private = own_addresses(settings).values()
        self._app = create_app(settings.model_copy(update=alike))
        self._app.router.routes[:] = map(_unless_it_changes_anything, ROUTES)
        self._lifespan = self._app.router.lifespan_context
        self._app.router.lifespan_context = self._loaded

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps raising here, and shows the message in `serve status`."""
        server: Server = self._app.state.server
        if reasons := server.health.why_not_live() + server.health.why_not_ready():
            raise RuntimeError("; ".join(reasons + _load_errors(server)))

    @contextlib.asynccontextmanager
    async def _loaded(self, app: Starlette) -> AsyncIterator[None]:
        """Ray sends requests as soon as start-up ends, so here it lasts until the models have loaded."""
        async with self._lifespan(app):
            server: Server = app.state.server
            for surface in self._private:  # What had a port of its own must not turn up on the public one.
                server.surfaces &= ~surface
            if self._has_siblings and not (server.settings.job_database or server.settings.job_database_file):
                server.jobs.refusal = _JOBS_NEED_A_DATABASE
            await server.registry.wait_started()
            for pool in server.manager.pools:
                with contextlib.suppress(LoadFailed):  # The first health check reports it.
                    await pool.wait_settled()
            yield


def build(arguments: Arguments) -> Any:
    """Settings are read once, here, so that a mistake starts nothing and every replica has the same."""
    settings = load_settings(arguments.config)
    if settings.authorization == "tokens":
        raise SettingsError('Each replica would issue tokens of its own; use authorization = "keys"')
    if unused := [key for key in _LISTENERS if getattr(settings, key)]:
        log.warning("Ray has the only port, so nothing is served at %s", ", ".join(unused))
    resources = arguments.model_dump(include={"num_cpus", "num_gpus"})
    if not arguments.num_gpus:  # Ray shows such a replica every GPU, including those that it gave to others.
        settings = settings.model_copy(update={"number_of_gpu": 0})
        resources["runtime_env"] = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="relight",
        autoscaling_config=arguments.model_dump(
            include={"min_replicas", "max_replicas", "target_ongoing_requests"}
        ),
        max_ongoing_requests=arguments.max_ongoing_requests,
        ray_actor_options=resources,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        logging_config={"enable_access_log": settings.access_log},
    )
    return deployment.bind(settings, arguments.max_replicas > 1)


def _unless_it_changes_anything(route: Endpoint) -> Endpoint:
    if route.access is not Access.CHANGE:
        return route
    return Endpoint(
        route.path, _refuse, methods=route.methods or (), surface=route.surface, access=Access.OPEN
    )


async def _refuse(request: Request) -> Response:
    """Refused under Ray Serve."""
    raise ServingError(
        "This call would change only one replica; edit the configuration and deploy again", status=403
    )


def _load_errors(server: Server) -> list[str]:
    failed = [(pool.spec.label, pool.load_failure) for pool in server.manager.pools if not is_healthy(pool)]
    return [
        *server.registry.startup_errors.values(),
        *(str(LoadFailed(label, failure)) for label, failure in failed if failure),
    ]
