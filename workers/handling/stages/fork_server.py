"""The process that forks helpers.

A fork shares the loaded handler and its weights, with no second load. But forking a worker that is serving
would copy locks that its other threads hold. So the worker forks once, while it is still quiet, and that
copy makes every helper, replacements included.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import stat
import struct
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess

import psutil

_NUMBER = struct.Struct("<i")  # Each message: a slot with a descriptor, or else a pid or an exit code.


class HelperForkServer:
    """Its methods raise OSError if it has died. It ends, with its helpers, when the worker does."""

    def __init__(self, run_helper: Callable[[int, int], None], withheld: set[int]) -> None:
        """`run_helper` is given its slot and its socket's descriptor. It finds those `withheld` closed."""
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = _fork(self._socket, partial(_serve, theirs, run_helper, withheld))

    def start(self, slot: int, descriptor: int) -> int:
        """Return the new helper's pid."""
        return self._ask(slot, [descriptor])

    def reap(self, pid: int) -> int:
        """Kill the helper if it still runs, and return its exit code."""
        return self._ask(pid, [])

    def close(self) -> None:
        with self._lock:
            self._socket.close()
            self._process.join()

    def _ask(self, number: int, descriptors: list[int]) -> int:
        with self._lock:
            socket.send_fds(self._socket, [_NUMBER.pack(number)], descriptors)
            if not (answer := self._socket.recv(_NUMBER.size)):
                raise ConnectionError("the process that forks helpers has ended")
        return int(_NUMBER.unpack(answer)[0])


def sockets_and_pipes() -> set[int]:
    """The descriptors on which two processes would read each other's answers. UDP has none."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # The listing's own has been closed.
            if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                found.add(descriptor)
    return found - {connection.fd for connection in psutil.Process().net_connections("udp")}


def _serve(worker: socket.socket, run_helper: Callable[[int, int], None], withheld: set[int]) -> None:
    gc.freeze()  # Collecting would copy the shared pages, and might free what belongs to the worker's GPU.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    closed, peer = socket.socketpair()
    with closed, peer:  # A client library that finds its connection closed opens another.
        for descriptor in withheld:
            os.dup2(closed.fileno(), descriptor)
    helpers: dict[int, BaseProcess] = {}
    try:
        while (message := socket.recv_fds(worker, _NUMBER.size, 1))[0]:
            (number,) = _NUMBER.unpack(message[0])
            if message[1]:
                helper = _fork(worker, partial(run_helper, number, message[1][0]))
                helpers[answer := helper.pid or 0] = helper
                os.close(message[1][0])
            else:
                answer = _end(helpers.pop(number))
            worker.sendall(_NUMBER.pack(answer))
    finally:
        for helper in helpers.values():
            _end(helper)


def _end(helper: BaseProcess) -> int:
    helper.kill()
    helper.join()
    return helper.exitcode or 0


def _fork(parents_socket: socket.socket, main: Callable[[], None]) -> BaseProcess:
    def run() -> None:
        parents_socket.close()
        main()

    # Importing torch only for this would cost a handler that does not use it seconds and 200 MB.
    library = importlib.import_module(
        "torch.multiprocessing" if "torch" in sys.modules else "multiprocessing"
    )
    process: BaseProcess = library.get_context("fork").Process(target=run)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About the idle threads.
        process.start()
    return process
