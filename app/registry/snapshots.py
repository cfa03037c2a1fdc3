"""Snapshots: what was registered survives a restart, however the server ended."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import threading
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ValidationError

from app.config.files import read_text, write_private
from app.config.properties import format_properties
from app.config.settings import ModelSettings, Settings, SettingsError, TorchServeSettings, WorkflowSettings
from app.config.state import state_dir
from app.config.torchserve.files import snapshots_in
from app.config.torchserve.model_json import write_snapshot
from app.registry.sources import fallback_name
from app.registry.startup import declared_models

if TYPE_CHECKING:
    from app.registry.model import Model
    from app.registry.registry import Registry

log = logging.getLogger("relight.config")

KEPT = 10  # Of our own format. TorchServe's users go back to old snapshots by name, so those all stay.
_OUR_NAME = re.compile(r"\d{10}\.json")

_Versions = list[tuple[str, ModelSettings]]


class _Document(BaseModel):
    format: Literal[1]
    models: list[ModelSettings]
    workflows: list[WorkflowSettings] = []


class Snapshots:
    """Under the `torchserve` command a snapshot is a whole configuration, which the next start reads.

    Otherwise it holds only what the API registered, for `restore`.
    """

    def __init__(self, settings: Settings) -> None:
        self.workflows: list[WorkflowSettings] = []  # Read it after `restore`; set it before `record`.
        self._enabled = settings.snapshots
        self._torchserve = settings if isinstance(settings, TorchServeSettings) else None
        self._folder = (
            self._torchserve.snapshot_dir if self._torchserve else state_dir(settings) / "snapshots"
        )
        self._recorded: tuple[_Versions, list[WorkflowSettings]] | None = None
        self._configured = settings.models
        self._properties: dict[str, str] = {}
        self._serial = 0

    def restore(self) -> list[ModelSettings]:
        """Return the models to add to the configuration's."""
        if self._torchserve:
            self.workflows = list(self._torchserve.snapshot_workflows)
            return []
        for file in self._our_files() if self._enabled else []:
            try:
                document = _Document.model_validate_json(read_text(file))
            except (SettingsError, ValidationError) as error:
                log.warning("Skipped the damaged snapshot %s: %s", file, _brief(error))
            else:
                self.workflows = document.workflows
                return document.models
        return []

    def record(self, registry: Registry) -> None:
        """Write a snapshot if anything changed. Once this returns, SIGKILL cannot lose it."""
        if (
            not self._enabled or not registry.started
        ):  # Half of the start-up models would replace all of them.
            return
        if self._torchserve:
            self._properties = _without_failed(self._torchserve.snapshot_properties, registry)
        state = self._versions(registry), list(self.workflows)
        if state != self._recorded and self._write("snapshot" if self._recorded else "startup", *state):
            self._recorded = state

    def close(self) -> None:
        """Stop recording, so that unloading the models is not taken for a change."""
        if self._enabled and self._torchserve and self._recorded:
            self._write("shutdown", *self._recorded)
        self._enabled = False

    def _versions(self, registry: Registry) -> _Versions:
        models = [model for model in registry.models() if not model.workflow]
        models = [model for model in models if self._torchserve or model.from_api]
        # One start without the store mounted must not forget what was in it.
        unopened = [model for each in registry.unopened.values() for model in each]
        return [(model.version, self._entry(model, registry)) for model in models] + [
            (model.version or f"unopened-{index}", model)
            for index, model in enumerate(unopened)
            if self._torchserve or model not in self._configured
        ]

    def _entry(self, model: Model, registry: Registry) -> ModelSettings:
        now = {"name": model.name, "default_version": registry.is_default(model)}
        now |= {"min_workers": model.pool.min_workers, "max_workers": model.pool.max_workers}
        if self._torchserve:  # TorchServe needs every one of these to read the snapshot.
            now |= {
                "batch_size": model.spec.batch_size,
                "max_batch_delay_ms": model.spec.max_batch_delay_ms,
                "response_timeout": model.spec.response_timeout_s,
                "startup_timeout": model.spec.startup_timeout_s,
            }
        return model.declared.model_copy(update=now)

    def _write(self, kind: str, models: _Versions, workflows: list[WorkflowSettings]) -> bool:
        try:
            if self._torchserve:
                file = self._folder / f"{self._next_stamp()}-{kind}.cfg"
                listed = {"model_snapshot": write_snapshot(file.name, models, workflows)}
                text = format_properties(self._properties | listed)
            elif models or workflows or self._our_files():
                file = self._folder / f"{self._next_number():010}.json"
                document = _Document(format=1, models=[model for _, model in models], workflows=workflows)
                text = document.model_dump_json(indent=2, exclude_defaults=True)
            else:
                return True
            write_private(file, text)
        except OSError as error:
            log.warning("Cannot write a snapshot, so a restart will forget this change: %s", error)
            return False
        threading.Thread(target=self._settle, args=[file], name="snapshot", daemon=True).start()
        return True

    def _settle(self, file: Path) -> None:
        """The slow part. Older snapshots go only when the new one would survive a power cut."""
        with contextlib.suppress(OSError):
            for path in file, self._folder:
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            for old in [path for path in self._our_files() if path <= file][KEPT:]:
                old.unlink(missing_ok=True)

    def _our_files(self) -> list[Path]:
        """Newest first."""
        try:
            return sorted(
                (path for path in self._folder.iterdir() if _OUR_NAME.fullmatch(path.name)), reverse=True
            )
        except OSError:
            return []

    def _next_number(self) -> int:
        return max((int(file.stem) for file in self._our_files()), default=0) + 1

    def _next_stamp(self) -> int:
        """The time, unless the clock has gone back: the newest snapshot must also sort last."""
        if not self._serial:
            self._serial = max((int(file.name[:17]) for file in snapshots_in(self._folder)), default=0)
        self._serial = max(self._serial + 1, int(datetime.now().strftime("%Y%m%d%H%M%S%f")[:17]))
        return self._serial


def _without_failed(properties: dict[str, str], registry: Registry) -> dict[str, str]:
    """The next start loads the entries of load_models that the snapshot lacks, and so tries these again."""
    if not (registry.startup_errors and "load_models" in properties):
        return properties
    entries = [entry.strip() for entry in properties["load_models"].split(",")]
    loaded = [entry for entry in entries if _name_of(entry) not in registry.startup_errors]
    return properties | {"load_models": ",".join(loaded)}


def _name_of(entry: str) -> str:
    (declared, *_) = declared_models(Settings(load_models=[entry])) or [ModelSettings(name=entry)]
    return declared.name or fallback_name(declared)


def _brief(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return " ".join([*map(str, first["loc"]), first["msg"]])
