"""What `relight run` does once its options are read: choose the model, run, and say how that ended."""

import gc
import logging
import signal
import time
from pathlib import Path

import anyio

from app.cli.client import address_in, trust_for
from app.cli.output.hints import hint_for
from app.cli.output.rows import duration, showing_rows
from app.cli.output.terminal import console, fail, plain
from app.config.address import Address
from app.config.settings import Settings
from app.files.errors import Refused, RunError, Stopped
from app.files.local import LocalModel
from app.files.remote import RemoteModel
from app.files.run import Options, Run
from app.hosting.logs import configure_logging, flushing_logs
from app.hosting.process import pace_the_collector
from app.registry import startup
from workers.errors import ServingError
from workers.failures import LoadFailed

SOME_FAILED, ALL_FAILED = 3, 4


def local_model(settings: Settings) -> LocalModel:
    try:
        models = startup.declared_models(settings) if settings.models else []
    except ServingError as error:
        raise Refused(error.message) from None
    if len(models) != 1:
        raise Refused("A run takes one model, and not a workflow or a folder of several")
    return LocalModel(settings, models[0])


def remote_model(settings: Settings, url: str, name: str, key: str, *, may_repeat: bool) -> RemoteModel:
    try:
        address = address_in(url.rstrip("/"))
    except ValueError as error:
        raise Refused(f"--url takes a server's address, such as http://127.0.0.1:8000: {error}") from None
    # A key that we only found is not sent to just any address.
    if not key and settings.inference_key and address == Address.parse(settings.inference_address):
        key = settings.inference_key.get_secret_value()
    return RemoteModel(address, name, key.strip(), trust_for(address, settings), may_repeat=may_repeat)


def score(
    settings: Settings,
    model: LocalModel | RemoteModel,
    source: Path,
    target: Path,
    options: Options,
    *,
    verbose: bool,
) -> int:
    """Returns the exit status."""
    configure_logging(settings.model_copy(update={"log_level": "info", "log_format": "text"}))
    logging.getLogger("httpx").setLevel(logging.WARNING)  # Or it logs each request.
    if not verbose:
        logging.disable()  # Each failure is in its row.
    terminal, started = console(stderr=True), time.monotonic()
    run = Run(model, source, target, options, lambda note: terminal.print(plain(note)))
    gc.freeze()  # Our own modules stay, and need not be scanned again and again.
    try:
        with flushing_logs(), showing_rows(run, terminal):
            signum = anyio.run(_until_signal, run, backend_options={"use_uvloop": True})
    except Stopped as error:
        hint = hint_for(error.__cause__.failure) if isinstance(error.__cause__, LoadFailed) else ""
        fail("\n".join(filter(None, [str(error), hint, _how_far(run)])))
    if signum:
        terminal.print(plain(f"Interrupted. {_how_far(run)}".strip()))
        return 128 + signum
    rows, failed = run.output.totals
    counts = f"{rows:,} {'row' if rows == 1 else 'rows'}, {failed:,} failed"
    if run.was_finished:
        console().print(plain(f"{target} is already done: {counts}."))
    else:
        console().print(plain(f"Wrote {target}: {counts}, in {duration(time.monotonic() - started)}."))
    return 0 if not failed else ALL_FAILED if failed == rows else SOME_FAILED


async def _until_signal(run: Run) -> int:
    """The signal that ended the run, or 0."""
    caught, error = 0, None
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:

        async def watch() -> None:
            nonlocal caught
            caught = await anext(signals)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl+C does not wait.
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            tasks.start_soon(pace_the_collector)
            try:
                await run.run()
            except RunError as raised:
                error = raised
            tasks.cancel_scope.cancel()
    if error:
        raise error
    return caught


def _how_far(run: Run) -> str:
    if not (done := run.output.totals.rows):
        return ""
    return f"{done:,} of {run.total:,} rows are in {run.output.partial}. The same command goes on."
