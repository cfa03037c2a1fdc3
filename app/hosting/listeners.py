"""The listener on one address, and those that management and metrics can have to themselves."""

import asyncio
import contextlib
import contextvars
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from app.config.address import Address
from app.config.listen import Surface, own_addresses
from app.config.settings import Settings
from app.hosting.accepting import Acceptor
from app.hosting.sockets import BACKLOG, bind
from app.hosting.tls import server_context
from app.http.on_uvicorn.protocol import extend_protocol
from app.processes.member import Member
from app.supervision.plan import HURRY, OPENED, STOP_SIGNALS, ProcessSlot

log = logging.getLogger("relight.config")

KEEP_ALIVE_S = 620  # Load balancers keep an idle connection for less, so they close it first.
_TLS_GOODBYE_S = 2
_in_extra_listener = contextvars.ContextVar("in_extra_listener", default=False)


class Listener(uvicorn.Server):
    """A uvicorn server for one address, which leaves signals and logging to its owner."""

    def __init__(
        self,
        app: ASGIApp,
        address: Address,
        settings: Settings,
        *,
        lifespan: bool,
        on_open: Callable[[], None],
    ) -> None:
        config = uvicorn.Config(
            app,
            host=address.host,
            interface="asgi3",
            lifespan="on" if lifespan else "off",
            ws="none",
            workers=1,
            backlog=BACKLOG,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            # The main listener waits for predictions. The others close last, with nothing to wait for.
            timeout_graceful_shutdown=round(settings.shutdown_timeout) + 1 if lifespan else 1,
        )
        config.load()
        extend_protocol(config, settings.upload_timeout)
        config.ssl = server_context(settings) if address.scheme == "https" else None
        super().__init__(config)
        self._on_open = on_open

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self._on_open()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Closing TLS waits for the client's own goodbye, and a pooled connection never reads ours.
        for connection in self.server_state.connections if self.config.ssl else ():
            cycle = getattr(connection, "cycle", None)
            if cycle is None or (cycle.response_complete and not cycle.flow.write_paused):
                asyncio.get_running_loop().call_later(_TLS_GOODBYE_S, connection.transport.abort)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class SharedListener(Listener):
    """One of several processes' listeners on the same socket."""

    slot: ProcessSlot
    member: Callable[[], Member]  # It exists once the lifespan has begun.
    _acceptor: Acceptor | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await uvicorn.Server.startup(self, [])
        if self.started and sockets:
            self.member().spawn("accepting", self._accept_when_ready, sockets[0])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._acceptor:
            self._acceptor.close()
        await super().shutdown(sockets)

    async def _accept_when_ready(self, sock: socket.socket) -> None:
        member, config, state = self.member(), self.config, self.server_state
        await member.caught_up.wait()
        if not self.should_exit:
            protocol: Any = config.http_protocol_class
            new_protocol = partial(protocol, config=config, server_state=state, app_state=self.lifespan.state)
            others = member.mesh.links.keys()
            self._acceptor = Acceptor(sock, self.slot, others, state.connections, new_protocol, config.ssl)
            self._on_open()


def serve_until_stopped(
    app: Starlette, settings: Settings, slot: ProcessSlot, on_open: Callable[[], None] = lambda: None
) -> int:
    """Serve until SIGTERM or SIGINT, and return the exit status. Only the owner calls `on_open`."""

    def opened() -> None:
        if not slot.index:
            on_open()
        slot.tell(OPENED)

    address = Address.parse(settings.inference_address)
    with bind(address) as sock:
        kind = SharedListener if settings.processes > 1 else Listener
        listener = kind(app, address, settings, lifespan=True, on_open=opened)
        if isinstance(listener, SharedListener):
            listener.slot, listener.member = slot, lambda: app.state.server

        def stop(signum: int, _frame: FrameType | None) -> None:
            listener.force_exit |= signum == HURRY
            listener.should_exit = True

        for signum in STOP_SIGNALS:
            signal.signal(signum, stop)
        listener.run([sock])
    return 0 if listener.started else 1


@contextlib.asynccontextmanager
async def extra_listeners(app: ASGIApp, settings: Settings) -> AsyncIterator[None]:
    """Serve management and metrics on their own addresses, if they have any."""
    with contextlib.ExitStack() as stack:
        listeners = []
        for address, surfaces in own_addresses(settings).items():
            opened = anyio.Event()
            listener = Listener(
                _limited(app, surfaces), address, settings, lifespan=False, on_open=opened.set
            )
            listeners.append((listener, stack.enter_context(bind(address)), opened))
            log.info("Serving %s on %s", " and ".join(str(s.name).lower() for s in surfaces), address)
        if not listeners:
            yield
            return
        async with anyio.create_task_group() as tasks:
            try:
                for listener, sock, opened in listeners:
                    tasks.start_soon(_serve_quietly, listener, sock)
                    await opened.wait()
                yield
            finally:
                for listener, _, _ in listeners:
                    listener.should_exit = True


async def _serve_quietly(listener: Listener, sock: socket.socket) -> None:
    """Serve without announcing, once more for each listener, that the server starts and stops."""
    _in_extra_listener.set(True)
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
    await listener.serve([sock])


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not _in_extra_listener.get()


def _limited(app: ASGIApp, surfaces: Surface) -> ASGIApp:
    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        scope["relight.surfaces"] = surfaces
        await app(scope, receive, send)

    return limited
