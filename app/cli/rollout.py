"""The subcommands that change a running server: `register`, `scale`, `split` and `rollback`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import console, fail, plain

if TYPE_CHECKING:
    from app.cli.client import ManagementClient

Url = Annotated[str | None, Option(help="The management address, if not that of the settings here.")]
Key = Annotated[str | None, Option(help="The management key, if not that of the settings here.")]
Name = Annotated[str, Argument(metavar="MODEL")]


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
    url: Url = None,
    key: Key = None,
    config: shared.Config = None,
) -> None:
    """Share a model's requests between its versions. With only MODEL, show how they are shared."""
    asked: dict[str, Any] = {"weights": dict(map(_weight, weights or [])), "shadow": shadow}
    if len(asked["weights"]) < len(weights or []):
        fail("A version is given twice", 2)
    client, path = _client(url, key, config), _path("traffic", model)
    _show(model, client.call("PUT", path, asked) if weights or shadow else client.call("GET", path))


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
    _show(model, after := client.call("DELETE", path))
    if after == before and not version:
        fail(f"Nothing changed, since {model} had no split. To go back to an earlier version, name it")


def _client(url: str | None, key: str | None, config: Path | None) -> "ManagementClient":
    from app.cli.client import ManagementClient

    return ManagementClient(shared.settings_for([], config, {}), url, key, address_as="--url URL")


def _path(*parts: str) -> str:
    if any(part in ("", ".", "..") for part in parts):
        fail("A model's name or version is missing", 2)
    return "".join(f"/{quote(part, safe='', errors='replace')}" for part in parts)


def _weight(text: str) -> tuple[str, float]:
    version, _, weight = text.rpartition("=")
    if not (version and weight.removesuffix("%").replace(".", "", 1).isdecimal()):
        fail(f"{text} is not VERSION=WEIGHT, such as 2.0=10", 2)
    return version, float(weight.removesuffix("%"))


def _show(model: str, traffic: dict[str, Any]) -> None:
    for version, weight in traffic["weights"].items():
        _say(f"{model} {version}: {100 * weight / sum(traffic['weights'].values()):.4g}%")
    if "shadow" in traffic:
        _say(f"{model} {traffic['shadow']}: shadow")


def _say(text: str) -> None:
    console().print(plain(text))
