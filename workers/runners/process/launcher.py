"""The launcher: a process that starts children, so that multiprocessing's globals are never the server's.

It has one thread, which makes forking safe. Each request is one byte with descriptors: a connection on which
it reports the child's pid and later its exit code, and then the child's own ends.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from workers.runners.process import child
from workers.runners.process.collector import collecting_rarely

_MAX_DESCRIPTORS = 16


def main(control_fd: int, method: str) -> None:
    """Serve until the server closes its end."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A server that is draining may still need a child.
    with collecting_rarely():
        context = _context(method)
    gc.freeze()  # A child's collector would write to, and so copy, the pages that they share.
    os.set_inheritable(control_fd, False)
    resource_tracker.ensure_running()  # It cleans up after a killed child, so it cannot be the child's.
    _Launcher(socket.socket(fileno=control_fd), context).serve()
    os._exit(0)


def _context(method: str) -> Any:
    """A fork server's children come from torch.multiprocessing, with torch in memory and CUDA untouched.

    The other launchers stay small without torch. Their contexts are the same objects that torch passes on.
    """
    if method == "forkserver":
        with contextlib.suppress(Exception):  # A child that needs torch will say what is wrong with it.
            import torch.multiprocessing

            return torch.multiprocessing.get_context("fork")
    return multiprocessing.get_context("spawn" if method == "spawn" else "fork")


class _Launcher:
    def __init__(self, control: socket.socket, context: Any) -> None:
        self._control = control
        self._context = context
        self._reports: dict[BaseProcess, Connection] = {}
        # A process's own sentinel would stay open for as long as anything that it forked.
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        while True:
            ready = wait([self._control, self._woken])
            if self._woken in ready:
                self._woken.recv(4096)
                self._report_exits()
            if self._control in ready:
                request, descriptors, _, _ = socket.recv_fds(self._control, 1, _MAX_DESCRIPTORS)
                if not request:
                    return
                self._start(*map(Connection, descriptors))

    def _start(self, report: Connection, *ends: Connection) -> None:
        forks = self._context.get_start_method() == "fork"
        target: Callable[..., None] = self._forked if forks else child.main
        process = self._context.Process(target=target, args=ends)
        self._reports[process] = report
        try:
            process.start()
        except OSError as error:
            _tell(report, error)
            self._reports.pop(process).close()
        else:
            _tell(report, process.pid)
        for end in ends:
            end.close()

    def _forked(self, *ends: Connection) -> None:
        """Let go of what is the launcher's, so that the server can still tell when that dies."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        ours: Sequence[Any] = (self._control, self._woken, self._waker, *self._reports.values())
        for end in ours:
            end.close()
        child.main(*ends)

    def _report_exits(self) -> None:
        for process in [process for process in self._reports if process.exitcode is not None]:
            with self._reports.pop(process) as report:
                _tell(report, process.exitcode)
            process.close()


def _tell(report: Connection, news: object) -> None:
    with contextlib.suppress(OSError):  # The server has gone.
        report.send(news)
