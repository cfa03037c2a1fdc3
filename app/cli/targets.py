"""From the targets and options that `serve` and `check` share to settings, and from settings back to TOML."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from typer import Option

from app.archives.folders import MODEL_SUFFIXES
from app.cli.output.terminal import fail
from app.config.load import load_settings
from app.config.settings import SECRETS, Engine, ModelSettings, Settings, SettingsError
from app.registry import limits
from app.sources import urls
from app.workflows.archive import with_workflow_targets
from workers.spec import Isolation, Optimize

TARGET_HELP = (
    "A model's folder, a handler's .py, an archive, a folder of archives, a .pt, .pt2, .onnx or .gguf "
    "file, a URL, or hf:ORG/NAME. NAME=TARGET names it."
)


Config = Annotated[
    Path | None, Option("--config", "-c", help="A TOML file of settings, if not ./config.toml.")
]
_FOR_THE_SERVER_TOO = ("device", "isolation", "optimize")
_INSTALL = "install_requirements"


def _model_flags(
    handler: Annotated[
        str | None, Option(metavar="FILE|NAME", help="What runs the weights: FILE.py or a built-in.")
    ] = None,
    model_file: Annotated[Path | None, Option(help="The file that defines a state dict's model.")] = None,
    engine: Annotated[
        Engine | None, Option(help="Have this engine's server run the model.", case_sensitive=False)
    ] = None,
    batch_size: Annotated[int | None, Option(help="The largest batch.", min=1, metavar="N")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda, cuda:N or mps.")] = None,
    isolation: Annotated[Isolation | None, Option(help="Where workers run.", case_sensitive=False)] = None,
    optimize: Annotated[
        Optimize | None, Option(help="How far to go for speed.", case_sensitive=False)
    ] = None,
    task: Annotated[str | None, Option(help="A handler's task, or another for a hub model.")] = None,
    base: Annotated[
        str | None, Option(metavar="FOLDER|hf:NAME", help="A peft adapter's base, if not the one it names.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code in a hub model's repository.")
    ] = False,
    trust_pickle: Annotated[
        bool, Option("--trust-pickle", help="Load a checkpoint that holds more than weights.")
    ] = False,
    install_requirements: Annotated[
        bool, Option("--install-requirements", help="Install each model's requirements.txt, apart from ours.")
    ] = False,
) -> None:
    """Only the signature is used."""


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the flags above in place of the command's `**options`, which then receives them."""
    *own, _ = (taken := inspect.signature(command).parameters).values()
    flags = [flag for name, flag in inspect.signature(_model_flags).parameters.items() if name not in taken]
    vars(command)["__signature__"] = inspect.Signature([*own, *flags])
    return command


def settings_for(
    targets: Sequence[str], file: Path | None, model_options: dict[str, Any], **server_options: Any
) -> Settings:
    """Targets take the place of the file's models; its other settings hold. Exits on a mistake."""
    options = {name: value for name, value in model_options.items() if value}
    flags = {name: value for name, value in server_options.items() if value}
    if targets:
        flags |= {"install_py_dep_per_model": True} if options.pop(_INSTALL, False) else {}
        flags |= {"models": [_declare(target, options) for target in targets]}
        flags |= {"load_models": [], "snapshots": False}
    else:
        flags |= for_the_server(options)
    try:
        settings = load_settings(file, flags=flags)
    except SettingsError as error:
        found_unasked = file is None and str(Path("config.toml").absolute()) in str(error)
        remedy = f"\nIf that file is not for relight, pass --config {os.devnull}" if found_unasked else ""
        fail(f"{error}{remedy}")
    if not targets:
        return settings
    for declared in settings.models:
        _require_target(declared, settings)
    return with_workflow_targets(settings)


def for_the_server(model_options: dict[str, Any]) -> dict[str, Any]:
    """With no target, the options that can stand as defaults for every model. Exits on any other."""
    options = {name: value for name, value in model_options.items() if value}
    install = {"install_py_dep_per_model": True} if options.pop(_INSTALL, False) else {}
    if strays := [name for name in options if name not in _FOR_THE_SERVER_TOO]:
        fail(f"--{strays[0].replace('_', '-')} is for a model on the command line, and there is none", 2)
    return options | install


def to_toml(settings: Settings) -> str:
    """Only what differs from the defaults. A key is never written; a comment says how to supply it."""
    values = settings.model_dump(
        mode="json", include=Settings.model_fields.keys() - SECRETS, exclude_defaults=True
    )
    reminders = [f"# Also set RELIGHT_{key.upper()}.\n" for key in sorted(SECRETS) if getattr(settings, key)]
    return "".join(reminders) + tomli_w.dumps(values)


def _declare(target: str, options: dict[str, Any]) -> dict[str, Any]:
    table = dict(options)
    if hub := {name: table.pop(name) for name in ("trust_remote_code", "base") if name in table}:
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
    if os.path.isfile(target) and target.lower().endswith(MODEL_SUFFIXES):
        return table | {"weights": target}
    # Absolute, or an archive of the same name in the store would win.
    return table | {"url": os.path.abspath(target) if os.path.exists(target) else target}


def _require_target(declared: ModelSettings, settings: Settings) -> None:
    url = declared.url or ""
    local = url and urls.is_path(url)
    if local and not os.path.exists(os.path.join(settings.model_store or "", url)):
        like_a_repository = url.count("/") == 1 and not os.path.isdir(os.path.dirname(url))
        fail(f"{url} does not exist" + (f"; a hub model is hf:{url}" if like_a_repository else ""), 2)
