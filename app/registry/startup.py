"""Which models the configuration asks for."""

import contextlib
import os
from pathlib import Path

from app.archives.folders import is_one_model
from app.archives.manifest import MANIFEST_FOLDER
from app.config.settings import ModelSettings, Settings
from app.registry import limits
from app.sources.hub.files import is_saved_model
from app.sources.store import is_store, list_archives
from workers.errors import ServingError

EXAMPLE = Path(__file__).resolve().parents[1] / "example"


def declared_models(settings: Settings) -> list[ModelSettings]:
    """Those that it names one by one, in the order they load."""
    if settings.model_store is None and not (settings.models or settings.load_models):
        return [ModelSettings(url=str(EXAMPLE))] if settings.serve_example else []
    declared = {model.url for model in settings.models}
    listed = parse_entries([entry for entry in settings.load_models or [] if entry.strip() not in declared])
    return [*(each for model in settings.models for each in _archives_of(model, settings)), *listed]


def store_models(settings: Settings) -> list[ModelSettings]:
    """The rest of the store, if it asks for all of it. This reads the disk, and raises ServingError."""
    store = settings.model_store
    wanted = not settings.models if settings.load_models is None else asks_for_all(settings.load_models)
    if store is None or not wanted:
        return []
    named = {store / declared.url for declared in declared_models(settings) if declared.url}
    names = list_archives(store, bare_folders=bool(settings.default_service_handler))
    return [ModelSettings(url=name) for name in names if store / name not in named]


def _archives_of(declared: ModelSettings, settings: Settings) -> list[ModelSettings]:
    """A folder of archives stands for each of them, with the same options. Anything else is itself."""
    folder = Path(settings.model_store or "", declared.url or "")
    one_model = declared.name or declared.handler or settings.default_service_handler
    if one_model or not (declared.url and os.path.isdir(folder)):
        return [declared]
    with contextlib.suppress(OSError, ServingError):  # Opening it will say what is wrong.
        is_model = (folder / MANIFEST_FOLDER).exists() or is_saved_model(folder) or is_one_model(folder)
        if not is_model and is_store(folder):
            names = list_archives(folder, bare_folders=False)
            return [declared.model_copy(update={"url": str(folder / name)}) for name in names] or [declared]
    return [declared]


def asks_for_all(entries: list[str]) -> bool:
    return any(entry.strip().lower() == "all" for entry in entries)


def parse_entries(entries: list[str]) -> list[ModelSettings]:
    """The archives that `load_models` or `load_workflows` names."""
    return [_parse(entry.strip()) for entry in entries if entry.strip().lower() not in ("", "all")]


def _parse(entry: str) -> ModelSettings:
    """`url` or `name=url`, where the url's query may have `=` of its own."""
    name, equals, url = entry.partition("=")
    if equals and limits.NAME.fullmatch(name.strip()):
        return ModelSettings(name=name.strip(), url=url.strip())
    return ModelSettings(url=entry)
