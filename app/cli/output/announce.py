"""What `relight serve` prints: progress, and then for each model where it is and how to call it."""

import contextlib
import os
import sys
from urllib.parse import quote

import anyio
from rich.text import Text

from app.cli.output.hints import hint_for
from app.cli.output.progress import showing_progress
from app.cli.output.samples import curl_line, find_sample
from app.cli.output.terminal import console, plain, row
from app.config.address import Address, join_host_port
from app.registry.model import Model
from app.server import Server
from app.service.access import Access
from app.workflows.workflow import Workflow
from workers.errors import ServingError
from workers.failures import LoadFailed
from workers.pools.pool import Status

_MAX_ASLEEP_SHOWN = 5
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def announce(server: Server) -> bool:
    """Wait for the start-up models. False if there were some, and every one has failed."""
    registry = server.registry

    def loading() -> list[str]:
        return [pool.spec.name for pool in list(server.manager.pools) if pool.status is Status.LOADING]

    with showing_progress(loading, getattr(sys.stderr, "original", sys.stderr)):
        with contextlib.suppress(ServingError):  # A shutdown.
            await registry.wait_started()
        for model in registry.models():
            with contextlib.suppress(LoadFailed):
                await model.pool.wait_settled()
        asleep = [model for model in registry.models() if model.pool.status is Status.SLEEPING]
        counted = set(asleep if len(asleep) > _MAX_ASLEEP_SHOWN else ())
        shown = [model for model in registry.models() if model not in counted]
        lines = [line for model in shown for line in await _describe(server, model)]
        if counted:
            lines += [_heading(f"{len(counted)} models", "are asleep; `relight models` lists them", "green")]
        lines += [line for each in server.workflows.listed.values() for line in await _workflow(server, each)]
    if server.health.draining:
        return True
    for name, cause in registry.startup_errors.items():
        lines += [_heading(name, "could not be opened", "red"), row("cause", cause)]
    failed = [model.pool.status is Status.FAILED for model in registry.models(hidden=True)]
    hopeless = all(failed) and bool(failed or registry.startup_errors)
    if server.settings.reload or not hopeless:
        lines += [Text(), _footer(server)]
    if server.settings.log_format == "text":  # Where logs are JSON, a program reads every line.
        # In a thread, since a pipe that nobody reads must not stop the server.
        await anyio.to_thread.run_sync(_print, lines, abandon_on_cancel=True)
    return not hopeless


def _print(lines: list[Text]) -> None:
    with contextlib.suppress(OSError, SystemExit):  # The latter is how rich reports a closed pipe.
        console().print(Text("\n").join(lines))


async def _describe(server: Server, model: Model) -> list[Text]:
    pool, spec = model.pool, model.spec
    title = f"{model.name} {model.version}"
    if pool.status is Status.FAILED and (failure := pool.load_failure):
        hint = [row("hint", text, "yellow")] if (text := hint_for(failure)) else []
        return [_heading(title, "failed to load", "red"), row("cause", failure.summary), *hint]
    workers = [worker for worker in pool.all_workers if worker.loaded]
    if not (workers or pool.enabled):
        return [_heading(title, "has no workers", "yellow")]
    address = Address.parse(server.settings.inference_address)
    url = f"{_base_url(address)}/predictions/{model.name}"
    url += "" if server.registry.is_default(model) else f"/{quote(model.version, safe='')}"
    if not workers:
        return [_heading(title, "is asleep until its first request", "green"), row("url", url, "cyan")]
    isolation, reason = workers[0].placement
    devices = ", ".join(sorted({worker.device for worker in workers}))
    count = f"a {isolation}" if len(workers) == 1 else f"{len(workers)} {isolation} workers"
    lines = [_heading(title, "is ready", "green"), row("url", url, "cyan")]
    task = (pool.description and pool.description.task) or spec.task
    if task in ("embeddings", "text-generation", "automatic-speech-recognition"):
        lines.append(row("openai", f'base_url="{_base_url(address)}/v1", model="{model.name}"'))
    command = ["curl", *(["-N"] if task == "text-generation" else []), *_curl_options(server, address), url]
    return [
        *lines,
        row("runs", f"on {devices}, in {count}, because {reason}"),
        row("try", curl_line(command, spec, await find_sample(pool), pool.description), "bold"),
    ]


async def _workflow(server: Server, workflow: Workflow) -> list[Text]:
    for model in workflow.models.values():
        try:
            await model.pool.wait_settled()
        except LoadFailed as error:
            return [_heading(workflow.name, "failed to load", "red"), row("cause", error.message)]
    url = f"{_base_url(Address.parse(server.settings.inference_address))}/wfpredict/{workflow.name}"
    return [_heading(workflow.name, "is ready", "green"), row("url", url, "cyan")]


def _footer(server: Server) -> Text:
    settings = server.settings
    address = Address.parse(settings.management_address or settings.inference_address)
    page = "" if address.scheme == "unix" else f"The console is at {_base_url(address)}/console. "
    return plain(f"{page}{'Watching for changes. ' if settings.reload else ''}Ctrl+C stops the server.")


def _heading(title: str, state: str, colour: str) -> Text:
    return Text.assemble("\n", plain(title, "bold"), " ", (state, colour))


def _base_url(address: Address) -> str:
    if address.scheme == "unix":
        return "http://localhost"
    return f"{address.scheme}://{join_host_port(_LOOPBACK.get(address.host, address.host), address.port)}"


def _curl_options(server: Server, address: Address) -> list[str]:
    options = ["--unix-socket", address.path] if address.scheme == "unix" else []
    if address.scheme == "https" and server.settings.certificate_file:
        options += ["--cacert", os.fspath(server.settings.certificate_file)]
    if not server.keys.allows(Access.PREDICT, None):
        options += ["-H", "Authorization: Bearer YOUR_KEY"]
    return options
