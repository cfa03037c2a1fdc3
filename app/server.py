"""One running server: its parts, and the order in which they start and stop."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVarTuple

import anyio

from app.config.settings import Settings
from app.config.state import state_dir
from app.hosting.listeners import own_addresses
from app.hosting.process import pace_the_collector
from app.http.routing import Surface
from app.metrics.collector import Metrics
from app.registry.model import Model
from app.registry.registry import Registry
from app.registry.reload.reloader import reload_on_change
from app.registry.snapshots import Snapshots
from app.service.access import Keys
from app.service.health import Health
from app.workflows.registry import Workflows
from workers.errors import ServingError
from workers.spec import SupervisorOptions
from workers.supervisor import Supervisor

log = logging.getLogger("relight")

Args = TypeVarTuple("Args")


class Server:
    """Create it on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keys = Keys(settings)
        self.metrics = Metrics(settings)
        self.supervisor = Supervisor(supervisor_options(settings), self.metrics)
        self.registry = Registry(settings, self.supervisor)
        self.workflows = Workflows(self.registry)
        self.snapshots = Snapshots(settings)
        self.health = Health(self.registry, self.supervisor)
        self._draining = anyio.Event()
        # What answers on the main listener.
        self.surfaces = ~Surface(0) if settings.enable_metrics_api else ~Surface.METRICS
        for elsewhere in own_addresses(settings).values():
            self.surfaces &= ~elsewhere

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Models load in the background, so that health checks answer meanwhile."""
        restored = self.snapshots.restore()
        load_workflows = functools.partial(self.workflows.load_at_startup, self.snapshots.workflows)
        self.registry.on_change = self._registry_changed
        async with (
            self.workflows.running(),
            self.registry.running(),
            self.supervisor.running(),
            anyio.create_task_group() as self._tasks,
        ):
            self.spawn("collector", pace_the_collector)
            self.spawn("start-up", self.registry.load_at_startup, restored, load_workflows)
            self.spawn("shutdown", self._end_drain)
            self.spawn("reload", reload_on_change, self)
            try:
                yield
            finally:
                self.health.draining = True
                self._tasks.cancel_scope.cancel()
                self.snapshots.close()

    def spawn(self, name: str, task: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run a task until shutdown. If it dies /livez fails, where uvicorn would carry on without a word."""

        async def supervised() -> None:
            try:
                await task(*args)
            except Exception:
                log.exception("The background task %s has died", name)
                self.health.dead_tasks.append(name)

        self._tasks.start_soon(supervised, name=name)

    def drain(self) -> None:
        """Turn unready, and give the requests in hand `shutdown_timeout` to finish."""
        self.health.draining = True
        self._draining.set()

    async def find_model(self, name: str, version: str | None = None) -> Model:
        """Like `registry.get`, but a model that start-up has yet to list is waited for."""
        try:
            return self.registry.get(name, version)
        except ServingError:
            await self.registry.wait_started()
            return self.registry.get(name, version)

    async def _end_drain(self) -> None:
        limit_s = self.settings.shutdown_timeout
        await self._draining.wait()
        await anyio.sleep(limit_s)
        log.warning("Giving up on unfinished requests after shutdown_timeout (%g s)", limit_s)
        self.registry.abort()
        self.supervisor.abort(f"The server is shutting down, and shutdown_timeout ({limit_s:g} s) has passed")

    def _registry_changed(self, registry: Registry) -> None:
        self.snapshots.workflows = self.workflows.to_save()
        self.snapshots.record(registry)
        self.metrics.keep_only(self.supervisor.pools)


def supervisor_options(settings: Settings) -> SupervisorOptions:
    return SupervisorOptions(
        crash_dir=state_dir(settings) / "crashes",
        max_gpus=settings.number_of_gpu,
        max_stuck_threads=settings.max_stuck_threads,
        start_method=settings.start_method,
        first_worker_id=settings.initial_worker_port,
    )
