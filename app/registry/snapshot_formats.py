"""What a snapshot holds and what it is called, at each of the two front doors."""

import logging
import re
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from app.config.files import read_text
from app.config.settings import ModelSettings, Settings, SettingsError, TorchServeSettings, WorkflowSettings
from app.config.state import state_dir
from app.config.torchserve.files import snapshots_in
from app.config.torchserve.model_json import write_snapshot
from app.config.torchserve.properties import format_properties
from app.registry.model import Model
from app.registry.registry import Registry
from app.registry.startup import declared_models
from app.sources.opener import fallback_name

log = logging.getLogger("relight.config")

KEPT = 10  # Of our own format.

Occasion = Literal["startup", "snapshot", "shutdown"]
Versions = list[tuple[str, ModelSettings]]


class Contents(NamedTuple):
    models: Versions
    workflows: list[WorkflowSettings]


class _Document(BaseModel):
    format: Literal[1]
    models: list[ModelSettings]
    workflows: list[WorkflowSettings] = []


class OwnFormat:
    """Only what the API registered, to be added to what the configuration names."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = state_dir(settings) / "snapshots"

    def read(self) -> tuple[list[ModelSettings], list[WorkflowSettings]]:
        for file in self._files() if self._settings.snapshots else []:
            try:
                document = _Document.model_validate_json(read_text(file))
            except (SettingsError, ValidationError) as error:
                log.warning("Skipped the damaged snapshot %s: %s", file, _brief(error))
            else:
                return document.models, document.workflows
        return [], []

    def versions(self, registry: Registry) -> Versions:
        listed = [(model.version, _entry(model, registry)) for model in _listed(registry) if model.from_api]
        return listed + [pair for pair in _unopened(registry) if pair[1] not in self._settings.models]

    def render(self, occasion: Occasion, contents: Contents) -> tuple[Path, str] | None:
        """None when a file would say nothing new."""
        files = self._files()
        if occasion == "shutdown" or not (contents.models or contents.workflows or files):
            return None
        number = int(files[0].stem) + 1 if files else 1
        models = [model for _, model in contents.models]
        document = _Document(format=1, models=models, workflows=contents.workflows)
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

    def read(self) -> tuple[list[ModelSettings], list[WorkflowSettings]]:
        return [], list(self._settings.snapshot_workflows)  # Its models are among the settings already.

    def versions(self, registry: Registry) -> Versions:
        self._properties = _without_failed(self._settings.snapshot_properties, registry)
        listed = [(model.version, _full_entry(model, registry)) for model in _listed(registry)]
        return listed + _unopened(registry)

    def render(self, occasion: Occasion, contents: Contents) -> tuple[Path, str]:
        file = self._settings.snapshot_dir / f"{self._next_stamp()}-{occasion}.cfg"
        listed = {"model_snapshot": write_snapshot(file.name, *contents)}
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


def _listed(registry: Registry) -> list[Model]:
    return [model for model in registry.models() if not model.workflow]


def _unopened(registry: Registry) -> Versions:
    """One start without the store mounted must not forget what was in it."""
    models = (model for each in registry.unopened.values() for model in each)
    return [(model.version or f"unopened-{index}", model) for index, model in enumerate(models)]


def _entry(model: Model, registry: Registry) -> ModelSettings:
    now = {"name": model.name, "default_version": registry.is_default(model)}
    now |= {"min_workers": model.pool.min_workers, "max_workers": model.pool.max_workers}
    return model.declared.model_copy(update=now)


def _full_entry(model: Model, registry: Registry) -> ModelSettings:
    """TorchServe needs every one of these to read the snapshot."""
    now = {
        "batch_size": model.spec.batch_size,
        "max_batch_delay_ms": model.spec.max_batch_delay_ms,
        "response_timeout": model.spec.response_timeout_s,
        "startup_timeout": model.spec.startup_timeout_s,
    }
    return _entry(model, registry).model_copy(update=now)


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
