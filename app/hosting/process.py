"""What a server needs of its own process, whichever host started it."""

import asyncio
import atexit
import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import anyio
import uvicorn

from app.config.environment import key_variables
from app.config.listen import is_loopback, own_addresses
from app.config.settings import Settings, SettingsError
from app.config.state import run_dir, state_dir
from app.hosting.logs import error_log_for
from app.http.on_uvicorn.protocol import extend_protocol
from app.supervision.link import MonitorLink
from workers import host

log = logging.getLogger("relight")

_DEFAULT_THRESHOLDS = (700, 2000)  # These are Python's, up to 3.12 and since. The user chose any other.
_BACKSTOP = 200_000
_COLLECT_EVERY_S = 0.5
_BUSY_SHARE = 0.6  # Thread workers need the rest of the GIL, so a loop that is the limit never has it all.
_BUSY_FOR_S = 5


class _Uvicorn(NamedTuple):
    config: uvicorn.Config
    sockets: list[socket.socket]  # Those that were bound for it.


def configure_host(settings: Settings) -> None:
    """Give the uvicorn server that is starting us, if there is one, our protocol and our limits."""
    if (hosting := _hosting_uvicorn()) is None:
        return
    config = hosting.config
    if config.workers > 1:  # A management call would reach only one of them.
        if hosting.sockets and (parent := multiprocessing.parent_process()):
            atexit.register(_fail_uvicorn, parent.pid)
        raise SettingsError(several_processes_refused(config.workers, "--workers or WEB_CONCURRENCY"))
    if _relies_on_tls(settings) and not config.ssl:
        raise SettingsError(
            "The settings ask for TLS, but uvicorn would serve plain HTTP on the port that it binds. "
            "Give it --ssl-certfile and --ssl-keyfile, or give `relight serve` an https:// inference_address"
        )
    extend_protocol(config, settings.upload_timeout)
    # No model has loaded yet, and our own modules stay. Scanning them would hold the event loop for 50 ms.
    gc.freeze()
    if config.timeout_graceful_shutdown is None:  # A client that never finishes would hold the server up.
        config.timeout_graceful_shutdown = round(settings.shutdown_timeout) + 1


def _relies_on_tls(settings: Settings) -> bool:
    """Whether the inference port is meant to have TLS: by its address, or by a certificate for no other."""
    if "inference_address" in settings.model_fields_set:
        return settings.inference_address.startswith("https:")
    elsewhere = settings.enable_grpc_ssl or any(each.scheme == "https" for each in own_addresses(settings))
    return settings.certificate_file is not None and not elsewhere


def _fail_uvicorn(pid: int | None) -> None:
    """uvicorn's parent process exits with 0 when a worker fails to start, and never imports the app.

    A signal that it does not catch is the only way to give it a status that says it failed.
    """
    if pid == os.getppid():  # Otherwise another worker was first.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGALRM)


def host_is_exposed() -> bool:
    """Whether the server that is starting us is known to listen beyond loopback."""
    if (hosting := _hosting_uvicorn()) is None:
        return False
    bound = [sock.getsockname()[0] for sock in hosting.sockets if sock.family != socket.AF_UNIX]
    return not all(map(is_loopback, [hosting.config.host, *bound]))


@contextlib.contextmanager
def keys_out_of_environment(settings: Settings) -> Iterator[None]:
    """Handlers and what they start inherit the environment, and people print it to debug."""
    hidden = {name: os.environ.pop(name) for name in key_variables(settings) if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)  # The app may be started again.


def several_processes_refused(count: int, by: str) -> str:
    return (
        f"uvicorn was asked for {count} processes (by {by}), and each would have models and keys of its own. "
        f"Pass --workers 1, or run `relight serve --processes {count}`, which makes them act as one"
    )


def _hosting_uvicorn() -> _Uvicorn | None:
    """ASGI does not name the server, so find the task in which it waits for the lifespan to start."""
    for task in asyncio.all_tasks():
        coroutine: Any = task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            if frame.f_code is uvicorn.Server.startup.__code__:
                return _Uvicorn(frame.f_locals["self"].config, frame.f_locals["sockets"] or [])
            coroutine = coroutine.cr_await
    return None


def monitor_for(settings: Settings) -> MonitorLink:
    return MonitorLink(error_log_for(settings), state_dir(settings), run_dir())


async def pace_the_collector() -> None:
    """Let the garbage collector run by its own rules, but at most a few times a second.

    The requests in flight alone pass its threshold. Unpaced, it would age them into the oldest generation and
    scan all of that, torch too, many times a second. A higher threshold alone would let a handler's cycles,
    which may hold tensors, pile up for thousands of requests.
    """
    usual = gc.get_threshold()[0]
    if usual not in _DEFAULT_THRESHOLDS:
        return
    try:
        while True:
            gc.set_threshold(_BACKSTOP)
            await anyio.sleep(_COLLECT_EVERY_S)
            gc.set_threshold(usual)
            await anyio.lowlevel.checkpoint()  # It allocates, which sets off any collection that is due.
    finally:
        gc.set_threshold(usual)


async def notice_a_busy_loop(settings: Settings) -> None:
    """Say so, once, if the event loop is what limits the server while a core is free for another."""
    if settings.processes >= host.cpu_quota():
        return
    busy_for_s = 0
    while busy_for_s < _BUSY_FOR_S:
        started, cpu_s = time.monotonic(), time.thread_time()
        await anyio.sleep(1)
        share = (time.thread_time() - cpu_s) / (time.monotonic() - started)
        busy_for_s = busy_for_s + 1 if share > _BUSY_SHARE else 0
    log.warning(
        "The event loop is the bottleneck: it has been busy with HTTP for %d s. To use more cores, raise the "
        "setting processes (relight serve --processes N)",
        _BUSY_FOR_S,
    )
