"""The log as ts_log.log, the handlers' share of it as model_log.log, and the requests as access_log.log."""

import functools
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from app.config.settings import Settings, TorchServeSettings
from app.logfiles.files import event_line, stamp
from app.logfiles.writer import log_file
from workers import logs

MAX_PATH_CHARS = 1000
_OUR_LOGGERS = ("relight", "app", "workers", "uvicorn")
_quoted = functools.lru_cache(maxsize=64)(functools.partial(quote, errors="replace"))


def file_handlers(settings: Settings) -> list[logging.Handler]:
    """The handler for these files, if the settings ask for them."""
    folder = settings.log_dir if isinstance(settings, TorchServeSettings) else None
    return [_Events(folder, settings.log_level)] if folder else []


def worker_name(worker_id: object, label: str) -> str:
    """As in `W-9000-resnet_1.0`."""
    return f"W-{worker_id}-{label.replace('/', '_')}"


class _Events(logging.Handler):
    def __init__(self, folder: Path, level: str) -> None:
        super().__init__(level.upper() if level in ("warning", "error") else 0)
        self._everything = log_file(folder / "ts_log.log")
        self._from_handlers = log_file(folder / "model_log.log")

    def handle(self, record: logging.LogRecord) -> bool:
        """It takes no lock: a thread that is interrupted while it holds one would stop all the others."""
        try:
            self._add(record)
        except Exception:
            self.handleError(record)
        return True

    def _add(self, record: logging.LogRecord) -> None:
        tags = vars(record) if hasattr(record, "model") else logs.current.tags
        trace = getattr(record, "traceback", "")
        if record.exc_info:
            trace = logging.Formatter().formatException(record.exc_info)
        text, thread, logger = f"{record.getMessage()}\n{trace}", "main", record.name
        if "worker" in tags:
            thread = worker_name(tags["worker"], str(tags.get("model")))
        elif "model" in tags:
            text = f"{tags['model']}: {text}"
        ours = logger != logs.handler_log.name and logger.partition(".")[0] in _OUR_LOGGERS
        if "worker" in tags and not ours:
            thread += "-stdout" if record.levelno < logging.WARNING else "-stderr"
            logger = "MODEL_LOG"
        # TorchServe's users look in model_log.log for a handler's traceback.
        if "worker" in tags and (trace or not ours):
            self._from_handlers.add(event_line, record.created, record.levelname, thread, "MODEL_LOG", text)
        self._everything.add(event_line, record.created, record.levelname, thread, logger, text)


class AccessLog:
    def __init__(self, folder: Path) -> None:
        self._file = log_file(folder / "access_log.log")

    def add(self, scope: Mapping[str, Any], status: int) -> None:
        """`scope` is ASGI's. The query is left out, since it may hold a signed URL."""
        taken_s = time.monotonic() - scope["relight.arrived"]
        request = scope["method"], scope["path"][:MAX_PATH_CHARS], scope["http_version"]
        self._file.add(_access_line, time.time(), scope.get("client"), request, status, taken_s)


def _access_line(
    moment: float, client: tuple[str, int] | None, request: tuple[str, str, str], status: int, taken_s: float
) -> str:
    method, path, version = request
    peer = f"/{_quoted(client[0], ':[]')}:{client[1]}" if client else "0.0.0.0"  # A proxy may set it.
    path = _quoted(path, "/:")
    return f'{stamp(moment)} - {peer} "{method} {path} HTTP/{version}" {status} {int(taken_s * 1000)}\n'
