"""What it takes to load a model's version again: its source, its settings and the digest of its code."""

import dataclasses
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from app.config.settings import ELASTIC_OPTIONS, ModelSettings, Settings, TorchServeSettings
from app.failures.credentials import clean_settings
from workers.spec import ModelSpec

# These say how many workers a model has, and when. They change no answer.
_SCALING = {*ELASTIC_OPTIONS, "min_workers", "max_workers", "default_version"}
# The server's settings that decide how a model is found, loaded and called.
SERVER_SETTINGS = {
    *(key for field in dataclasses.fields(ModelSpec) if (key := field.metadata.get("server"))),
    *("model_store", "default_service_handler", "install_py_dep_per_model"),
    *("sequence_id_header", "sequence_start_header", "sequence_end_header"),
} - {*_SCALING, "keeps_failed_requests"}


class Origin(BaseModel):
    """It holds no credential."""

    settings: dict[str, Any] = {}  # For `ModelSettings`, with the name and the version.
    server: dict[str, Any] = {}  # For `Settings`: those of `SERVER_SETTINGS` that are not the default.
    torchserve: bool = False  # That command serves some archives which `relight serve` refuses.
    digest: str = ""  # Of the Python files that the handler imports, as `read_source` gives it.
    folder: str = ""  # Where the model's files were, which is what the traceback's paths begin with.
    saved_model: str = ""  # A hub model's folder, whose name is its commit.
    device: str = ""  # The worker's, if the failure had one.
    removed: list[str] = []  # The settings from which a credential was taken.

    @property
    def source(self) -> str:
        given = self.settings
        return str(given.get("url") or given.get("handler") or given.get("weights") or "")


def describe_origin(
    declared: ModelSettings, name: str, version: str, settings: Settings, copy: Path | None = None
) -> str:
    """For `ModelSpec.origin`. `copy` is the archive that was downloaded into the model store, if any."""
    model = declared.model_dump(mode="json", exclude_defaults=True, exclude=_SCALING)
    model |= {"name": name, "version": version} | ({"url": str(copy)} if copy else {})
    server = settings.model_dump(mode="json", exclude_defaults=True, include=SERVER_SETTINGS)
    if overrides := settings.model_overrides.get(name, {}).get(version):
        options = overrides.model_dump(mode="json", exclude_defaults=True, exclude=_SCALING)
        server["model_overrides"] = {name: {version: options}}
    model, removed = clean_settings(model)
    is_torchserve = isinstance(settings, TorchServeSettings)
    return Origin(settings=model, server=server, torchserve=is_torchserve, removed=removed).model_dump_json()


def origin_of(spec: ModelSpec, digest: str, device: str) -> Origin | None:
    if not spec.origin:
        return None
    found = {"digest": digest, "folder": str(spec.model_dir), "device": device}
    found["saved_model"] = str(spec.saved_model or "")
    return Origin.model_validate_json(spec.origin).model_copy(update=found)
