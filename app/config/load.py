"""The settings of `uvicorn app.main:app`: `RELIGHT_*` variables over a TOML file."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from app.config.environment import read_environment
from app.config.files import read_text
from app.config.paths import absolute, anchor
from app.config.settings import Settings, SettingsError
from app.config.state import default_state_dir
from app.config.validate import validate


def load_settings(
    file: Path | None = None,
    *,
    flags: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] | None = None,
) -> Settings:
    """Read `flags` over the environment over `file`. Every path in the result is absolute.

    Without `file`, it is the one that RELIGHT_CONFIG names, else ./config.toml if there is one.
    """
    environ = os.environ if environ is None else environ
    cwd = Path.cwd()
    file = absolute(file, cwd) if file else _find_file(environ, cwd)
    in_file = _read_toml(file) if file else {}
    variables, origins = read_environment(environ)
    overrides = {**variables, **(flags or {})}
    origins = dict.fromkeys(in_file, str(file)) | origins | dict.fromkeys(flags or {}, "the command line")

    values = in_file | overrides
    settings = validate(Settings, values, origins)
    file_dir = file.parent if file else cwd
    # The store goes first, since it decides what a model's url means.
    for key in sorted(values, key=lambda key: key != "model_store"):
        settings = anchor(settings, cwd if key in overrides else file_dir, [key])
    if settings.model_store and not os.path.isdir(settings.model_store):
        raise SettingsError(f"{origins['model_store']}: model_store {settings.model_store} is not a folder")
    state = settings.state_dir or default_state_dir(file or settings.model_store or cwd)
    return settings.model_copy(update={"state_dir": state})


def _find_file(environ: Mapping[str, str], cwd: Path) -> Path | None:
    if named := environ.get("RELIGHT_CONFIG", "").strip():
        return absolute(named, cwd)
    return cwd / "config.toml" if (cwd / "config.toml").is_file() else None


def _read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = ""
        if file.suffix.lower() == ".properties":
            hint = "; a TorchServe file goes to `torchserve --ts-config`"
        elif "\N{NO-BREAK SPACE}" in text:
            hint = "; the file has no-break spaces, as text pasted from a web page does"
        raise SettingsError(f"{file} is not valid TOML: {error}{hint}") from None
