"""The saved registry as one of TorchServe's snapshots, which is a whole config.properties."""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from app.config.settings import ModelSettings, SnapshotNotes, TorchServeSettings, WorkflowSettings
from app.config.torchserve.files import NOTES_KEY, snapshots_in
from app.config.torchserve.model_json import write_snapshot
from app.config.torchserve.properties import format_properties
from app.registry.model import Model
from app.registry.registry import Registry
from app.registry.saved import Occasion, Saved
from app.registry.startup import parse_entries
from app.sources.hub.describe import PREFIX as HUB_PREFIX
from app.sources.opener import fallback_name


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
    for_crashes = False

    def __init__(self, settings: TorchServeSettings, registry: Registry) -> None:
        self._settings = settings
        self._registry = registry
        earlier = snapshots_in(settings.snapshot_dir)
        self._stamp = int(earlier[0].name[:17]) if earlier else 0

    def contents(self, saved: Saved) -> Export:
        models = [(each.version, _full_entry(each)) for each in self._registry.models() if not each.workflow]
        models += [(each.version or f"unopened-{index}", each) for index, each in enumerate(self._unopened())]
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
