"""The process that forks helpers.

A fork shares the loaded handler and its weights, with no second load. But forking a worker that is serving
would copy locks that its other threads hold. So the worker forks once, while it is still quiet, and that
copy makes every helper, replacements included.
"""

import contextlib
import gc
import os
import signal
import socket
import struct
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from functools import partial

_ORDER = struct.Struct("<ci")  # What to do, and a slot or a pid.
_ANSWER = struct.Struct("<i")
_START, _REAP = b"s", b"r"


class HelperForkServer:
    """Its methods raise OSError if it has died. It ends, with its helpers, when the worker does."""

    def __init__(self, run_helper: Callable[[int, int], None]) -> None:
        """`run_helper` runs in each helper, and is given its slot and the descriptor of its socket."""
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._pid = _fork(self._socket, partial(_serve, theirs, run_helper))

    def start(self, slot: int, descriptor: int) -> int:
        """Return the new helper's pid, which stays its own until `reap`."""
        return self._ask(_START, slot, [descriptor])

    def reap(self, pid: int) -> int:
        """Kill the helper if it still runs, and return its exit code."""
        return self._ask(_REAP, pid, [])

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.close()
            os.waitpid(self._pid, 0)

    def _ask(self, order: bytes, number: int, descriptors: list[int]) -> int:
        with self._lock:
            socket.send_fds(self._socket, [_ORDER.pack(order, number)], descriptors)
            if not (answer := self._socket.recv(_ANSWER.size)):
                raise ConnectionError("the process that forks helpers has ended")
        return int(_ANSWER.unpack(answer)[0])


def _serve(worker: socket.socket, run_helper: Callable[[int, int], None]) -> None:
    gc.freeze()  # Collecting would copy the shared pages, and might free what belongs to the worker's GPU.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    helpers = set()
    try:
        while (message := socket.recv_fds(worker, _ORDER.size, 1))[0]:
            order, number = _ORDER.unpack(message[0])
            if order == _START:
                helpers.add(answer := _fork(worker, partial(run_helper, number, message[1][0])))
                os.close(message[1][0])
            else:
                helpers.remove(number)
                answer = _end(number)
            worker.sendall(_ANSWER.pack(answer))
    finally:
        for pid in helpers:
            _end(pid)


def _end(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError):  # macOS says so of one that has exited.
        os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _fork(parents_socket: socket.socket, main: Callable[[], None]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About the idle threads.
        if pid := os.fork():
            return pid
    code = 1
    try:
        parents_socket.close()
        main()
        code = 0
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # The stack below this frame, and all the clean-up, are the parent's.
