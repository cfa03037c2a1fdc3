"""`relight check`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import console, fail, plain, warn
from app.config.listen import exposure_warnings
from app.config.settings import Settings, SettingsError, TorchServeSettings
from app.config.validate import validate


@shared.with_model_flags
def check(
    targets: Annotated[
        list[str] | None,
        Argument(help=f"{shared.TARGET_HELP} Or one config.toml or config.properties.", metavar="TARGET"),
    ] = None,
    sample: Annotated[
        Path | None,
        Option(
            "--sample", "-s", exists=True, dir_okay=False, help="A request's body, to send to each model."
        ),
    ] = None,
    config: shared.Config = None,
    model_store: Annotated[Path | None, Option(help="For a config.properties that names none.")] = None,
    toml: Annotated[bool, Option("--toml", help="Only print the equivalent TOML.")] = False,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show the log, and what handlers print.")
    ] = False,
    **options: Any,
) -> None:
    """Load and try models with no server. Exits with 1 if any fails."""
    settings = _settings(targets or [], config, model_store, options)
    warnings = settings.warnings if isinstance(settings, TorchServeSettings) else []
    for warning in warnings + exposure_warnings(settings):
        warn(warning)
    if isinstance(settings, TorchServeSettings):
        settings = settings.model_copy(update={"log_dir": None, "metrics_log_dir": None})
        if settings.no_effect:
            console(stderr=True).print(plain(f"Not needed here: {', '.join(settings.no_effect)}", "dim"))
    if toml:
        typer.echo(shared.to_toml(settings), nl=False)
        return

    from app.cli.check.deployment import check_all

    passed, stuck = check_all(settings, sample, verbose=verbose)
    if stuck:  # A thread that is still inside torch can abort the interpreter's exit, and its status with it.
        sys.stdout.flush()
        os._exit(0 if passed else 1)
    raise typer.Exit(0 if passed else 1)


def _settings(
    targets: list[str], config: Path | None, store: Path | None, options: dict[str, Any]
) -> Settings:
    files = [Path(target) for target in targets if target.lower().endswith((".toml", ".properties", ".cfg"))]
    if not files:
        return shared.settings_for(targets, config, options, model_store=store)
    if len(targets) > 1 or config:
        fail(f"{files[0]} is a whole deployment, so check it by itself", 2)
    if files[0].suffix.lower() == ".toml":
        return shared.settings_for([], files[0], options, model_store=store)

    from app.config.torchserve.load import load_properties

    changes = shared.for_the_server(options)
    try:
        settings = load_properties(files[0], flags={"model_store": os.fspath(store)} if store else {})
        validate(Settings, changes, dict.fromkeys(changes, "the command line"))
    except SettingsError as error:
        fail(error)
    if settings.model_store is None:
        fail(f"{files[0]} names no model_store; pass --model-store, as you do to torchserve", 2)
    if not settings.model_store.is_dir():
        fail(f"The model_store {settings.model_store} is not a folder; pass --model-store")
    return settings.model_copy(update=changes)
