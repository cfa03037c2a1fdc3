"""`relight serve`."""

import signal
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import fail
from app.config.address import Address, join_host_port
from app.config.settings import Settings


def serve(
    targets: Annotated[list[str] | None, Argument(help=shared.TARGET_HELP, metavar="TARGET")] = None,
    host: Annotated[str | None, Option(help="Listen here instead of on 127.0.0.1.")] = None,
    port: Annotated[
        int | None, Option("--port", "-p", min=1, max=65535, metavar="PORT", help="Instead of 8000.")
    ] = None,
    reload: Annotated[bool, Option("--reload", help="Reload a model when its files change.")] = False,
    config: shared.Config = None,
    log_level: Annotated[Literal["debug", "info", "warning", "error"] | None, Option()] = None,
    handler: shared.Handler = None,
    model_file: shared.ModelFile = None,
    workers: shared.Workers = None,
    batch_size: shared.BatchSize = None,
    device: shared.Device = None,
    isolation: shared.Isolation = None,
    task: shared.Task = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    trust_pickle: shared.TrustPickle = False,
) -> None:
    """Serve models. With no target: those in config.toml, or else a bundled example."""
    options = {
        "handler": handler,
        "model_file": model_file,
        "workers": workers,
        "batch_size": batch_size,
        "device": device,
        "isolation": isolation,
        "task": task,
        "trust_remote_code": trust_remote_code,
        "trust_pickle": trust_pickle,
    }
    settings = shared.settings_for(targets or [], config, options, reload=reload, log_level=log_level)
    raise typer.Exit(_run(_listening_on(host, port, settings), needs_a_model=bool(targets)))


def _run(settings: Settings, *, needs_a_model: bool) -> int:
    from app.cli.output.announce import announce
    from app.cli.run import run
    from app.main import create_app

    app, gave_up = create_app(settings), False

    async def report() -> None:
        nonlocal gave_up
        if not await announce(app.state.server) and needs_a_model and not settings.reload:
            gave_up = True
            signal.raise_signal(signal.SIGTERM)

    return run(settings, lambda: app.state.server.spawn("announce", report), app=app) or int(gave_up)


def _listening_on(host: str | None, port: int | None, settings: Settings) -> Settings:
    """Whichever of the two is not given stays as it was configured, and so does HTTPS."""
    if host is None and port is None:
        return settings
    old = Address.parse(settings.inference_address)
    where = join_host_port(host or old.host or "127.0.0.1", port or old.port or 8000)
    try:
        new = Address.parse(f"{'https' if old.scheme == 'https' else 'http'}://{where}")
    except ValueError:
        fail(f"--host takes a name or an IP address, not {host!r}", 2)
    return settings.model_copy(update={"inference_address": str(new)})
