"""Hear of a shutdown when it begins. uvicorn tells the app last, after waiting for requests without limit."""

import asyncio
import atexit
import concurrent.futures.thread  # noqa: F401  # Its exit hook must be older than ours, to run after it.
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from app.hosting.logs import flush_logs
from app.server import Server

_EXIT_TIMEOUT_S = 5


@contextlib.contextmanager
def draining_on_signals(server: Server) -> Iterator[None]:
    """Put `server.drain` ahead of the host's own handlers. A host such as Ray keeps signals to itself."""
    loop = asyncio.get_running_loop()

    def chain(host_handler: Callable[..., Any]) -> Callable[[int, FrameType | None], None]:
        def handler(signum: int, frame: FrameType | None) -> None:
            loop.call_soon_threadsafe(server.drain)
            loop.call_soon_threadsafe(_limit_the_exit)
            atexit.register(_exit_past_stuck_threads, server)
            host_handler(signum, frame)

        return handler

    with contextlib.ExitStack() as stack:
        for signum in (signal.SIGTERM, signal.SIGINT):
            previous = signal.getsignal(signum)
            if callable(previous) and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signum, signal.signal(signum, chain(previous)))
        yield


def _exit_past_stuck_threads(server: Server) -> None:
    """A thread that is inside torch while the interpreter finalises can abort the process."""
    if server.manager.running_threads:
        _exit_now()


def _limit_the_exit() -> None:
    """Python joins executors' threads before `atexit`, so one that a handler left stuck would hold it up."""
    exiting = threading.Event()

    def exit_anyway() -> None:
        exiting.wait()
        time.sleep(_EXIT_TIMEOUT_S)
        _exit_now()

    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]  # No public hook runs that early.
    threading.Thread(target=exit_anyway, name="exit", daemon=True).start()


def _exit_now() -> None:
    try:
        flush_logs()
        sys.stdout.flush()
    finally:
        os._exit(0)
