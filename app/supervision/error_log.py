"""How a process outside the server adds to the server's log."""

import logging
from dataclasses import dataclass
from pathlib import Path

from app.logfiles.files import append_event
from app.logfiles.standard_error import Lines, output


@dataclass(frozen=True)
class ErrorLog:
    as_json: bool
    log_dir: Path | None  # Where ts_log.log is, under `torchserve`.

    def write(self, message: str, *, model: str = "", stack: str = "") -> None:
        if self.log_dir:
            append_event(self.log_dir, "ERROR", f"{model}: {message}\n{stack}".removeprefix(": "))
        record = {"msg": message, "levelname": "ERROR", "traceback": stack}
        output.setFormatter(Lines(as_json=self.as_json))
        output.handle(logging.makeLogRecord(record | ({"model": model} if model else {})))
        output.flush()
