"""The subcommands for a running server: `models`, `register`, `scale`, `split` and `rollback`."""

import json
import math
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import console, fail, plain, warn
from app.cli.output.traffic import describe_traffic
from workers.policies.sizes import in_words

if TYPE_CHECKING:
    from app.cli.client import ManagementClient

Url = Annotated[str | None, Option(help="The management address, if not that of the settings here.")]
Key = Annotated[str | None, Option(help="The management key, if not that of the settings here.")]
Name = Annotated[str, Argument(metavar="MODEL")]

_COLUMNS = "MODEL, VERSION, STATUS, WORKERS, RUNS IN, BATCH, QUEUED, RESTARTS, MEMORY, LAST USED"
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
    found = _client(url, key, config, usage="relight models URL").models()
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


def register(
    archive: Annotated[str, Argument(help="Its name in the server's store, or a URL.", metavar="ARCHIVE")],
    name: Annotated[str | None, Option(help="Instead of the name in its manifest.")] = None,
    workers: Annotated[int, Option(min=0, metavar="N")] = 1,
    batch_size: Annotated[int | None, Option(min=1, metavar="N")] = None,
    url: Url = None,
    key: Key = None,
    config: shared.Config = None,
) -> None:
    """Add a model or a version to a running server, and wait until it is ready."""
    asked = {"url": archive, "model_name": name, "initial_workers": workers, "batch_size": batch_size}
    _say(_client(url, key, config).call("POST", "/models", asked)["status"])


def scale(
    model: Annotated[str, Argument(metavar="MODEL[/VERSION]")],
    workers: Annotated[int, Argument(min=0, metavar="WORKERS")],
    url: Url = None,
    key: Key = None,
    config: shared.Config = None,
) -> None:
    """Set a model's number of workers, and wait until they are ready."""
    path = _path("models", *model.split("/", 1))
    _say(_client(url, key, config).call("PUT", f"{path}?min_worker={workers}&synchronous=true")["status"])


def split(
    model: Name,
    weights: Annotated[list[str] | None, Argument(metavar="VERSION=WEIGHT")] = None,
    shadow: Annotated[
        str | None, Option(help="Copy the requests to this version.", metavar="VERSION")
    ] = None,
    tolerance: Annotated[
        float | None, Option(help="How far the shadow's numbers may be off (0.0001).", metavar="GAP")
    ] = None,
    min_cosine: Annotated[
        float | None, Option(help="How close its vectors must be (0.999).", metavar="COSINE")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(help="A key of the replies that is not compared.", metavar="KEY")
    ] = None,
    max_error_rate: Annotated[
        str | None, Option(help="Roll back a version that fails more often, such as 5%.", metavar="RATE")
    ] = None,
    min_requests: Annotated[
        int | None, Option(help="That rate is of its last N requests (50).", metavar="N")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the management API's whole answer.")] = False,
    url: Url = None,
    key: Key = None,
    config: shared.Config = None,
) -> None:
    """Share a model's requests between its versions. With only MODEL, show how each is doing."""
    asked: dict[str, Any] = {"weights": dict(map(_weight, weights or [])), "shadow": shadow}
    if len(asked["weights"]) < len(weights or []):
        fail("A version is given twice", 2)
    limits = {
        "tolerance": tolerance,
        "min_cosine": min_cosine,
        "ignore": ignore or None,
        "max_error_rate": None if max_error_rate is None else _rate(max_error_rate),
        "min_requests": min_requests,
    }
    limits = {name: value for name, value in limits.items() if value is not None}
    if not all(math.isfinite(value) for value in (tolerance or 0, min_cosine or 0)):
        fail("--tolerance and --min-cosine take a finite number", 2)
    client, path = _client(url, key, config), _path("traffic", model)
    if weights or shadow:
        traffic = client.call("PUT", path, asked | limits)
    else:
        traffic = client.call("GET", path)
        if limits and "since" not in traffic:
            fail(f"{model} has no split to change. Give weights or --shadow too")
        if limits:
            traffic = client.call("PUT", path, traffic | limits)
    if as_json:
        typer.echo(json.dumps(traffic, indent=2))
    else:
        _show(model, traffic)


def rollback(
    model: Name,
    version: Annotated[str | None, Argument(help="Make this the default.", metavar="VERSION")] = None,
    url: Url = None,
    key: Key = None,
    config: shared.Config = None,
) -> None:
    """End a model's split and shadow, so that its default version, or VERSION, gets every request."""
    client, path = _client(url, key, config), _path("traffic", model)
    before = client.call("GET", path)
    if version:
        client.call("PUT", _path("models", model, version, "set-default"))
    _show(model, client.call("DELETE", path))
    if "since" not in before and "rolled_back" not in before and not version:
        fail(f"Nothing changed, since {model} had no split. To go back to an earlier version, name it")


def _client(
    url: str | None, key: str | None, config: Path | None, usage: str = "--url URL"
) -> "ManagementClient":
    from app.cli.client import ManagementClient

    return ManagementClient(shared.settings_for([], config, {}), url, key, address_as=usage)


def _path(*parts: str) -> str:
    if any(part in ("", ".", "..") for part in parts):
        fail("A model's name or version is missing", 2)
    return "".join(f"/{quote(part, safe='', errors='replace')}" for part in parts)


def _weight(text: str) -> tuple[str, float]:
    version, _, weight = text.rpartition("=")
    if not (version and weight.removesuffix("%").replace(".", "", 1).isdecimal()):
        fail(f"{text} is not VERSION=WEIGHT, such as 2.0=10", 2)
    return version, float(weight.removesuffix("%"))


def _rate(text: str) -> float:
    number, whole = text.removesuffix("%"), 100 if text.endswith("%") else 1
    if not (number.replace(".", "", 1).isdecimal() and Decimal(number) < whole):
        fail(f"--max-error-rate takes a share below 1 or 100%, such as 0.05 or 5%, and not {text}", 2)
    return float(Decimal(number) / whole)


def _show(model: str, traffic: dict[str, Any]) -> None:
    for line in describe_traffic(model, traffic):
        console().print(line)


def _say(text: str) -> None:
    console().print(plain(text))


def _table(described: list[dict[str, Any]], unopened: dict[str, str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in _COLUMNS.split(", "):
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
