"""The process that forks helpers.

A fork shares the loaded handler and its weights, with no second load. But forking a worker that is serving
would copy locks that its other threads hold. So the worker forks once, while it is still quiet, and that
copy makes every helper, replacements included.
"""

import gc
import importlib
import os
import signal
import socket
import struct
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess

import psutil

_COMMAND = struct.Struct("<ci")  # What to do, and a slot or a pid.
_ANSWER = struct.Struct("<i")
_START, _REAP = b"s", b"r"


class HelperForkServer:
    """Its methods raise OSError if it has died. It ends, with its helpers, when the worker does."""

    def __init__(self, run_helper: Callable[[int, int], None]) -> None:
        """`run_helper` runs in each helper, and is given its slot and the descriptor of its socket."""
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = _fork(self._socket, partial(_serve, theirs, run_helper))

    def start(self, slot: int, descriptor: int) -> int:
        """Return the new helper's pid."""
        return self._ask(_START, slot, [descriptor])

    def reap(self, pid: int) -> int:
        """Kill the helper if it still runs, and return its exit code."""
        return self._ask(_REAP, pid, [])

    def close(self) -> None:
        with self._lock:
            self._socket.close()
            self._process.join()

    def _ask(self, command: bytes, number: int, descriptors: list[int]) -> int:
        with self._lock:
            socket.send_fds(self._socket, [_COMMAND.pack(command, number)], descriptors)
            if not (answer := self._socket.recv(_ANSWER.size)):
                raise ConnectionError("the process that forks helpers has ended")
        return int(_ANSWER.unpack(answer)[0])


def _serve(worker: socket.socket, run_helper: Callable[[int, int], None]) -> None:
    gc.freeze()  # Collecting would copy the shared pages, and might free what belongs to the worker's GPU.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _leave_connections_to_the_worker()
    helpers: dict[int, BaseProcess] = {}
    try:
        while (message := socket.recv_fds(worker, _COMMAND.size, 1))[0]:
            command, number = _COMMAND.unpack(message[0])
            if command == _START:
                helper = _fork(worker, partial(run_helper, number, message[1][0]))
                helpers[answer := helper.pid or 0] = helper
                os.close(message[1][0])
            else:
                answer = _end(helpers.pop(number))
            worker.sendall(_ANSWER.pack(answer))
    finally:
        for helper in helpers.values():
            _end(helper)


def _leave_connections_to_the_worker() -> None:
    """Helpers on one connection would read each other's answers. A client that finds it closed reconnects."""
    closed, peer = socket.socketpair()
    with closed, peer:
        for connection in psutil.Process().net_connections("tcp"):
            os.dup2(closed.fileno(), connection.fd)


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
