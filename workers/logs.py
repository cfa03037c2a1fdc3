"""Tags for log records, and a handler's printed text as log records."""

import logging
import threading
from typing import TypedDict

log = logging.getLogger("relight")
handler_log = logging.getLogger("relight.handler")

MAX_LINE_CHARS = 65_536  # A longer line is logged in parts.


class Tags(TypedDict, total=False):
    model: str
    worker: int
    request: str  # The first of its batch.


class LineLog:
    """Gathers text and logs each line as it is completed."""

    def __init__(self, level: int) -> None:
        self._level = level
        self._partial = ""

    def write(self, text: str) -> None:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            self._log(line)
        if len(self._partial) > MAX_LINE_CHARS:
            self.flush()

    def flush(self) -> None:
        line, self._partial = self._partial, ""
        self._log(line)

    def _log(self, line: str) -> None:
        if shown := visible(line):
            handler_log.log(self._level, "%s", shown)


class _Current(threading.local):
    """Whose work this thread is doing. Every record that it logs, a handler's too, gets these tags."""

    def __init__(self) -> None:
        self.tags: Tags = {}
        self.stdout = LineLog(logging.INFO)
        self.stderr = LineLog(logging.WARNING)


current = _Current()


def visible(line: str) -> str:
    """What a terminal would end up showing: a progress bar redraws itself after each carriage return."""
    return line.rstrip().rpartition("\r")[2]
