"""What `relight replay` prints. A failure's text comes from clients, so all of it goes through `plain`."""

import sys
from collections.abc import Sequence
from importlib.metadata import distributions

from rich.text import Text

from app.cli.check.report import shown
from app.cli.output.hints import hint_for
from app.cli.output.terminal import console, plain, row
from app.cli.replay.case import Case, summary, within
from app.cli.replay.sending import Result
from app.failures.kept import Kept
from app.failures.stored import StoredFailure, timestamp
from workers import __version__
from workers.libraries import installed_versions
from workers.placement.scan import read_source
from workers.spec import ModelSpec

MAX_LINE_CHARS = 200


def announce(case: Case, source: str) -> None:
    failure, requests = case.failure, case.batches[0].requests
    sent = f"a batch of {len(requests)}" if len(requests) > 1 else "1 request" if requests else "its load"
    rows = [
        row("was", summary(failure, case.origin.folder)),
        row("when", timestamp(failure.time)),
        row("model", source),
        row("tries", sent),
    ]
    console().print(Text("\n").join([plain(f"Replaying {title(failure)}", "bold"), *rows]))


def differences(case: Case, spec: ModelSpec, device: str) -> list[str]:
    """How this run is unlike the one that failed. It reads the disk."""
    origin, failure, notes = case.origin, case.failure, []
    if origin.digest and read_source(spec).digest != origin.digest:
        notes.append("The code differs from the code that failed")
    here = {name: _version_here(name, spec) for name in failure.versions}
    changed = [
        f"{name} {here[name]} (was {was})"
        for name, was in failure.versions.items()
        if here[name].partition("+")[0] != was.partition("+")[0]  # A package may omit its build's label.
    ]
    if changed:
        notes.append(f"The libraries differ: {', '.join(changed)}")
    if origin.device and device and origin.device.partition(":")[0] != device.partition(":")[0]:
        notes.append(f"It failed on {origin.device}, and ran here on {device}")
    return notes


def _version_here(name: str, spec: ModelSpec) -> str:
    if version := (installed_versions(spec.site_dirs) | {"relight": __version__}).get(name):
        return version
    found = distributions(name=name, path=[*map(str, spec.site_dirs), *sys.path])
    return next((each.version for each in found), "is missing")


def request_notes(kept: Kept) -> list[str]:
    notes = [f"Credentials were not kept, so it lacks: {', '.join(kept.removed)}"] if kept.removed else []
    if any(each.sequence and not each.sequence.start for each in kept.requests):
        notes.append("It was a later step of a sequence, and the earlier steps are not replayed")
    return notes


def print_notes(notes: Sequence[str]) -> None:
    for note in dict.fromkeys(notes):
        console().print(row("note", note, "yellow"))


def print_result(case: Case, result: Result, spec: ModelSpec) -> None:
    out, failure = console(), result.failure
    if failure is None:
        out.print(plain("It is answered now." if result.replies else "It loads now.", "bold green"))
    elif case.is_repeated_by(failure):
        out.print(plain("It fails again: the same failure.", "bold red"))
    else:
        out.print(plain("It fails again, but with another failure.", "bold red"))
    for reply in result.replies:
        if not reply.more:
            out.print(row("answer", f"{reply.status} {shown(reply)}"))
        elif reply.body:
            out.print(row("streamed", shown(reply)))
    if failure:
        out.print(row("cause", summary(failure, spec.model_dir), "red"))
        if failure.traceback:
            out.print(row("traceback", within(failure.traceback.rstrip(), spec.model_dir)))
        if hint := hint_for(failure):
            out.print(row("hint", hint, "yellow"))


def one_line(text: str, limit: int = MAX_LINE_CHARS) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[:limit]}..."


def title(failure: StoredFailure) -> str:
    return one_line(f"{failure.id} of {failure.label or 'the server'}")
