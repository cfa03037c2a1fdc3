"""A child's output: how the child writes it to a pipe, and how the server logs it.

Nothing is buffered in the child, so the log is whole even if it dies. A line that Python writes starts
with a mark that holds its level and request; a line without one came from native code.
"""

import codecs
import io
import logging
import os
import re
import sys

from workers import logs

_MARKED = re.compile(r"\x1e(\d{1,3}) ([\w-]*)\x1f")
_NEWLINE = "\x1d"  # Inside one log record.
_ESCAPES = {ord(mark): ascii(mark)[1:-1] for mark in "\x1d\x1e\x1f"}  # A client's text may hold them too.


def _mark(level: int) -> str:
    return f"\x1e{level} {logs.current.tags.get('request', '')}\x1f"


def _write(text: str) -> None:
    data = text.encode(errors="backslashreplace")
    while data:
        data = data[os.write(1, data) :]


class _Stream(io.TextIOWrapper):
    def __init__(self, descriptor: int, level: int) -> None:
        super().__init__(io.FileIO(descriptor, "w", closefd=False), "utf-8", write_through=True)
        self._level = level
        self._mid_line = False

    def write(self, text: str) -> int:
        for line in filter(None, re.split(r"(?<=\n)", text.translate(_ESCAPES))):
            _write(line if self._mid_line else _mark(self._level) + line)
            self._mid_line = not line.endswith("\n")
        return len(text)


class _Records(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record).translate(_ESCAPES)
            _write(_mark(record.levelno) + text.replace("\n", _NEWLINE) + "\n")
        except Exception:
            self.handleError(record)


def redirect(pipe: int) -> None:
    """In the child: send standard output, standard error and logging down `pipe`."""
    os.dup2(pipe, 1)
    os.dup2(pipe, 2)
    sys.stdout, sys.stderr = _Stream(1, logging.INFO), _Stream(2, logging.WARNING)
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_Records()], force=True)


class OutputLog(logs.LineLog):
    """In the server: log what comes out of that pipe."""

    def __init__(self, tags: logs.Tags) -> None:
        super().__init__(logging.INFO)
        self._tags = tags
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, data: bytes) -> None:
        self.write(self._decoder.decode(data))

    def _log(self, line: str) -> None:
        # A mark also starts a new record when the text before it never ended its line.
        parts = [str(self._level), "", *_MARKED.split(line)]
        for level, request, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            if shown := logs.visible(text):
                tags = self._tags | {"request": request} if request else self._tags
                self._emit(int(level), shown.replace(_NEWLINE, "\n"), tags)

    def _emit(self, level: int, text: str, tags: logs.Tags) -> None:
        logs.handler_log.log(level, "%s", text, extra=tags)
