"""Write a snapshot after each change, so that the change survives however the server ends."""

import contextlib
import logging
import os
import re
import threading
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from app.config.files import read_text, write_private
from app.config.settings import (
    ModelSettings,
    SettingsError,
    SnapshotNotes,
    TorchServeSettings,
    WorkflowSettings,
)
from app.config.torchserve.files import NOTES_KEY, format_properties, snapshots_in
from app.config.torchserve.model_json import write_snapshot
from app.config.validate import first_problem
from app.registry.model import Model
from app.registry.registry import Registry
from app.registry.saved import Saved
from app.registry.startup import parse_entries
from app.sources.hub.describe import PREFIX as HUB_PREFIX
from app.sources.opener import fallback_name

log = logging.getLogger("relight.config")

KEPT = 10

Occasion = Literal["startup", "snapshot", "shutdown"]


class Snapshots:
    def __init__(self, file_format: "JsonFormat | TorchServeFormat") -> None:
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


class JsonFormat:
    """Numbered files in a folder, each holding a `Saved`."""

    def __init__(self, folder: Path, *, for_crashes: bool = False) -> None:
        self._folder = folder
        self.for_crashes = for_crashes  # Then the folder is a temporary one, which may be cleaned.

    def read(self) -> Saved | None:
        for file in self._newest_first():
            try:
                return self.contents(Saved.model_validate_json(read_text(file)))
            except (SettingsError, ValidationError) as error:
                log.warning("Skipped the damaged snapshot %s: %s", file, first_problem(error))
        return None

    def contents(self, saved: Saved) -> Saved:
        return saved if self.for_crashes else saved.model_copy(update={"configured": None})

    def render(self, saved: Saved, occasion: Occasion) -> tuple[Path, str] | None:
        """The next file and its text, or None if it would say nothing new."""
        files = self._newest_first()
        if occasion == "shutdown" or (saved == Saved.nothing() and not files):
            return None
        number = int(files[0].stem) + 1 if files else 1
        return self._folder / f"{number:010}.json", saved.model_dump_json(indent=2, exclude_defaults=True)

    def replaced_by(self, file: Path) -> list[Path]:
        return [path for path in self._newest_first() if path <= file][KEPT:]

    def _newest_first(self) -> list[Path]:
        try:
            paths = sorted(self._folder.iterdir(), reverse=True)
        except OSError:
            return []
        return [path for path in paths if re.fullmatch(r"\d{10}\.json", path.name)]


def imported(settings: TorchServeSettings) -> Saved:
    """The snapshot was read as the configuration, so its models are among the settings already."""
    notes = settings.snapshot_notes if settings.snapshots else SnapshotNotes()
    workflows = settings.snapshot_workflows
    return Saved(format=1, models=[], workflows=workflows, choices=notes.choices, traffic=notes.traffic)


class Export(NamedTuple):
    properties: dict[str, str]
    models: list[tuple[str, ModelSettings]]  # Each with its version.
    workflows: list[WorkflowSettings]
    notes: SnapshotNotes


class TorchServeFormat:
    """Each of TorchServe's snapshots is a whole config.properties."""

    for_crashes = False

    def __init__(self, settings: TorchServeSettings, registry: Registry) -> None:
        self._settings = settings
        self._registry = registry
        earlier = snapshots_in(settings.snapshot_dir)
        self._stamp = int(earlier[0].name[:17]) if earlier else 0

    def contents(self, saved: Saved) -> Export:
        models = [(each.version, _full_entry(each)) for each in self._registry.models() if not each.workflow]
        models += [(each.version or f"unopened-{index}", each) for index, each in enumerate(self._unopened())]
        models = [(version, each) for version, each in models if not each.engine_settings]
        registered = {each.url for each in saved.models} | {*(self._settings.snapshot_notes.registered or ())}
        urls = sorted({each.url for _, each in models if each.url and each.url in registered})
        notes = SnapshotNotes(registered=urls, choices=saved.choices, traffic=saved.traffic)
        return Export(self._properties(), models, saved.workflows, notes)

    def render(self, export: Export, occasion: Occasion) -> tuple[Path, str]:
        # The newest snapshot must sort last, even if the clock has gone back.
        self._stamp = max(self._stamp + 1, int(datetime.now().strftime("%Y%m%d%H%M%S%f")[:17]))
        file = self._settings.snapshot_dir / f"{self._stamp}-{occasion}.cfg"
        added = {
            "model_snapshot": write_snapshot(file.name, export.models, export.workflows),
            NOTES_KEY: export.notes.model_dump_json(),
        }
        return file, format_properties(export.properties | added)

    def replaced_by(self, file: Path) -> list[Path]:
        return []  # TorchServe's users go back to old snapshots by name.

    def _unopened(self) -> list[ModelSettings]:
        """Those that only a snapshot can bring back. The next start finds the rest through load_models."""
        named = parse_entries(self._settings.load_models or [])
        unopened = (each.declared for failed in self._registry.unopened.values() for each in failed)
        return [each for each in unopened if each.name and each not in named]

    def _properties(self) -> dict[str, str]:
        """The next start loads the entries of load_models that these lack, and so retries the failed ones."""
        properties, errors = self._settings.snapshot_properties, self._registry.startup_errors
        if not (errors and "load_models" in properties):
            return properties
        entries = [entry.strip() for entry in properties["load_models"].split(",")]
        failed = [entry for entry in entries for m in parse_entries([entry]) if fallback_name(m) in errors]
        return properties | {"load_models": ",".join(entry for entry in entries if entry not in failed)}


def _full_entry(model: Model) -> ModelSettings:
    """TorchServe needs every one of these to read the snapshot."""
    if model.url.startswith(HUB_PREFIX):  # TorchServe cannot run it, and a lazy one may not know these yet.
        return model.declared
    now = {
        "batch_size": model.spec.batch_size,
        "max_batch_delay_ms": model.spec.max_batch_delay_ms,
        "response_timeout": model.spec.response_timeout_s,
        "startup_timeout": model.spec.startup_timeout_s,
    }
    return model.declared.model_copy(update=now)
