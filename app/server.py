"""One running server: its parts, and the order in which they start and stop."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar, TypeVarTuple

import anyio

from app.config.listen import Surface, is_local, own_addresses
from app.config.settings import Settings
from app.deployment import Deployment
from app.failures.recorder import Recorder
from app.jobs.runner import Perform
from app.jobs.service import Jobs
from app.metrics.collector import Metrics
from app.registry.registry import Registry
from app.service.access import Access, Keys
from app.service.calls import Calls
from app.service.health import Health
from app.service.hosts import Hosts
from app.service.predictions import Predictions
from app.tracing import open_tracer
from app.workflows.registry import Workflows
from workers import clock
from workers.manager import PoolManager
from workers.pools.monitor import CrashMonitor
from workers.spec import ManagerOptions

log = logging.getLogger("relight")

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Server:
    """Create it on the event loop."""

    def __init__(
        self,
        settings: Settings,
        monitor: CrashMonitor | None = None,
        *,
        keys: Keys | None = None,
        make_manager: Callable[[ManagerOptions, Metrics, CrashMonitor | None], PoolManager] = PoolManager,
    ) -> None:
        self.settings = settings
        self.keys = keys or Keys(settings)
        self.hosts = Hosts(settings)
        self.metrics = Metrics(settings)
        self.manager = make_manager(manager_options(settings), self.metrics, monitor)
        # A follower gets other keys later.
        self.failures = Recorder(settings, monitor, lambda: self.keys.secrets)
        self.manager.on_failure = self.failures.note
        self.registry = Registry(settings, self.manager)
        self.tracer = open_tracer(os.environ)
        self.metrics.on_batch = self.tracer.batch_ended if self.tracer else None
        self.predictions = Predictions(self.registry, self.metrics, self.tracer, self.keys.without_keys)
        self.calls = Calls(self.predictions, self.manager, settings.max_request_size)
        self.workflows = Workflows(self.registry)
        self.jobs = Jobs(settings, self.predictions, self.workflows)
        self.deployment = Deployment(self.registry, self.workflows)
        self.health = Health(self.registry, self.manager)
        self._draining = anyio.Event()
        # What answers on the main listener.
        self.surfaces = ~Surface(0) if settings.enable_metrics_api else ~Surface.METRICS
        self.exposed = Surface(0)  # What is known to answer on a listener that the network can reach.
        for address, elsewhere in own_addresses(settings).items():
            self.surfaces &= ~elsewhere
            if not is_local(str(address)):
                self.exposed |= elsewhere

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Models load in the background, so that health checks answer meanwhile."""
        self.registry.on_change = self.on_registry_change
        async with (
            self.failures.running(),
            self.workflows.running(),
            self.registry.running(),
            self.calls.running(),
            self.manager.running(),
            anyio.create_task_group() as self._tasks,
        ):
            self.spawn("shutdown", self._end_drain)
            self.spawn("calls", self.calls.watch)
            self.spawn("shadows", self.predictions.shadows.run)
            with self.deploying():
                try:
                    yield
                finally:
                    self.health.draining = True
                    self._tasks.cancel_scope.cancel()
                    if self.tracer:
                        self.tracer.close()

    @contextlib.asynccontextmanager
    async def running_jobs(self, perform: Perform) -> AsyncIterator[None]:
        """Enter it inside `running`. No connection holds a job open, so leaving it is what waits for them."""
        self.spawn("jobs", self.jobs.run, perform)
        try:
            yield
        finally:
            self.drain()
            await self.jobs.stop()

    def in_step(self, access: Access, call: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Run a client's call. With several processes, it sees them all, and what it changes reaches all."""
        return call()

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
        self.jobs.drain()

    async def _end_drain(self) -> None:
        limit_s = self.settings.shutdown_timeout
        await self._draining.wait()
        self.manager.drain()
        await clock.sleep(limit_s)
        log.warning("Giving up on unfinished requests after shutdown_timeout (%g s)", limit_s)
        self.registry.abort()
        self.manager.abort(f"The server is shutting down, and shutdown_timeout ({limit_s:g} s) has passed")

    @contextlib.contextmanager
    def deploying(self) -> Iterator[None]:
        """Load the models and keep them in step with the disk. A follower mirrors the owner instead."""
        self.spawn("start-up", self.deployment.load)
        self.spawn("deployment", self.deployment.maintain)
        with contextlib.closing(self.deployment):
            yield

    def on_registry_change(self) -> None:
        self.deployment.record()
        self.failures.note_unopened(self.registry.startup_errors)
        self.metrics.keep_only(self.manager.pools)


def manager_options(settings: Settings) -> ManagerOptions:
    return ManagerOptions(
        max_gpus=settings.number_of_gpu,
        max_stuck_threads=settings.max_stuck_threads,
        start_method=settings.start_method,
        first_worker_id=settings.initial_worker_port,
        model_memory=settings.model_memory,
        gpu_memory=settings.gpu_memory,
    )
