"""The ASGI app, as in `uvicorn app.main:app`. Importing it starts nothing."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from starlette.applications import Starlette
from starlette.types import ASGIApp

from app.api.grpc import grpc_listeners
from app.api.jobs import perform
from app.api.table import ROUTES
from app.config.load import load_settings
from app.config.settings import Settings, SettingsError
from app.hosting.listeners import extra_listeners
from app.hosting.logs import configure_logging, flushing_logs
from app.hosting.process import (
    configure_host,
    host_is_exposed,
    keys_out_of_environment,
    monitor_for,
    notice_a_busy_loop,
    pace_the_collector,
    several_processes_refused,
)
from app.hosting.shutdown import draining_on_signals
from app.hosting.sockets import raise_open_file_limit
from app.http.gateway import Gateway
from app.http.routing import no_route
from app.processes.follower import Follower
from app.processes.owner import Owner
from app.server import Server
from app.supervision.plan import ProcessSlot
from workers.pools.monitor import CrashMonitor


class App(Starlette):
    def __init__(self, settings: Settings | None, slot: ProcessSlot | None = None) -> None:
        super().__init__(routes=ROUTES, lifespan=self.lifespan)
        self.router.default = no_route
        self._settings, self._slot = settings, slot

    def build_middleware_stack(self) -> ASGIApp:
        return Gateway(self)

    @contextlib.asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """Run the server. An app that mounts this one passes it as `lifespan=`, or enters it in its own."""
        settings = self._settings or load_settings()
        configure_logging(settings)
        configure_host(settings)
        raise_open_file_limit()
        with flushing_logs(), keys_out_of_environment(settings), monitor_for(settings).watching() as monitor:
            self.state.server = server = self._new_server(settings, monitor)
            if host_is_exposed():
                server.exposed |= server.surfaces
            async with server.running(), contextlib.AsyncExitStack() as only_once:
                if not isinstance(server, Follower):
                    await only_once.enter_async_context(server.running_jobs(partial(perform, server, ROUTES)))
                    await only_once.enter_async_context(grpc_listeners(server))
                    await only_once.enter_async_context(extra_listeners(self, server.settings))
                server.spawn("collector", pace_the_collector)
                server.spawn("bottleneck", notice_a_busy_loop, settings)
                with draining_on_signals(server):
                    yield

    def _new_server(self, settings: Settings, monitor: CrashMonitor) -> Server:
        if settings.processes == 1:
            return Server(settings, monitor)
        if self._slot is None:
            raise SettingsError(several_processes_refused(settings.processes, "the setting processes"))
        server = (Follower if self._slot.index else Owner)(settings, monitor, self._slot)
        self.router.routes = [*server.adapt(ROUTES)]
        return server


def create_app(settings: Settings | None = None) -> App:
    """Without `settings`, they are read from the environment and its TOML file when the app starts."""
    return App(settings)


app = create_app()
