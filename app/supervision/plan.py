"""What a command hands to the supervisor, and the supervisor to each server that it starts."""

import contextlib
import os
import pickle
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from app.supervision.error_log import ErrorLog

# Tells a server not to wait for its requests. SIGINT cannot: a terminal sends the first Ctrl+C to the server
# too, and that may arrive after the supervisor's own request to stop.
HURRY = signal.SIGQUIT
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, HURRY)
# Each process starts with these blocked, and unblocks them once it has handlers for them.
HANDLED_SIGNALS = (*STOP_SIGNALS, signal.SIGHUP)

TALLY_BYTES = 4  # For each process, as a C int.

# What a server tells the supervisor, one byte each.
OPENED = b"o"  # It answers on every port.
STARTED = b"s"  # It has listed its models, and saved that in a snapshot. Only the owner says so.
MEETING = b"m"  # It is ready to be given a socket to each of the others.
ALIVE = b"a"  # Its event loop runs. One of several processes says so every second.
LEAVING = b"x"  # It is about to exit by its own decision.


@dataclass(frozen=True, kw_only=True)
class Plan:
    server: bytes  # The pickled function that runs the server, which only the server's process can import.
    sockets: dict[str, int]  # The descriptor that listens on each address.
    processes: int
    tally_fd: int  # A file in which the processes count their connections.
    error_log: ErrorLog
    shutdown_timeout_s: float
    files: tuple[Path, ...]  # They are removed when the supervisor ends.
    ready_fd: int | None = None  # This pipe gets a byte when the server first opens.
    started_line: str = ""  # It is printed once, when the server has also started.


@dataclass(frozen=True)
class ProcessSlot:
    """A server process's place under the supervisor."""

    index: int  # The process with 0 is the owner, and the only one unless `processes` is set.
    supervisor: socket.socket
    tally_fd: int

    def tell(self, news: bytes) -> None:
        with contextlib.suppress(OSError):
            self.supervisor.send(news)


def read_plan(descriptor: int) -> Plan:
    """The file has no name, so nobody can change it, and it is read without moving its shared offset."""
    plan: Plan = pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    return plan
