"""Write a snapshot after each change, so that the change survives however the server ends."""

import contextlib
import logging
import os
import threading
from pathlib import Path
from typing import Any

from app.config.files import write_private
from app.registry.saved import JsonFormat, Occasion, Saved
from app.registry.torchserve_format import TorchServeFormat

log = logging.getLogger("relight.config")


class Snapshots:
    def __init__(self, file_format: JsonFormat | TorchServeFormat) -> None:
        self.problem = ""  # Why the last change is not in a snapshot yet.
        self._format = file_format
        self._latest: Any = None  # The format's contents. A file is written only when they change.
        self._file: Path | None = None  # The last that was written.

    def record(self, saved: Saved) -> None:
        """Unless this leaves a `problem`, SIGKILL cannot lose the change."""
        if (contents := self._format.contents(saved)) != self._latest:
            self._latest = contents
            self._write()

    def catch_up(self) -> None:
        if self.problem or (self._format.for_crashes and self._file and not self._file.exists()):
            self._write()

    def close(self) -> None:
        if self.problem:
            self._write()
        if not self.problem:
            self._write(last=True)
        elif not self._format.for_crashes:
            log.error("The last changes are lost. %s", self.problem)

    def _write(self, *, last: bool = False) -> None:
        if self._latest is None:
            return
        occasion: Occasion = "shutdown" if last else "snapshot" if self._file else "startup"
        try:
            if rendered := self._format.render(self._latest, occasion):
                write_private(*rendered)
                self._file = rendered[0]
                threading.Thread(target=self._sync, args=[self._file], name="snapshot", daemon=True).start()
        except OSError as error:
            problem = f"Cannot write a snapshot, so a restart would forget the last changes: {error}"
            if not self.problem:
                log.warning("%s", problem)
            self.problem = problem
        else:
            if self.problem:
                log.info("The snapshot is up to date again")
            self.problem = ""

    def _sync(self, file: Path) -> None:
        """The slow part. Older snapshots go only when the new one would survive a power cut."""
        with contextlib.suppress(OSError):
            for path in file, file.parent:
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            for old in self._format.replaced_by(file):
                old.unlink(missing_ok=True)
