"""One thread formats and writes every line, so that no disk ever holds up a request."""

import atexit
import functools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from app.logfiles.files import append

log = logging.getLogger("relight")

MAX_WAITING = 50_000  # Events for one file. Further ones are dropped, and counted.
INTERVAL_S = 0.1
EXIT_TIMEOUT_S = 2
_EVENTS_AT_ONCE = 200  # Formatting holds the GIL, so the event loop gets it back after this many.


class LogFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting: deque[tuple[Callable[..., str], tuple[Any, ...]]] = deque()
        self._dropped = 0
        self._state = "new"

    def add(self, render: Callable[..., str], *facts: Any) -> None:
        """Have `render(*facts)` appended soon. It takes no lock, so any thread may be interrupted in it."""
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append((render, facts))
        else:
            self._dropped += 1

    def flush(self) -> None:
        if not self._waiting and self._state != "new":  # An empty file is made at once, for `tail -f`.
            return
        lines = []
        for count in range(1, len(self._waiting) + 1):
            render, facts = self._waiting.popleft()
            try:  # noqa: SIM105  # `contextlib.suppress` would cost as much as a short line does.
                lines.append(render(*facts))
            except (TypeError, ValueError, AttributeError):  # A handler's malformed metric.
                pass
            if not count % _EVENTS_AT_ONCE:
                time.sleep(0)
        try:
            append(self.path, "".join(lines))
        except OSError as error:
            self._dropped += len(lines)
            if self._state != "failing":
                log.warning("Cannot write %s, so its lines are dropped: %s", self.path, error.strerror)
            self._state = "failing"
            return
        self._state = "working"
        if dropped := self._dropped:
            self._dropped -= dropped
            log.warning("%d events could not be written to %s", dropped, self.path)


class _Writer:
    def __init__(self) -> None:
        self.files: dict[Path, LogFile] = {}
        self._asked: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="log-files", daemon=True).start()
        atexit.register(self.flush)

    def flush(self) -> None:
        self._asked.put(done := threading.Event())
        done.wait(EXIT_TIMEOUT_S)

    def _run(self) -> None:
        while True:
            try:
                asked = self._asked.get(timeout=INTERVAL_S)
            except queue.Empty:
                asked = None
            for file in list(self.files.values()):
                file.flush()
            if asked:
                asked.set()


_writer = functools.cache(_Writer)


def log_file(path: Path) -> LogFile:
    """The process's one queue for this file."""
    return _writer().files.setdefault(path, LogFile(path))


def flush() -> None:
    """Write what is waiting. A process that leaves through `os._exit` has to call this itself."""
    if _writer.cache_info().currsize:
        _writer().flush()
