"""Sockets, and the listeners that management and metrics can have to themselves."""

import asyncio
import contextlib
import contextvars
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import anyio
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from app.config.address import Address
from app.config.settings import Settings, SettingsError
from app.hosting.tls import server_context
from app.http.routing import Surface

log = logging.getLogger("relight.config")

KEEP_ALIVE_S = 620  # Longer than load balancers keep an idle connection, so that they close it first.
_BACKLOG = 2048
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
            interface="asgi3",
            lifespan="on" if lifespan else "off",
            ws="none",
            workers=1,
            backlog=_BACKLOG,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            # The main listener waits for predictions. The others close last, with nothing to wait for.
            timeout_graceful_shutdown=round(settings.shutdown_timeout) + 1 if lifespan else 1,
        )
        config.load()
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


def own_addresses(settings: Settings) -> dict[Address, Surface]:
    """The addresses besides the inference address, and what answers on each."""
    wanted = [(settings.management_address, Surface.MANAGEMENT)]
    if settings.enable_metrics_api:
        wanted.append((settings.metrics_address, Surface.METRICS))
    found: dict[Address, Surface] = {}
    for text, surface in wanted:
        if text:
            address = Address.parse(text)
            found[address] = found.get(address, surface) | surface
    return found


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
    """Or each listener would announce that the server starts and stops."""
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


@contextlib.contextmanager
def bind(address: Address) -> Iterator[socket.socket]:
    """Listen on an address, or raise a SettingsError that says why not."""
    try:
        sock = _listen_on_path(address.path) if address.scheme == "unix" else _listen_on_port(address)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot listen on {address}: {error}") from None
    try:
        yield sock
    finally:
        sock.close()
        if address.scheme == "unix":
            with contextlib.suppress(OSError):
                _remove_if_stale(address.path)


def _listen_on_port(address: Address) -> socket.socket:
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    # asyncio only turns off Nagle's algorithm for sockets that name their protocol.
    with _closed_on_error(socket.socket(family, kind, protocol)) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(where)
        sock.listen(_BACKLOG)
    return sock


def _listen_on_path(path: str) -> socket.socket:
    _remove_if_stale(path)
    with _closed_on_error(socket.socket(socket.AF_UNIX)) as sock:
        sock.bind(path)
        sock.listen(_BACKLOG)
    return sock


def _remove_if_stale(path: str) -> None:
    """A killed server leaves its socket behind. A live server's, or any other file, stays."""
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)


@contextlib.contextmanager
def _closed_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise
