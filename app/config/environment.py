"""`RELIGHT_*` variables, and any other setting that arrives as one line of text."""

import json
import re
import types
import typing
from collections.abc import Mapping
from typing import Any

from app.config.settings import SECRETS, Settings, SettingsError, TorchServeSettings
from app.config.validate import nearest

PREFIX = "RELIGHT_"
REFERENCE = re.compile(r"\$\$([^$]+)\$\$")  # To a variable, in config.properties.

# The commands read these.
_NOT_SETTINGS = {"RELIGHT_CONFIG", "RELIGHT_FOREGROUND", "RELIGHT_RUN_DIR"}
# Kubernetes describes each Service in variables, so one named relight or relight-x lands under our prefix.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_SERVICE_URL = re.compile(r"(tcp|udp|sctp)://")


def read_environment(environ: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the values that the environment sets, and the variable that set each."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for variable, text in environ.items():
        if not variable.startswith(PREFIX) or variable in _NOT_SETTINGS or _is_service_link(variable, text):
            continue
        key = variable.removeprefix(PREFIX).lower()
        if key not in Settings.model_fields:
            raise SettingsError(f"Unknown variable {variable}{_suggestion(key)}")
        # Templates leave variables empty to mean unset. An empty key must not open the server, though.
        if text.strip() or key.endswith("_key"):
            values[key], origins[key] = from_text(key, text, variable), variable
    return values, origins


def key_variables(settings: Settings) -> set[str]:
    """The variables through which the server's keys may have come."""
    names = {f"{PREFIX}{key.upper()}" for key in SECRETS}
    if isinstance(settings, TorchServeSettings):
        for key in (key for key in SECRETS if getattr(settings, key)):
            names |= {f"TS_{key.upper()}", *REFERENCE.findall(settings.snapshot_properties.get(key, ""))}
    return names


def from_text(key: str, text: str, origin: str) -> Any:
    """A list is JSON or comma-separated, and a table is JSON. Validation converts the rest."""
    text = text.strip()
    kinds = kinds_of(key)
    if dict in kinds or key == "models":
        return parse_json(text, origin)
    if list not in kinds:
        return text
    if re.match(r'\[\s*["\]]', text):  # Not any bracket: a regex may begin with one.
        return parse_json(text, origin)
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_json(text: str, origin: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{origin}: not valid JSON: {error}") from None


def kinds_of(key: str) -> set[object]:
    """The outermost types that a setting takes, such as `{list, NoneType}`."""
    annotation = Settings.model_fields[key].annotation
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else [annotation]
    return {typing.get_origin(member) or member for member in members}


def _is_service_link(variable: str, text: str) -> bool:
    return bool(
        _SERVICE_LINK.fullmatch(variable) or (variable.endswith("_PORT") and _SERVICE_URL.match(text))
    )


def _suggestion(key: str) -> str:
    if key in ("host", "port"):
        return f"; use uvicorn's --{key}, or {PREFIX}INFERENCE_ADDRESS with relight's own commands"
    match = nearest(key, [*Settings.model_fields, "config"])
    return f"; the nearest valid one is {PREFIX}{match.upper()}" if match else ""
