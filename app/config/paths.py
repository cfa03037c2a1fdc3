"""Making every path absolute, since the server's working directory is not its own."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from app.config.address import Address
from app.config.settings import ModelSettings, Settings

S = TypeVar("S", bound=Settings)

_ADDRESSES = ("inference_address", "management_address", "metrics_address")


def absolute(path: Path | str, base: Path) -> Path:
    """Links are kept, so that a mounted secret or a `current` link can be repointed."""
    return Path(os.path.abspath(base / os.path.expanduser(path)))


def anchor(settings: S, base: Path, keys: Collection[str]) -> S:
    """Resolve the relative paths in these settings against `base`."""
    changes = {key: _anchored(getattr(settings, key), base, settings.model_store) for key in keys}
    for key in _ADDRESSES:
        if (changes.get(key) or "").startswith("unix:"):
            changes[key] = f"unix:{absolute(Address.parse(changes[key]).path, base)}"
    return settings.model_copy(update=changes)


def _anchored(value: Any, base: Path, store: Path | None) -> Any:
    if isinstance(value, Path):
        return absolute(value, base)
    if isinstance(value, list):
        return [_anchored(item, base, store) for item in value]
    if isinstance(value, dict):
        return {key: _anchored(item, base, store) for key, item in value.items()}
    if not isinstance(value, BaseModel):
        return value
    changes = {key: _anchored(getattr(value, key), base, store) for key in value.model_fields_set}
    if isinstance(value, ModelSettings):
        changes |= _anchored_source(value, base, store) | _anchored_hub_table(value, base, store)
    return value.model_copy(update=changes)


def _anchored_source(model: ModelSettings, base: Path, store: Path | None) -> dict[str, Any]:
    if model.command and not model.cwd:  # Only the engine knows which of its arguments are paths.
        return {"cwd": base}
    if model.url:  # Its handler, if it names one, is inside the archive.
        return {"url": _anchored_url(model.url, base, store)}
    file, colon, entry = (model.handler or "").partition(":")
    if file.endswith(".py") or "/" in file:  # Anything else is a built-in's name.
        return {"handler": f"{absolute(file, base)}{colon}{entry}"}
    return {}


def _anchored_hub_table(model: ModelSettings, base: Path, store: Path | None) -> dict[str, Any]:
    """An adapter's base and a base's adapters are found as a url is. Their types are checked later."""
    if not isinstance(table := model.config.get("hub"), dict):
        return {}
    found = {"base": _anchored_url(table["base"], base, store)} if "base" in table else {}
    if isinstance(listed := table.get("adapters"), dict):
        found["adapters"] = {name: _anchored_url(url, base, store) for name, url in listed.items()}
    return {"config": model.config | {"hub": table | found}}


def _anchored_url(url: Any, base: Path, store: Path | None) -> Any:
    if not (url and isinstance(url, str)) or (store is not None and os.path.exists(store / url)):
        return url
    return str(beside) if os.path.exists(beside := absolute(url, base)) else url
