"""`relight failures`."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import console, fail, plain, row, warn
from app.config.settings import Settings
from app.config.state import state_dir as state_dir_of

StateDir = Annotated[
    Path | None, Option(help="The server's state folder, if not that of the settings here.", metavar="DIR")
]
Document = dict[str, Any]

_PIPE_WIDTH = 1000
_CAUSE_CHARS = 100


def failures(
    text: Annotated[
        str,
        Argument(
            help="Words to look for. An id, or an exported file, is shown whole.", metavar="[TEXT|ID|FILE]"
        ),
    ] = "",
    model: Annotated[str, Option(help="Only this model's.", metavar="NAME[/VERSION]")] = "",
    kind: Annotated[str, Option(help="load, handler, timeout, death, stall, crash or freeze.")] = "",
    limit: Annotated[int, Option(help="The most to list.", min=1, max=1000, metavar="N")] = 50,
    url: Annotated[
        str | None, Option(help="The management address, if not that of the settings here.")
    ] = None,
    key: Annotated[str | None, Option(help="The management key, if not that of the settings here.")] = None,
    state_dir: StateDir = None,
    config: shared.Config = None,
    as_json: Annotated[bool, Option("--json", help="Print what the management API gives.")] = False,
) -> None:
    """List, search and show failures, also when no server is running."""
    from typing import get_args

    from app.failures.stored import Kind

    if state_dir and (url or key):
        fail("--state-dir reads a folder, so it takes neither --url nor --key", 2)
    if kind and kind not in get_args(Kind):
        fail(f"--kind is one of {', '.join(get_args(Kind))}", 2)
    settings, (name, _, version) = settings_here(config, state_dir), model.partition("/")
    query = {"q": text, "model": name, "version": version, "kind": kind, "limit": limit}
    replay = ["--state-dir", str(state_dir)] if state_dir else ["--config", str(config)] if config else []
    if _is_exported(text):
        found, replay = _from_file(Path(text)), []
    elif state_dir or (found := _from_server(settings, url, key, query)) is None:  # type: ignore[assignment]
        found = _from_folder(state_dir_of(settings), query)
    if as_json:
        typer.echo(json.dumps(found, indent=2))
    elif "failures" in found:
        _list(found, "" if url else f" in {state_dir_of(settings)}", searched=bool(text or model or kind))
    else:
        _show(found, ["relight", "replay", text, *replay])


def settings_here(config: Path | None, state_dir: Path | None, targets: Sequence[str] = ()) -> Settings:
    """A mistake exits with 2, since 1 is for a replay that fails."""
    try:
        return shared.settings_for(targets, config, {}, state_dir=state_dir)
    except typer.Exit:
        raise typer.Exit(2) from None


def _is_exported(text: str) -> bool:
    """A search for `handler.py` is no less a search if that file is here."""
    from zipfile import is_zipfile

    return os.path.isfile(text) and (text.endswith(".replay") or is_zipfile(text))


def _from_file(file: Path) -> Document:
    from app.cli.replay.case import NotTried
    from app.cli.replay.exported import Exported

    try:
        exported = Exported.read(file)
    except NotTried as error:
        fail(error, 2)
    return exported.case.failure.document(secrets=True) | {"holdsModel": exported.has_model}


def _from_server(settings: Settings, url: str | None, key: str | None, query: Document) -> Document | None:
    """None if no server was named, and the one at the usual address is absent or another deployment's."""
    from app.cli.client import ManagementClient

    client = ManagementClient(settings, url, key, address_as="--url URL")
    if not (url or key or client.answers("/failures?q=-&limit=1")):  # A search needs the management key.
        return None
    text = str(query["q"])
    one = text.strip(".") and "/" not in text and not (query["model"] or query["kind"])
    if one and (
        found := client.call("GET", f"/failures/{quote(text, '', errors='replace')}", may_be_missing=True)
    ):
        return found  # type: ignore[no-any-return]
    given = urlencode({name: value for name, value in query.items() if value}, errors="replace")
    if not isinstance(found := client.call("GET", f"/failures?{given}"), dict) or "failures" not in found:
        fail("That server has no /failures. Under torchserve, the management API is on port 8081")
    return found


def _from_folder(folder: Path, query: Document) -> Document:
    from app.failures.crashes import open_store
    from app.failures.store import NotFound
    from app.failures.tables import StoreError

    store, text = open_store(folder), query.pop("q")
    try:
        try:
            if text and not (query["model"] or query["kind"]):
                return store.get(text).document(secrets=True)
        except NotFound:
            pass
        page = store.search(text, **query)
    except StoreError as error:
        fail(error)
    return {"failures": [each.document(secrets=True) for each in page.failures], "total": page.total}


def _list(found: Document, where: str, *, searched: bool) -> None:
    from app.cli.replay.report import one_line

    out, listed = console(), found["failures"]
    if found.get("warning"):
        warn(found["warning"])
    if not listed:
        out.print(plain(f"No failure {'matches' if searched else 'is recorded'}{where}."))
        return
    table = Table(box=None, pad_edge=False)
    for title in "ID", "LAST", "COUNT", "MODEL", "KIND", "KEPT", "CAUSE":
        table.add_column(title, overflow="fold", no_wrap=title == "ID")
    for each in listed:
        cause = one_line(_cause(each), _CAUSE_CHARS) + (
            f" ({Path(_place(each)).name})" if "file" in each else ""
        )
        kept = "-" if each["kind"] == "load" else "yes" if each["keptRequests"] else "no"
        cells = each["id"], f"{each['time'][:19]}Z", each["count"], _label(each), each["kind"], kept, cause
        table.add_row(*(plain(one_line(str(cell))) for cell in cells))
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    out.print(table, soft_wrap=False)
    if found["total"] > len(listed):
        out.print(f"These are the latest {len(listed)} of {found['total']}; --limit lists more.")
    if "message" not in listed[0]:
        warn("Their text needs the management key (--key)")


def _show(failure: Document, replay: list[str]) -> None:
    replayable = failure["keptRequests"] or (failure["kind"] == "load" and failure.get("source"))
    facts = {
        "cause": _cause(failure),
        "kind": failure["kind"] + (f", in a {failure['role']}" if failure.get("role") else ""),
        "at": _place(failure) if "file" in failure else "",
        "last": failure["time"],
        "count": f"{failure['count']}, since {failure['firstTime']}" if failure["count"] > 1 else 1,
        "requests": ", ".join([*failure["requestIds"], *failure.get("clientRequestIds", ())]),
        "source": failure.get("source"),
        "versions": ", ".join(f"{name} {version}" for name, version in failure.get("versions", {}).items()),
        "traceback": failure.get("traceback", "").rstrip(),
        "not kept": "" if replayable else failure.get("notKept"),
        "replay": shlex.join(replay) if replayable else "",
    }
    rows = [row(label, text) for label, text in facts.items() if text]
    console().print(Text("\n").join([plain(f"{failure['id']} of {_label(failure)}", "bold"), *rows]))
    if "message" not in failure:
        warn("Its text needs the management key (--key)")


def _label(failure: Document) -> str:
    return "/".join(filter(None, map(failure.get, ["modelName", "modelVersion"]))) or "the server"


def _cause(failure: Document) -> str:
    return ": ".join(filter(None, [failure["type"], failure.get("message")]))


def _place(failure: Document) -> str:
    return f"{failure['file']}:{failure['line']}"
