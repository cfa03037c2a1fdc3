"""The log on standard error: one line for each event, as text or JSON. It never blocks whoever logs."""

import contextlib
import json
import logging
import os
import queue
import re
import select
import threading
import time

from workers import logs

MAX_WAITING_BYTES = 8 * 2**20  # Further lines are dropped, and counted.
FLUSH_TIMEOUT_S = 2.0

_STDERR = 2
_TAGS = ("model", "worker", "request")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class Lines(logging.Formatter):
    """Tags each event with its model, worker and request."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        tags = {tag: getattr(record, tag) for tag in _TAGS if hasattr(record, tag)} or logs.current.tags
        traceback = getattr(record, "traceback", "")
        if record.exc_info:
            traceback = self.formatException(record.exc_info)
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        moment, message = f"{second}.{int(record.msecs):03d}Z", record.getMessage()
        fields = record.__dict__.get("fields") if record.name == "relight" else None
        if self._as_json:
            event = {"time": moment, "level": record.levelname.lower(), **tags, "message": message}
            event |= fields or {}
            return json.dumps(event | ({"traceback": traceback} if traceback else {}), default=str)
        message += "".join(f" {name}={value}" for name, value in (fields or {}).items() if name != "status")
        labels = "".join(f" {tag}={value}" for tag, value in tags.items())
        text = f"{moment} {record.levelname:<7}{labels} {message}\n{traceback}".rstrip()
        # Further lines are indented and controls escaped, so that nobody's text can pass for an event.
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text).replace("\n", "\n    ")


class StandardError(logging.Handler):
    """Writes a line at once if that cannot block, so that a crash loses nothing. Otherwise a thread does."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0  # Since the process started.
        self._reported = 0
        self._waiting: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        # The thread's backlog is their difference. Only the thread adds to the second.
        self._queued_bytes = self._written_bytes = 0
        self._direct = threading.Lock()
        self._thread_started = threading.Lock()

    def handle(self, record: logging.LogRecord) -> bool:
        """Unlike other handlers it waits for no lock, since the holder could be stuck."""
        try:
            line = self._encode(record)
            if not self._write_now(line):
                self._write_later(line)
        except Exception:
            self.handleError(record)
        return True

    def flush(self) -> None:
        """Wait, within a limit, for the lines so far to be written."""
        if self._queued_bytes > self._written_bytes:
            self._waiting.put(reached := threading.Event())
            reached.wait(FLUSH_TIMEOUT_S)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _write_now(self, line: bytes) -> bool:
        backlog = self._queued_bytes > self._written_bytes
        if backlog or len(line) > select.PIPE_BUF or not self._direct.acquire(blocking=False):
            return False
        try:
            if not select.select([], [_STDERR], [], 0)[1]:
                return False
            os.write(_STDERR, line)
        except OSError:
            self.dropped += 1  # Whoever read the log has gone, which is no reason to fail a request.
        finally:
            self._direct.release()
        return True

    def _write_later(self, line: bytes) -> None:
        if self._queued_bytes - self._written_bytes > MAX_WAITING_BYTES:
            self.dropped += 1
            return
        size = len(line)  # With no call inside it, the addition is never interleaved with another.
        self._queued_bytes += size
        self._waiting.put(line)
        if self._thread_started.acquire(blocking=False):
            threading.Thread(target=self._write_backlog, name="log", daemon=True).start()

    def _write_backlog(self) -> None:
        while True:
            if isinstance(line := self._waiting.get(), threading.Event):
                line.set()
                continue
            with self._direct:
                _write_all(line)
                if self._waiting.empty() and (count := self.dropped - self._reported):
                    self._reported += count
                    message = f"{count} lines of the log were dropped, because nothing was reading it"
                    _write_all(self._encode(logging.makeLogRecord({"msg": message, "levelname": "WARNING"})))
            self._written_bytes += len(line)


def _write_all(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            select.select([], [_STDERR], [])  # Another program may have made the descriptor non-blocking.
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(_STDERR, data) :]


output = StandardError()  # A process has one standard error, and so one backlog.
