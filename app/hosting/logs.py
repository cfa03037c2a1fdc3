"""Where this process's log goes, and what a worker's thread prints."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from app.config.settings import Settings, TorchServeSettings
from app.logfiles import writer
from app.logfiles.events import file_handlers
from app.logfiles.standard_error import Lines, output
from app.supervision.error_log import ErrorLog
from workers import logs


def configure_logging(settings: Settings) -> None:
    """Safe to call again. Our loggers stay apart from the root logger, which handlers feel free to change."""
    if not isinstance(sys.stdout, _Printed):
        sys.stdout, sys.stderr = _Printed(sys.stdout, "stdout"), _Printed(sys.stderr, "stderr")
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    output.setFormatter(Lines(as_json=settings.log_format == "json"))
    output.setLevel(level if level > logging.INFO else 0)
    handlers = [output, *file_handlers(settings)]
    for name in ("relight", "app", "workers", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = list(handlers), False
        logger.setLevel(level)
    logs.handler_log.setLevel(logging.DEBUG)  # A child has already applied its handler's own levels.
    root = logging.getLogger()
    root.handlers = handlers
    root.setLevel(min(level, logging.INFO))  # Handlers count on INFO, as in TorchServe.
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # The client hears of its bad form.
    # uvicorn's access log is slow, and shows signed URLs. The `access_log` setting gives ours.
    access = logging.getLogger("uvicorn.access")
    access.handlers, access.propagate = [], False


def error_log_for(settings: Settings) -> ErrorLog:
    log_dir = settings.log_dir if isinstance(settings, TorchServeSettings) else None
    return ErrorLog(settings.log_format == "json", log_dir)


def flush_logs() -> None:
    """Wait, within a limit, for the lines that are still on their way."""
    writer.flush()
    output.flush()


@contextlib.contextmanager
def flushing_logs() -> Iterator[None]:
    """uvicorn ends by the signal that stopped it, and so runs no exit hooks."""
    try:
        yield
    finally:
        flush_logs()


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
