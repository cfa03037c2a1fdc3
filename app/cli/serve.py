"""`relight serve`."""

import functools
import signal
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import fail
from app.config.address import Address, join_host_port
from app.config.settings import MAX_PROCESSES, Settings
from app.supervision.plan import ProcessSlot


@shared.with_model_flags
def serve(
    targets: Annotated[list[str] | None, Argument(help=shared.TARGET_HELP, metavar="TARGET")] = None,
    host: Annotated[str | None, Option(help="Listen here instead of on 127.0.0.1.")] = None,
    port: Annotated[
        int | None, Option("--port", "-p", min=1, max=65535, metavar="PORT", help="Instead of 8000.")
    ] = None,
    reload: Annotated[bool, Option("--reload", help="Reload a model when its files change.")] = False,
    config: shared.Config = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"] | None, Option(case_sensitive=False)
    ] = None,
    workers: Annotated[int | None, Option(help="Copies of each model.", min=1, metavar="N")] = None,
    processes: Annotated[
        int | None, Option(help="Server processes, to use more cores.", min=1, max=MAX_PROCESSES, metavar="N")
    ] = None,
    **options: Any,
) -> None:
    """Serve models. With no target: those in config.toml, or else a bundled example."""
    options["workers"] = workers
    settings = shared.settings_for(
        targets or [], config, options, reload=reload, log_level=log_level, processes=processes
    )
    from app.cli.supervise import supervise

    run = functools.partial(_run, needs_a_model=bool(targets))
    raise typer.Exit(supervise(_listening_on(host, port, settings), run))


def _run(settings: Settings, slot: ProcessSlot, *, needs_a_model: bool) -> int:
    """This runs in the server's process."""
    from app.cli.output.announce import announce
    from app.hosting.listeners import serve_until_stopped
    from app.main import App

    app, gave_up = App(settings, slot), False

    async def report() -> None:
        nonlocal gave_up
        if not await announce(app.state.server) and needs_a_model and not settings.reload:
            gave_up = True
            signal.raise_signal(signal.SIGTERM)

    status = serve_until_stopped(app, settings, slot, lambda: app.state.server.spawn("announce", report))
    return status or int(gave_up)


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
