"""Snapshots: what was registered survives a restart, however the server ended."""

import contextlib
import logging
import os
import threading
from pathlib import Path

from app.config.files import write_private
from app.config.settings import ModelSettings, Settings, TorchServeSettings, WorkflowSettings
from app.registry.registry import Registry
from app.registry.snapshot_formats import Contents, Occasion, OwnFormat, TorchServeFormat

log = logging.getLogger("relight.config")


class Snapshots:
    def __init__(self, settings: Settings) -> None:
        self.workflows: list[WorkflowSettings] = []  # Read it after `restore`; set it before `record`.
        self._enabled = settings.snapshots
        self._format = (
            TorchServeFormat(settings) if isinstance(settings, TorchServeSettings) else OwnFormat(settings)
        )
        self._recorded: Contents | None = None

    def restore(self) -> list[ModelSettings]:
        """Return the models to add to the configuration's."""
        models, self.workflows = self._format.read()
        return models

    def record(self, registry: Registry) -> None:
        """Write a snapshot if anything changed. Once this returns, SIGKILL cannot lose it."""
        # During start-up, half of the models would replace all of them.
        if not (self._enabled and registry.started):
            return
        contents = Contents(self._format.versions(registry), list(self.workflows))
        if contents != self._recorded and self._write("snapshot" if self._recorded else "startup", contents):
            self._recorded = contents

    def close(self) -> None:
        """Stop recording, so that unloading the models is not taken for a change."""
        if self._enabled and self._recorded:
            self._write("shutdown", self._recorded)
        self._enabled = False

    def _write(self, occasion: Occasion, contents: Contents) -> bool:
        try:
            if (rendered := self._format.render(occasion, contents)) is None:
                return True
            file, text = rendered
            write_private(file, text)
        except OSError as error:
            log.warning("Cannot write a snapshot, so a restart will forget this change: %s", error)
            return False
        threading.Thread(target=self._settle, args=[file], name="snapshot", daemon=True).start()
        return True

    def _settle(self, file: Path) -> None:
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
