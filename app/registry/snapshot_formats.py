"""What a snapshot holds and what it is called, at each of the two front doors."""

import logging
import re
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from app.config.files import read_text
from app.config.settings import (
    DefaultChoice,
    ModelSettings,
    Settings,
    SettingsError,
    SnapshotNotes,
    TorchServeSettings,
    WorkflowSettings,
)
from app.config.state import state_dir
from app.config.torchserve.files import NOTES_KEY, snapshots_in
from app.config.torchserve.model_json import write_snapshot
from app.config.torchserve.properties import format_properties
from app.config.traffic import TrafficChoice
from app.config.validate import first_problem
from app.registry import traffic
from app.registry.model import Model
from app.registry.registry import Registry
from app.registry.startup import parse_entries
from app.sources.opener import fallback_name

log = logging.getLogger("relight.config")

KEPT = 10  # Of our own format.

Occasion = Literal["startup", "snapshot", "shutdown"]
Versions = list[tuple[str, ModelSettings]]


class Contents(NamedTuple):
    models: Versions
    workflows: list[WorkflowSettings]
    notes: SnapshotNotes


class Document(BaseModel):
    format: Literal[1]
    models: list[ModelSettings]
    workflows: list[WorkflowSettings] = []
    choices: dict[str, DefaultChoice] = {}
    traffic: dict[str, TrafficChoice] = {}


class OwnFormat:
    """Only what the API registered, to be added to what the configuration names."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = state_dir(settings) / "snapshots"

    def read(self) -> Document:
        for file in self._files() if self._settings.snapshots else []:
            try:
                return Document.model_validate_json(read_text(file))
            except (SettingsError, ValidationError) as error:
                log.warning("Skipped the damaged snapshot %s: %s", file, first_problem(error))
        return Document(format=1, models=[])

    def contents(self, registry: Registry, workflows: list[WorkflowSettings]) -> Contents:
        listed = [(model.version, model.declared) for model in _listed(registry) if model.from_api]
        listed += [pair for pair in _unopened(registry) if pair[1] not in self._settings.models]
        return Contents(listed, workflows, _notes(registry))

    def render(self, occasion: Occasion, contents: Contents) -> tuple[Path, str] | None:
        """None when a file would say nothing new."""
        files = self._files()
        if occasion == "shutdown" or not (
            contents.models or contents.workflows or contents.notes != SnapshotNotes() or files
        ):
            return None
        number = int(files[0].stem) + 1 if files else 1
        models, notes = [model for _, model in contents.models], contents.notes
        document = Document(
            format=1,
            models=models,
            workflows=contents.workflows,
            choices=notes.choices,
            traffic=notes.traffic,
        )
        return self._folder / f"{number:010}.json", document.model_dump_json(indent=2, exclude_defaults=True)

    def replaced_by(self, file: Path) -> list[Path]:
        return [path for path in self._files() if path <= file][KEPT:]

    def _files(self) -> list[Path]:
        """Newest first."""
        try:
            paths = sorted(self._folder.iterdir(), reverse=True)
        except OSError:
            return []
        return [path for path in paths if re.fullmatch(r"\d{10}\.json", path.name)]


class TorchServeFormat:
    """A whole configuration, which the next start reads in place of config.properties."""

    def __init__(self, settings: TorchServeSettings) -> None:
        self._settings = settings
        self._properties = settings.snapshot_properties
        self._stamp = 0

    def read(self) -> Document:
        """Its models are among the settings already."""
        workflows = self._settings.snapshot_workflows
        notes = self._settings.snapshot_notes if self._settings.snapshots else SnapshotNotes()
        return Document(
            format=1, models=[], workflows=workflows, choices=notes.choices, traffic=notes.traffic
        )

    def contents(self, registry: Registry, workflows: list[WorkflowSettings]) -> Contents:
        self._properties = _without_failed(self._settings.snapshot_properties, registry)
        listed = [(model.version, _full_entry(model)) for model in _listed(registry)]
        listed += _unopened(registry)
        registered = {model.declared.url for model in _listed(registry) if model.from_api}
        registered |= set(self._settings.snapshot_notes.registered or ())
        urls = sorted({model.url for _, model in listed if model.url and model.url in registered})
        return Contents(listed, workflows, _notes(registry, urls))

    def render(self, occasion: Occasion, contents: Contents) -> tuple[Path, str]:
        file = self._settings.snapshot_dir / f"{self._next_stamp()}-{occasion}.cfg"
        listed = {"model_snapshot": write_snapshot(file.name, contents.models, contents.workflows)}
        listed[NOTES_KEY] = contents.notes.model_dump_json()
        return file, format_properties(self._properties | listed)

    def replaced_by(self, file: Path) -> list[Path]:
        return []  # TorchServe's users go back to old snapshots by name.

    def _next_stamp(self) -> int:
        """The time, unless the clock has gone back: the newest snapshot must also sort last."""
        if not self._stamp:
            earlier = snapshots_in(self._settings.snapshot_dir)
            self._stamp = int(earlier[0].name[:17]) if earlier else 0
        self._stamp = max(self._stamp + 1, int(datetime.now().strftime("%Y%m%d%H%M%S%f")[:17]))
        return self._stamp


def _notes(registry: Registry, registered: list[str] | None = None) -> SnapshotNotes:
    return SnapshotNotes(registered=registered, choices=registry.choices, traffic=traffic.choices(registry))


def _listed(registry: Registry) -> list[Model]:
    return [model for model in registry.models() if not model.workflow]


def _unopened(registry: Registry) -> Versions:
    """One start without the store mounted must not forget what was in it."""
    models = (model for each in registry.unopened.values() for model in each)
    return [(model.version or f"unopened-{index}", model) for index, model in enumerate(models)]


def _full_entry(model: Model) -> ModelSettings:
    """TorchServe needs every one of these to read the snapshot."""
    now = {
        "batch_size": model.spec.batch_size,
        "max_batch_delay_ms": model.spec.max_batch_delay_ms,
        "response_timeout": model.spec.response_timeout_s,
        "startup_timeout": model.spec.startup_timeout_s,
    }
    return model.declared.model_copy(update=now)


def _without_failed(properties: dict[str, str], registry: Registry) -> dict[str, str]:
    """The next start loads the entries of load_models that the snapshot lacks, and so tries these again."""
    if not (registry.startup_errors and "load_models" in properties):
        return properties
    entries = properties["load_models"].split(",")
    failed = [e for e in entries for m in parse_entries([e]) if fallback_name(m) in registry.startup_errors]
    return properties | {"load_models": ",".join(entry.strip() for entry in entries if entry not in failed)}
