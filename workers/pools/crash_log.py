"""A segfault in a thread ends the server. This leaves the evidence, and reads it at the next start.

Each server keeps one locked file. It lists which thread runs which model, and `faulthandler` adds every
thread's stack if the process crashes. Serving a request writes nothing.
"""

import contextlib
import faulthandler
import fcntl
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from workers.failures import clip, in_handler
from workers.logs import log

_WORKER = re.compile(r"^worker ([0-9a-f]+) (\w+) (.+)$", re.MULTILINE)
_STACK = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)


class CrashLog:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                if self._folder is not None:
                    self._start(self._folder, stack)
            except OSError as error:
                log.warning("A crash could not be explained at the next start: %s", error)
            if self._descriptor is None and not faulthandler.is_enabled():
                faulthandler.enable(2)
            yield

    def note_thread(self, identity: str, label: str) -> None:
        """The calling thread is about to run this model."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # A full disk must not keep a worker from starting.
                os.write(self._descriptor, f"worker {threading.get_ident():x} {identity} {label}\n".encode())

    def suspects(self, identity: str) -> bool:
        return self._folder is not None and os.path.exists(self._folder / f"suspect-{identity}")

    def _start(self, folder: Path, stack: contextlib.ExitStack) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for leftover in folder.glob("running-*"):
            with (
                contextlib.suppress(BlockingIOError, FileNotFoundError),
                leftover.open(errors="replace") as file,
            ):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Refused while its server lives.
                _report(file.read(), folder)
                leftover.unlink()
        descriptor, name = tempfile.mkstemp(prefix="running-", dir=folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        faulthandler.enable(descriptor)
        self._descriptor = descriptor
        stack.callback(self._stop, descriptor, Path(name))

    def _stop(self, descriptor: int, file: Path) -> None:
        faulthandler.enable(2)
        self._descriptor = None
        file.unlink(missing_ok=True)
        os.close(descriptor)


def _report(record: str, folder: Path) -> None:
    fatal = _FATAL.search(record)
    if fatal is None:
        return  # It was killed, and did not crash.
    workers = {int(thread, 16): (identity, label) for thread, identity, label in _WORKER.findall(record)}
    running = [
        (kind, workers[int(thread, 16)], frames)
        for kind, thread, frames in _STACK.findall(record)
        if int(thread, 16) in workers and (kind == "Current thread" or in_handler(frames))
    ]
    # A crash in one of torch's own threads names no worker, so all that were running are suspects.
    guilty = [entry for entry in running if entry[0] == "Current thread"] or running
    for _, (identity, label), frames in guilty:
        (folder / f"suspect-{identity}").write_text(f"{label}\n{fatal[0]}\n{frames}")
        message = "The last server crashed (%s) while this model was running in a thread"
        log.error(message, fatal[1], extra={"model": label, "traceback": frames})
    if not guilty:
        dump = clip(record[fatal.start() :])
        log.error("The last server crashed (%s) outside any model", fatal[1], extra={"traceback": dump})
