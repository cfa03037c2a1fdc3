"""Snapshots: what was registered survives a restart, however the server ended."""

import contextlib
import logging
import os
import threading
from pathlib import Path

from app.config.files import write_private
from app.config.settings import DefaultChoice, ModelSettings, Settings, TorchServeSettings, WorkflowSettings
from app.config.traffic import TrafficChoice
from app.registry.registry import Registry
from app.registry.snapshot_formats import Contents, Occasion, OwnFormat, TorchServeFormat

log = logging.getLogger("relight.config")


class Snapshots:
    def __init__(self, settings: Settings) -> None:
        self.workflows: list[WorkflowSettings] = []  # Read it after `restore`; set it before `record`.
        self.choices: dict[str, DefaultChoice] = {}  # Read it after `restore`.
        self.traffic: dict[str, TrafficChoice] = {}  # This too.
        self.problem = ""  # Why the last change is not in a snapshot yet.
        self._enabled = settings.snapshots
        self._format = (
            TorchServeFormat(settings) if isinstance(settings, TorchServeSettings) else OwnFormat(settings)
        )
        self._recorded: Contents | None = None
        self._latest: Contents | None = None

    def restore(self) -> list[ModelSettings]:
        """Return the models to add to the configuration's."""
        saved = self._format.read()
        self.workflows, self.choices, self.traffic = saved.workflows, saved.choices, saved.traffic
        return saved.models

    def record(self, registry: Registry) -> None:
        """Write a snapshot if anything changed. Unless that leaves a `problem`, SIGKILL cannot lose it."""
        # During start-up, half of the models would replace all of them.
        if self._enabled and registry.started:
            self._latest = self._format.contents(registry, list(self.workflows))
            self.catch_up()

    def catch_up(self) -> None:
        """Write the last change, if it is not written yet."""
        if not (self._enabled and self._latest):
            return
        if self._latest == self._recorded or self._write(
            "snapshot" if self._recorded else "startup", self._latest
        ):
            if self.problem:
                log.info("The snapshot is up to date again")
            self._recorded, self.problem = self._latest, ""

    def close(self) -> None:
        """Stop recording, so that unloading the models is not taken for a change."""
        self.catch_up()
        if self.problem:
            log.error("The last changes are lost. %s", self.problem)
        elif self._enabled and self._recorded:
            self._write("shutdown", self._recorded)
        self._enabled = False

    def _write(self, occasion: Occasion, contents: Contents) -> bool:
        try:
            if (rendered := self._format.render(occasion, contents)) is None:
                return True
            file, text = rendered
            write_private(file, text)
        except OSError as error:
            problem = f"Cannot write a snapshot, so a restart would forget the last changes: {error}"
            if not self.problem:
                log.warning("%s", problem)
            self.problem = problem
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
