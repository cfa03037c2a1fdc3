"""`relight models`."""

import json
from collections import Counter
from datetime import UTC, datetime
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import console, plain, warn
from workers.policies.sizes import in_words

_COLOURS = {"READY": "green", "LOADING": "yellow", "FAILED": "red", "SLEEPING": "blue"}
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))
_PIPE_WIDTH = 1000


def models(
    url: Annotated[
        str | None, Argument(help="The management address, if not that of the settings here.", metavar="URL")
    ] = None,
    key: Annotated[str | None, Option(help="The key to send, if the server needs one.")] = None,
    config: shared.Config = None,
    as_json: Annotated[bool, Option("--json", help="Print the management API's whole descriptions.")] = False,
) -> None:
    """Show a running server's models, workers and last errors."""
    from app.cli.client import ManagementClient

    found = ManagementClient(shared.settings_for([], config, {}), url, key).models()
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    for warning in found.get("warnings", []):
        warn(warning)
    out = console()
    if not (found["models"] or found["startupErrors"]):
        out.print("The server has no models.")
        return
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    out.print(_table(found["models"], found["startupErrors"]), soft_wrap=False)
    errors = [(f"{m['modelName']} {m['modelVersion']}", _last_error(m)) for m in found["models"]]
    if errors := [(name, text) for name, text in [*errors, *found["startupErrors"].items()] if text]:
        out.print("\nLast errors", style="bold")
        for name, text in errors:
            out.print(Text.assemble(plain(f"{name}: ", "bold"), plain(text.replace("\n", "\n    "))))


def _table(described: list[dict[str, Any]], unopened: dict[str, str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in (
        "MODEL",
        "VERSION",
        "STATUS",
        "WORKERS",
        "RUNS IN",
        "BATCH",
        "QUEUED",
        "RESTARTS",
        "MEMORY",
        "LAST USED",
    ):
        table.add_column(title, overflow="fold")
    versions = Counter(model["modelName"] for model in described)
    for model in described:
        workers, status = model["workers"], model.get("status", "")
        ready = sum(worker["status"] == "READY" for worker in workers)
        places = {f"{each['placement']} on {each['device']}" for each in workers if "placement" in each}
        marked = model.get("defaultVersion") and versions[model["modelName"]] > 1
        table.add_row(
            plain(model["modelName"], "bold"),
            plain(model["modelVersion"] + (" (default)" if marked else "")),
            plain(status, _COLOURS.get(status, "")),
            plain(f"{ready}/{max(model['minWorkers'], model.get('targetWorkers', 0))}"),
            plain(", ".join(sorted(places))),
            plain(model["batchSize"]),
            plain(model.get("jobQueueStatus", {}).get("pendingRequests", "")),
            plain(model.get("restarts", "")),
            plain(_memory(model)),
            plain(_ago(model["lastUsed"]) if model.get("lastUsed") else ""),
        )
    for name in unopened:
        table.add_row(plain(name, "bold"), "", plain("FAILED", "red"))
    return table


def _memory(model: dict[str, Any]) -> str:
    sizes = {"": model.get("memoryBytes"), " GPU": model.get("gpuMemoryBytes")}
    return ", ".join(in_words(count) + where for where, count in sizes.items() if count)


def _ago(timestamp: str) -> str:
    seconds = max(0, (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds())
    unit, length = next((each for each in _UNITS if seconds >= 2 * each[1]), ("s", 1))
    return f"{seconds // length:.0f} {unit} ago"


def _last_error(model: dict[str, Any]) -> str:
    if not model.get("failures"):
        return ""
    failure = model["failures"][-1]
    message = failure.get("message", "its message needs the management key (--key)")
    where = f" (at {failure['file']}:{failure['line']})" if "file" in failure else ""
    return f"{failure['time'][:19]}Z {failure['type']}: {message}{where}"
