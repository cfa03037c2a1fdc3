"""Copies a detached server's output to its log file, and to the terminal for as long as there is one.

It is a process of its own so that it outlasts a crash, and a handler's `print` outlasts a logout.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

MAX_LOG_SIZE = 100 * 2**20  # Then the log moves to its `.1`, replacing the one before.


def relay(log: Path) -> None:
    with contextlib.suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
    while chunk := os.read(0, 65536):
        with contextlib.suppress(OSError):
            with log.open("ab") as file:  # Each time, since logrotate may have moved it.
                file.write(chunk)
                size = file.tell()
            if size > MAX_LOG_SIZE:
                log.replace(f"{log}.1")
        with contextlib.suppress(OSError):
            while chunk:
                chunk = chunk[os.write(1, chunk) :]


if __name__ == "__main__":
    for signum in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(signum, signal.SIG_IGN)  # It ends when the server does, with its last words written.
    relay(Path(sys.argv[1]))
