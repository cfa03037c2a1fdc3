"""Raw values into `Settings`, with errors that say what to change."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from app.config.settings import SECRETS, ModelOptions, ModelSettings, Settings, SettingsError
from app.config.split import Split
from workers.failures import hide_url_secrets

S = TypeVar("S", bound=Settings)

_MAX_PROBLEMS = 20


def validate(kind: type[S], values: Mapping[str, Any], origins: Mapping[str, str]) -> S:
    """Check every value. `origins` says where each key came from, for the error."""
    try:
        settings = kind.model_validate(values)
    except ValidationError as error:
        problems = [_explain(details, origins) for details in error.errors()]
    else:
        problems = [
            _with_origin(key, f"{key}{problem}", origins) for key, problem in _contradictions(settings)
        ]
    if problems:
        raise SettingsError("\n".join(problems[:_MAX_PROBLEMS]))
    if "inference_address" not in values:  # Then it may not be where uvicorn listens.
        return settings
    # An address equal to the inference address is that listener, not another.
    shared = ("management_address", "metrics_address")
    return settings.model_copy(
        update={key: None for key in shared if getattr(settings, key) == settings.inference_address}
    )


def nearest(key: object, known: Iterable[str], cutoff: float = 0.4) -> str | None:
    """The known key that `key` was most likely meant to be, whatever its case and separators."""
    wanted, *names = [str(key)[:100], *known]
    bare = {name: re.sub(r"[\W_]", "", name).lower() for name in [wanted, *names]}
    close = difflib.get_close_matches(bare[wanted], [bare[name] for name in names], n=1, cutoff=cutoff)
    return next((name for name in names if bare[name] in close), None)


def suggest_key(key: str, known: Iterable[str]) -> str:
    return f"; the nearest valid key is {meant}" if (meant := nearest(key, known)) else ""


def first_problem(error: Exception) -> str:
    """One line about a document that failed validation."""
    first = error.errors()[0] if isinstance(error, ValidationError) else None
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}".lstrip(": ") if first else str(error)


def _explain(details: ErrorDetails, origins: Mapping[str, str]) -> str:
    place = details["loc"]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    if details["type"] == "extra_forbidden":
        problem = f"unknown setting {name}{_suggestion(place)}"
    else:
        shown = (
            "" if name.endswith(("_key", *SECRETS)) else f" = {hide_url_secrets(repr(details['input'])):.100}"
        )
        reason = details["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        problem = f"{name}{shown}: {reason}"
    return _with_origin(str(place[0]), problem, origins)


def _suggestion(place: tuple[int | str, ...]) -> str:
    key = str(place[-1])
    sections: dict[object, Any] = {"models": ModelSettings, "model_overrides": ModelOptions, "traffic": Split}
    section = sections.get(place[0], Settings)
    if len(place) > 1 and key in Settings.model_fields:
        return f"; {key} is for the whole server, so it goes above the first table"
    if len(place) == 1 and key in ModelSettings.model_fields:
        return f"; {key} is for one model, so it goes in a [[models]] table"
    return suggest_key(key, section.model_fields) or "; config.example.toml lists them all"


def _with_origin(key: str, problem: str, origins: Mapping[str, str]) -> str:
    return f"{origins[key]}: {problem}" if key in origins else problem


def _contradictions(settings: Settings) -> Iterable[tuple[str, str]]:
    for index, model in enumerate(settings.models):
        if not (model.url or model.handler or model.weights or model.command):
            yield "models", f"[{index}] needs a url, or a handler and its weights, or a command"
        others = ("handler", "model_file", *(("url", "weights", "engine") if model.command else ()))
        for key in others if model.command or model.engine else ():
            if getattr(model, key):
                yield "models", f"[{index}] has both {model.engine_settings[0]} and {key}; keep one"
        if model.max_workers is not None and (model.min_workers or 0) > model.max_workers:
            yield "models", f"[{index}] has min_workers above max_workers"
    for key in SECRETS:
        if getattr(settings, key) is not None and getattr(settings, f"{key}_file"):
            yield key, f" and {key}_file are both set; keep one"
    for key in "inference_key", "inference_key_file":
        if getattr(settings, key) is not None and settings.authorization == "off":
            yield key, " would never be asked for, since authorization is off; remove one of the two"
    if settings.private_key_file and not settings.certificate_file:
        yield "private_key_file", " needs certificate_file too"
