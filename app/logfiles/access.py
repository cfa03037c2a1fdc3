"""access_log.log: a line for each request, over HTTP or gRPC."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from app.logfiles.files import stamp
from app.logfiles.writer import log_file

MAX_PATH_CHARS = 1000


class AccessLog:
    def __init__(self, folder: Path) -> None:
        self._file = log_file(folder / "access_log.log")

    def add(self, scope: Mapping[str, Any], status: int) -> None:
        """`scope` is ASGI's. The query is left out, since it may hold a signed URL."""
        taken_s = time.monotonic() - scope["relight.arrived"]
        request = scope["method"], scope["path"][:MAX_PATH_CHARS], scope["http_version"]
        self._file.add(_line, time.time(), scope.get("client"), request, status, taken_s)


def _line(
    moment: float, client: tuple[str, int] | None, request: tuple[str, str, str], status: int, taken_s: float
) -> str:
    method, path, version = request
    peer = f"/{quote(client[0], ':[]')}:{client[1]}" if client else "0.0.0.0"  # A proxy's header may set it.
    path = quote(path, "/:", errors="replace")
    return f'{stamp(moment)} - {peer} "{method} {path} HTTP/{version}" {status} {int(taken_s * 1000)}\n'
