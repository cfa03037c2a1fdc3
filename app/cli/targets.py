"""From the targets and options that `serve` and `check` share, to settings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from app.cli.output.terminal import fail
from app.config.load import load_settings
from app.config.settings import ModelSettings, Settings, SettingsError
from app.registry import limits
from app.sources import urls

TARGET_HELP = (
    "An archive, a folder of them, a handler's .py, a .pt, .pt2 or .onnx file, a URL, or hf:ORG/NAME. "
    "NAME=TARGET names it."
)


Config = Annotated[
    Path | None, Option("--config", "-c", help="A TOML file of settings, if not ./config.toml.")
]
Handler = Annotated[
    str | None, Option(metavar="FILE|NAME", help="What runs a weights file: FILE.py, or a built-in's name.")
]
ModelFile = Annotated[Path | None, Option(help="The Python file that defines the model of a state dict.")]
BatchSize = Annotated[int | None, Option(help="The most requests in one batch.", min=1, metavar="N")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Isolation = Annotated[Literal["auto", "thread", "process"] | None, Option(help="Where workers run.")]
Task = Annotated[str | None, Option(help="A hub model's task, if not the one that it names.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the code in a hub model's repository.")
]
TrustPickle = Annotated[
    bool, Option("--trust-pickle", help="Load a checkpoint that holds more than weights.")
]
Workers = Annotated[int | None, Option(help="Copies of each model.", min=1, metavar="N")]

_FOR_THE_SERVER_TOO = ("device", "isolation")
_FOR_THE_HUB = ("task", "trust_remote_code")


def settings_for(
    targets: Sequence[str], file: Path | None, model_options: dict[str, Any], **server_options: Any
) -> Settings:
    """Targets take the place of the file's models; its other settings hold. Exits on a mistake."""
    options = {name: value for name, value in model_options.items() if value}
    flags = {name: value for name, value in server_options.items() if value}
    if targets:
        flags |= {"models": [_declare(target, options) for target in targets]}
        flags |= {"load_models": [], "snapshots": False}
    else:
        flags |= for_the_server(options)
    try:
        settings = load_settings(file, flags=flags)
    except SettingsError as error:
        found_unasked = file is None and str(Path("config.toml").absolute()) in str(error)
        fail(
            f"{error}\nIf that file is not for relight, pass --config {os.devnull}"
            if found_unasked
            else error
        )
    for declared in settings.models if targets else []:
        _require_target(declared, settings)
    return settings


def for_the_server(model_options: dict[str, Any]) -> dict[str, Any]:
    """With no target, the options that can stand as defaults for every model. Exits on any other."""
    options = {name: value for name, value in model_options.items() if value}
    if strays := [name for name in options if name not in _FOR_THE_SERVER_TOO]:
        fail(f"--{strays[0].replace('_', '-')} is for a model on the command line, and there is none", 2)
    return options


def _declare(target: str, options: dict[str, Any]) -> dict[str, Any]:
    table = {name: value for name, value in options.items() if name not in _FOR_THE_HUB}
    if hub := {name: options[name] for name in _FOR_THE_HUB if name in options}:
        table["config"] = {"hub": hub}
    if "workers" in table:
        table["min_workers"] = table.pop("workers")
    name, equals, rest = target.partition("=")
    if equals and limits.NAME.fullmatch(name) and not os.path.exists(target):
        table["name"], target = name, rest
    if not target.strip():
        fail("A target is empty", 2)
    file = target.partition(":")[0]
    if file.endswith(".py") and os.path.isfile(file):
        if "handler" in table:
            fail(f"{target} is a handler itself, so it takes no --handler", 2)
        return table | {"handler": target}
    if os.path.isfile(target) and _is_weights(target):
        return table | {"weights": target}
    # Absolute, or an archive of the same name in the store would win.
    return table | {"url": os.path.abspath(target) if os.path.exists(target) else target}


def _is_weights(path: str) -> bool:
    from app.sources.opener import MODEL_SUFFIXES

    return path.lower().endswith(MODEL_SUFFIXES)


def _require_target(declared: ModelSettings, settings: Settings) -> None:
    url = declared.url or ""
    local = url and not (urls.is_url(url) or url.startswith("hf:"))
    if local and not os.path.exists(os.path.join(settings.model_store or "", url)):
        like_a_repository = url.count("/") == 1 and not os.path.isdir(os.path.dirname(url))
        fail(f"{url} does not exist" + (f"; a hub model is hf:{url}" if like_a_repository else ""), 2)
