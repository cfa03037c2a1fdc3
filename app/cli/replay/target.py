"""Which code a replay runs, and with which settings."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from app.archives.manifest import peek_manifest
from app.cli.replay.case import Case, NotTried
from app.config.settings import THROWAWAY, ModelSettings, Settings, TorchServeSettings
from app.config.validate import first_problem
from app.failures.origin import Origin
from app.sources import urls
from app.sources.opener import fallback_name, legal_name
from app.sources.scratch import PREFIX as SCRATCH_PREFIX
from workers.messages import Headers

SOURCE = ("url", "handler", "weights", "model_file", "command", "engine", "env", "cwd")
# What a file may set without --trust. None of these names code, a file or a host, or unlocks a pickle.
_HARMLESS = {
    *("name", "version", "task", "batch_size", "max_batch_delay_ms", "strict_batch_delay", "batch_by_size"),
    *("split_failed_batches", "job_queue_size", "response_timeout", "startup_timeout", "client_timeout_ms"),
    *(
        "isolation",
        "device",
        "device_ids",
        "torch_threads",
        "optimize",
        "preprocess_workers",
        "share_weights",
    ),
    *("recycle_after_requests", "recycle_above_mb", "envelope", "exif_orientation", "keep_failed_requests"),
    *("default_response_timeout", "default_startup_timeout", "service_envelope", "decode_input_request"),
    *("max_response_size", "engine_cache_size"),
    *("sequence_id_header", "sequence_start_header", "sequence_end_header"),
}


@dataclass(frozen=True)
class Choices:
    """What the command line says."""

    model: ModelSettings | None = None  # Other code.
    called: list[ModelSettings] = field(default_factory=list)  # The models that it calls.
    options: dict[str, Any] = field(default_factory=dict)  # For the model.
    headers: Headers = field(default_factory=list)  # In place of those that were not kept.
    install_requirements: bool = False


@dataclass(frozen=True)
class Target:
    model: dict[str, Any]  # For `ModelSettings`.
    server: dict[str, Any]  # For `Settings`.
    torchserve: bool
    notes: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, case: Case, choices: Choices, *, trusted: bool = True) -> "Target":
        """Raises NotTried."""
        origin, notes = case.origin, []
        model, server = dict(origin.settings), dict(origin.server)
        if not trusted:
            assert choices.model is not None
            overrides = server.pop("model_overrides", {})
            left = (model.keys() | server.keys()) - _HARMLESS - {*SOURCE, "model_store"}
            model, server = ({k: v for k, v in each.items() if k in _HARMLESS} for each in (model, server))
            try:
                options = {
                    k: v for each in overrides.values() for one in each.values() for k, v in one.items()
                }
            except AttributeError:
                raise NotTried("Its model_overrides are not a table of models and versions") from None
            if harmless := {key: value for key, value in options.items() if key in _HARMLESS}:
                server["model_overrides"] = {str(model.get("name")): {str(model.get("version")): harmless}}
            if left := left | (options.keys() - _HARMLESS):
                notes.append(f"Only --trust applies the file's {', '.join(sorted(left))}")
        if choices.model:
            model = _with_source(model, choices.model.model_dump(mode="json", exclude_defaults=True))
        elif re.fullmatch(r"hf:[^@]+@[0-9a-f]{40}", pinned := _at_commit(origin)):
            model["url"] = pinned
        if origin.device == "cpu":  # Even if there is a GPU here.
            model["device"] = "cpu"
        if choices.install_requirements:
            server["install_py_dep_per_model"] = True
        if origin.removed:
            notes.append(f"Credentials were not kept, so its settings lack: {', '.join(origin.removed)}")
        target = cls(model | choices.options, server, origin.torchserve, notes)
        target._settle_paths()
        return target

    @property
    def declared(self) -> ModelSettings:
        return ModelSettings.model_validate(self.model)

    def settings(self, state_dir: Path) -> Settings:
        """Of the state, a replay shares only the cache of installed requirements."""
        ours = {"state_dir": state_dir, **THROWAWAY}
        if self.torchserve:
            return TorchServeSettings.model_validate(self.server | ours | {"snapshot_dir": state_dir})
        return Settings.model_validate(self.server | ours)

    def _settle_paths(self) -> None:
        """Name its files without the store, and do without the samples and declarations that have gone."""
        try:
            declared, settings = self.declared, self.settings(Path())
        except ValidationError as error:
            raise NotTried(f"Its settings do not suit this release: {first_problem(error)}") from None
        if declared.url:
            self.model["url"] = located(declared.url, settings.model_store)
            _check_not_temporary(Path(self.model["url"]), declared.handler)
        if not (declared.config.get("hub") and settings.model_store):  # An adapter's base may be in there.
            self.server.pop("model_store", None)
        if settings.metrics_config and not os.path.isfile(settings.metrics_config):
            self.notes.append(f"Its metrics_config is not here: {self.server.pop('metrics_config')}")
        if not all(map(os.path.isfile, declared.warmup or ())):
            self.notes.append(f"Its warmup samples are not here: {', '.join(self.model.pop('warmup'))}")


def located(url: str, store: Path | None) -> str:
    return os.path.join(store or "", url) if urls.is_path(url) else url


def name_of(declared: ModelSettings) -> str:
    """What a server would call it. Nothing is unpacked or fetched."""
    local = declared.url and os.path.exists(declared.url)
    in_manifest = peek_manifest(Path(declared.url or "")).name if local else ""
    return declared.name or in_manifest or legal_name(fallback_name(declared))


def _check_not_temporary(path: Path, handler: str | None) -> None:
    """Once a server has removed its folder, any user could put other code in that place."""
    for folder in path.parents:
        if folder.name.startswith(SCRATCH_PREFIX) and not _is_ours(folder):
            raise NotTried(
                "It ran from a workflow's archive, which the server had unpacked for itself. "
                f"Unpack that, and give --model FOLDER/{handler or path.name}"
            )


def _is_ours(folder: Path) -> bool:
    try:
        return folder.lstat().st_uid == os.geteuid()
    except OSError:
        return False


def _at_commit(origin: Origin) -> str:
    """The hub's cache names a model's folder for its commit."""
    return f"{origin.source.partition('@')[0]}@{Path(origin.saved_model).name}"


def _with_source(model: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A new handler keeps the old weights, and new weights or a new archive the old choice of handler."""
    kept: tuple[str, ...] = ()
    if "url" in new and "url" in model:
        kept = "handler", "engine", "env"
    elif not {"url", "command"} & (new.keys() | model.keys()):
        kept = "handler", "weights", "model_file"
        if ":" not in new.get("handler", ":"):
            new["handler"] += "".join(str(model.get("handler", "")).partition(":")[1:])
            beside = Path(new["handler"]).with_name(Path(model.get("model_file") or "none").name)
            new |= {"model_file": str(beside)} if "model_file" in model else {}
    source = {key: value for key, value in new.items() if key in SOURCE}
    return {key: value for key, value in model.items() if key in kept or key not in SOURCE} | source
