"""The log: one line for each event, as text or JSON, tagged with its model, worker and request."""

import json
import logging
import re
import sys
import time
from typing import Any, TextIO

from app.config.settings import Settings
from workers import logs

_TAGS = ("model", "worker", "request")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def configure_logging(settings: Settings) -> None:
    """Safe to call again. Our loggers stay apart from the root logger, which handlers feel free to change."""
    if not isinstance(sys.stdout, _Printed):
        sys.stdout, sys.stderr = _Printed(sys.stdout, "stdout"), _Printed(sys.stderr, "stderr")
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    output = _Output(as_json=settings.log_format == "json", level=level if level > logging.INFO else 0)
    for name in ("relight", "app", "workers", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [output], False
        logger.setLevel(level)
    logs.handler_log.setLevel(logging.DEBUG)  # A child has already applied its handler's own levels.
    root = logging.getLogger()
    root.handlers = [output]
    root.setLevel(min(level, logging.INFO))  # Handlers count on INFO, as in TorchServe.
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # The client hears of its bad form.
    # uvicorn's access log is slow, and shows signed URLs. The `access_log` setting gives ours.
    access = logging.getLogger("uvicorn.access")
    access.handlers, access.propagate = [], False


class _Output(logging.Handler):
    def __init__(self, *, as_json: bool, level: int) -> None:
        super().__init__(level)
        self._as_json = as_json
        self._stream: TextIO = getattr(sys.stderr, "original", sys.stderr)

    def handle(self, record: logging.LogRecord) -> bool:
        # No lock: a thread that is interrupted while it holds one could silence, and stop, all the others.
        try:
            self._stream.write(self.format(record) + "\n")
            self._stream.flush()
        except (OSError, ValueError):
            pass  # Whoever read the log has gone, which is no reason to fail a request.
        except Exception:
            self.handleError(record)
        return True

    def format(self, record: logging.LogRecord) -> str:
        tags = {tag: getattr(record, tag) for tag in _TAGS if hasattr(record, tag)} or logs.current.tags
        traceback = getattr(record, "traceback", "")
        if record.exc_info:
            traceback = logging.Formatter().formatException(record.exc_info)
        moment = (
            time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03d}Z"
        )
        if self._as_json:
            event = {
                "time": moment,
                "level": record.levelname.lower(),
                **tags,
                "message": record.getMessage(),
            }
            return json.dumps(event | ({"traceback": traceback} if traceback else {}), default=str)
        labels = "".join(f" {tag}={value}" for tag, value in tags.items())
        text = f"{moment} {record.levelname:<7}{labels} {record.getMessage()}\n{traceback}".rstrip()
        # Further lines are indented and controls escaped, so that nobody's text can pass for an event.
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text).replace("\n", "\n    ")


class _Printed:
    """Stands in for a standard stream. What a worker's thread prints is logged; the rest passes through."""

    def __init__(self, original: TextIO, name: str) -> None:
        self.original = original
        self._name = name

    def write(self, text: str) -> int:
        if not logs.current.tags:
            return self.original.write(text)
        getattr(logs.current, self._name).write(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)
