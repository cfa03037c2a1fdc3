"""The two properties that hold JSON about models: `models` and `model_snapshot`."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.alias_generators import to_camel

from app.config.environment import parse_json
from app.config.settings import ENGINE_SETTINGS, ModelOptions, ModelSettings, SettingsError, WorkflowSettings
from app.config.validate import nearest, suggest_key

_OPTIONS = {
    "minWorkers": "min_workers",
    "maxWorkers": "max_workers",
    "batchSize": "batch_size",
    "maxBatchDelay": "max_batch_delay_ms",
    "responseTimeout": "response_timeout",
    "startupTimeout": "startup_timeout",
}
_MAY_BE_ZERO = {"minWorkers", "maxWorkers", "maxBatchDelay"}
_OURS = "relight"  # A snapshot entry's settings that TorchServe has no name for. TorchServe skips it.
_KNOWN = {*_OPTIONS, "marName", "defaultVersion", "runtimeType", _OURS}
# What TorchServe reads from model-config.yaml only, and skips here.
_THEIR_YAML = {"job_queue_size", "client_timeout_ms", "device", "device_ids"}
_OUR_OPTIONS = {
    to_camel(name): name
    for name in ModelOptions.model_fields
    if name not in {*_OPTIONS.values(), *_THEIR_YAML}
}

Table = dict[str, Any]


def read_overrides(text: str, warnings: list[str]) -> dict[str, dict[str, Table]]:
    """The `models` property as `model_overrides`."""
    overrides: dict[str, dict[str, Table]] = {}
    for name, version, entry in _entries(parse_json(text, "models"), "models", warnings):
        ours = _table(entry.get(_OURS, {}), f"models.{name}.{version}.{_OURS}")
        overrides.setdefault(name, {})[version] = _options(entry, zero_counts=False) | ours
    return overrides


def read_snapshot(text: str, warnings: list[str]) -> tuple[list[Table], Any]:
    """The `model_snapshot` property as models and workflows, still to be validated."""
    document = _table(parse_json(text, "model_snapshot"), "model_snapshot")
    models = []
    # As in TorchServe, the key gives the name and the manifest gives the version.
    for name, version, entry in _entries(document.get("models"), "model_snapshot.models", warnings):
        place = f"model_snapshot.models.{name}.{version}"
        ours = _table(entry.get(_OURS, {}), f"{place}.{_OURS}")
        if not (entry.get("marName") or ours):
            raise SettingsError(f"{place} needs a marName")
        if named := next((key for key in ENGINE_SETTINGS if key in ours), None):
            warnings.append(f"{place} is skipped, since an engine's {named} is never taken from a snapshot")
            continue
        source = {
            "name": name,
            "url": entry.get("marName"),
            "default_version": entry.get("defaultVersion", False),
        }
        models.append(source | _options(entry, zero_counts=True) | ours)
    return models, document.get("workflows", [])


def write_snapshot(
    file_name: str, models: Sequence[tuple[str, ModelSettings]], workflows: Sequence[WorkflowSettings]
) -> str:
    """The `model_snapshot` property for these versions of these models."""
    by_name: dict[str, Table] = {}
    for version, model in models:
        fields = model.model_dump(
            mode="json", exclude_defaults=True, exclude={"name", "url", "default_version"}
        )
        entry: Table = {
            "defaultVersion": model.default_version,
            "marName": model.url,
            "runtimeType": "python",
        }
        # TorchServe reads whole numbers only.
        entry |= {
            theirs: int(fields.pop(ours))
            for theirs, ours in _OPTIONS.items()
            if ours in fields and fields[ours] == int(fields[ours])
        }
        by_name.setdefault(str(model.name), {})[version] = entry | ({_OURS: fields} if fields else {})
    document = {"name": file_name, "modelCount": len(models), "created": time.time_ns() // 10**6}
    return json.dumps(document | {"models": by_name, "workflows": [each.model_dump() for each in workflows]})


def _entries(models: Any, place: str, warnings: list[str]) -> Iterator[tuple[str, str, Table]]:
    for name, versions in _table(models, place).items():
        for version, entry in _table(versions, f"{place}.{name}").items():
            where = f"{place}.{name}.{version}"
            for key in sorted(_table(entry, where).keys() - _KNOWN - _OUR_OPTIONS.keys()):
                if (meant := nearest(key, [*_KNOWN, *_OUR_OPTIONS], cutoff=0.85)) in _OUR_OPTIONS:
                    raise SettingsError(f"{where}.{key} is not a setting; did you mean {meant}?")
                hint = suggest_key(key, _KNOWN - {_OURS})
                warnings.append(f"{where}.{key} is not used{hint}")
            yield name, version, entry


def _table(value: Any, place: str) -> Table:
    if not isinstance(value, dict):
        raise SettingsError(f"{place} must be a JSON object, not {value!r:.60}")
    return value


def _options(entry: Table, *, zero_counts: bool) -> Table:
    """TorchServe writes a number below 1 for "not set"; only in a snapshot can a zero mean zero."""

    def is_set(key: str) -> bool:
        value = entry.get(key)
        if not isinstance(value, int | float):
            return value is not None  # Validation converts it, or refuses it by name.
        return value > 0 or (value == 0 and zero_counts and key in _MAY_BE_ZERO)

    options = {ours: entry[theirs] for theirs, ours in _OPTIONS.items() if is_set(theirs)}
    options |= {ours: entry[key] for key, ours in _OUR_OPTIONS.items() if key in entry}
    low, high = options.get("min_workers"), options.get("max_workers")
    if isinstance(low, int) and isinstance(high, int):
        options["max_workers"] = max(low, high)
    return options
