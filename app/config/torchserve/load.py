"""The settings of the `torchserve` command: `TS_*` variables over flags over `RELIGHT_*` over a file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from app.config.environment import REFERENCE, from_text, read_environment
from app.config.listen import open_to_the_network
from app.config.paths import absolute, anchor
from app.config.settings import SECRETS, Settings, SettingsError, SnapshotNotes, TorchServeSettings
from app.config.torchserve import files, translate
from app.config.torchserve.model_json import Table, read_snapshot
from app.config.validate import validate

_NO_VARIABLE = {
    *("models", "model_snapshot", "enable_envvars_config", "use_env_allowed_urls", "metric_time_interval"),
    "system_metrics_cmd",
    *("vmargs", "plugins_path", "use_native_io", "io_ratio", "version", "python", "tsConfigFile"),
}
_SECRETS = (*SECRETS, "keystore_pass")
_NAME_MODELS = ("load_models", "model_snapshot")


def load_properties(
    file: Path | None = None,
    *,
    flags: Mapping[str, str] | None = None,
    restore: bool = False,
    environ: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> TorchServeSettings:
    """Read a TorchServe deployment, starting and writing nothing. `flags` are properties too.

    With `restore` and no `file`, the newest snapshot is the file. As in TorchServe, relative paths start
    at the working directory, not at the file.
    """
    environ = os.environ if environ is None else environ
    cwd = cwd or Path.cwd()
    snapshot_dir = absolute(environ.get("LOG_LOCATION") or "logs", cwd) / "config"
    source = files.choose_properties(
        absolute(file, cwd) if file else None, cwd, snapshot_dir if restore else None
    )
    for key in files.DIGEST_KEY, files.NOTES_KEY:
        source.properties.pop(key, None)

    in_file = {key: _expand(key, text, environ) for key, text in source.properties.items()}
    variables = _variables(in_file, environ, source.warnings)
    overrides = {**(flags or {}), **variables}
    properties = in_file | overrides
    ours, our_origins = read_environment(environ)
    source.warnings += [
        f"{key} is never taken from a snapshot; it counts only if this start sets it"
        for key in source.withheld
        if key not in properties and key not in ours
    ]
    origins = dict.fromkeys(in_file, source.origin) | our_origins
    origins |= dict.fromkeys(flags or {}, "the command line") | {key: _variable(key) for key in variables}

    values = translate.DEFAULTS | translate.to_values(properties, cwd)
    values |= translate.log_folders(properties, environ)
    values |= {key: value for key, value in ours.items() if key not in overrides}
    values["warnings"] = source.warnings + values["warnings"]
    values["snapshot_notes"] = source.notes
    if source.restored_from:
        asked = {key: _expand(key, source.local.get(key, ""), environ) for key in _NAME_MODELS} | overrides
        also = ours.get("load_models", [])
        values["snapshot_notes"], values["left_over"] = _left_over(values["models"], source, asked, also)
    if properties.get("model_snapshot"):
        values["load_models"] = _besides_snapshot(values["load_models"], source, values["warnings"])
    if translate.switch(properties, "disable_token_authorization") and "authorization" not in ours:
        values["authorization"] = translate.without_tokens(values)
    kept = source.properties | overrides  # Unexpanded, so that a secret in a variable stays there.
    values |= {
        "snapshot_dir": snapshot_dir,
        "restored_from": source.restored_from,
        "snapshot_properties": _for_snapshot(kept, cwd),
    }
    settings = validate(TorchServeSettings, values, origins)
    if source.restored_from and not settings.snapshots:
        return load_properties(flags=flags, environ=environ, cwd=cwd)
    _refuse_ignored_variables(settings, properties, environ)
    for name, key in translate.misspelt_restrictions(settings, properties).items():
        if source.origin == str(source.restored_from) and key not in overrides:
            # An earlier release let it into this snapshot, which nobody should have to edit.
            flags = {**(flags or {}), key: properties[name]}
            return load_properties(file, flags=flags, restore=restore, environ=environ, cwd=cwd)
        raise SettingsError(f"{source.origin}: {name!r:.100} would restrict nothing; the key is {key}")
    if "allowed_urls" not in values:
        # With any URL, which is TorchServe's default, whoever may register a model can run their own code.
        default = translate.ANY_FILE if open_to_the_network(settings) else translate.ANY_URL
        settings = settings.model_copy(update={"allowed_urls": [default]})
    return anchor(anchor(settings, cwd, ["model_store"]), cwd, values)


def _expand(key: str, text: str, environ: Mapping[str, str]) -> str:
    def value_of(reference: re.Match[str]) -> str:
        if reference[1] not in environ:
            raise SettingsError(f"{key} uses the environment variable {reference[1]}, which is not set")
        return environ[reference[1]]

    return REFERENCE.sub(value_of, text).strip()


def _variable(key: str) -> str:
    if key == "token_expiration_min":
        return "TS_TOKEN_EXPIRATION_TIME_MIN"
    return key.upper() if key.startswith("ts_") else f"TS_{key.upper()}"


def _variables(in_file: Mapping[str, str], environ: Mapping[str, str], warnings: list[str]) -> dict[str, str]:
    found = {
        key: text
        for key in sorted(translate.KNOWN_KEYS - _NO_VARIABLE)
        if (text := environ.get(_variable(key), "").strip())
    }
    if found and not translate.switch(in_file, "enable_envvars_config"):
        warnings.append(f"Ignored without enable_envvars_config=true: {', '.join(map(_variable, found))}")
        return {}
    if not translate.switch(in_file, "use_env_allowed_urls"):
        found.pop("allowed_urls", None)  # `_refuse_ignored_variables` stops the start, if that matters.
    return found


def _refuse_ignored_variables(
    settings: Settings, properties: Mapping[str, str], environ: Mapping[str, str]
) -> None:
    """A variable that counts is among the properties, and so asks for nothing more than they do."""
    for name, text in environ.items():
        key = translate.meant_by(name.removeprefix("TS_")) if name.startswith("TS_") else ""
        if translate.is_stricter(key, text.strip(), settings, properties):
            needs = "enable_envvars_config=true"
            needs += " and use_env_allowed_urls=true" if key == "allowed_urls" else ""
            rename = "" if name == _variable(key) else f"call it {_variable(key)} and "
            raise SettingsError(
                f"{name} asks for a restriction, and would be ignored. "
                f"Set {key} in config.properties instead, or {rename}put {needs} there"
            )


def _besides_snapshot(wanted: list[str], source: files.StartProperties, warnings: list[str]) -> list[str]:
    """A snapshot replaces load_models; but what was added to that list since must not vanish unseen."""
    if source.restored_from:
        before = from_text("load_models", source.loaded_before, str(source.restored_from))
        return [entry for entry in wanted if entry not in before]
    if wanted:
        warnings.append("load_models and --models are not used, since model_snapshot lists the models")
    return []


def _left_over(
    restored: list[Table], source: files.StartProperties, asked: Mapping[str, str], also_asked: list[str]
) -> tuple[SnapshotNotes, list[str]]:
    """The snapshot's notes, completed, and its urls that neither the API nor this start has asked for."""
    urls = [model["url"] for model in restored if model["url"]]
    registered = source.notes.registered
    if registered is None:  # Then whatever its load_models did not name came through the API.
        before = from_text("load_models", source.loaded_before, str(source.restored_from))
        registered = [] if "all" in map(str.lower, before) else [u for u in urls if not _names(before, u)]
    entries = [*from_text("load_models", asked["load_models"], "load_models"), *also_asked]
    if text := asked["model_snapshot"]:
        entries += [model["url"] or "" for model in read_snapshot(text, [])[0]]
    left_over = [url for url in urls if url not in registered and not _names(entries, url)]
    return source.notes.model_copy(update={"registered": registered}), left_over


def _names(entries: list[str], url: str) -> bool:
    """Whether one of these entries of load_models is `url` or `name=url`."""
    return any(url in (entry, entry.partition("=")[2].strip()) for entry in entries)


def _for_snapshot(properties: Mapping[str, str], cwd: Path) -> dict[str, str]:
    left_out = {"model_snapshot", "python", "tsConfigFile", "version", *files.NEVER_RESTORED}
    kept = {
        key: text
        for key, text in properties.items()
        if key not in left_out and (key not in _SECRETS or REFERENCE.fullmatch(text))
    }
    return {files.FORMAT_KEY: files.FORMAT, files.DIGEST_KEY: files.default_file_digest(cwd)} | kept
