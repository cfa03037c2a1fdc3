"""Write a snapshot after each change, so that the change survives however the server ends."""

import contextlib
import logging
import os
import threading
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from app.config.files import write_private
from app.registry.saved import Occasion, Saved

log = logging.getLogger("relight.config")

Contents = TypeVar("Contents")


class SnapshotFormat(Protocol[Contents]):
    for_crashes: bool  # Its files are in the temporary folder, so they are written again if they vanish.

    def contents(self, saved: Saved) -> Contents:
        """What a file would hold. A new one is written only when this has changed."""

    def render(self, contents: Contents, occasion: Occasion, /) -> tuple[Path, str] | None:
        """The next file and its text, or None if it would say nothing new."""

    def replaced_by(self, file: Path) -> list[Path]:
        """The older files that can go once this one is on the disk."""


class Snapshots(Generic[Contents]):
    def __init__(self, file_format: SnapshotFormat[Contents]) -> None:
        self.problem = ""  # Why the last change is not in a snapshot yet.
        self._format = file_format
        self._latest: Contents | None = None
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
