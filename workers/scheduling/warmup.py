"""Run a model's sample requests before its worker counts as ready."""

import mimetypes
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from workers.failures import Failure
from workers.messages import Field, Reply, Request
from workers.outcome import Fault, Remedy
from workers.runners.base import Runner


class NoClients:
    """The channel for a call that nobody waits for."""

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None: ...

    def departed(self) -> list[int]:
        return []


def sample_request(file: Path) -> Request:
    """The file as a request's body, with the content type that its name suggests."""
    content_type = mimetypes.guess_type(file)[0] or ""
    return Request("sample", [Field("body", file.read_bytes(), content_type)])


def warm_up(runner: Runner, samples: tuple[Path, ...], threads: int, about: dict[str, Any]) -> Fault | None:
    """What the calls report is added to `about`."""
    for file in samples:
        outcome = runner.run([sample_request(file)], NoClients(), threads)
        about |= outcome.about
        result = outcome.fault or outcome.results[0]
        if isinstance(result, Reply):
            continue
        if result.remedy is Remedy.MOVE:
            return result
        cause = result.failure or Failure(kind="load", type="PredictionException", message=result.message)
        message = f"{cause.message} (for the warm-up sample {file.name})"
        return Fault(Remedy.REPLACE, cause.type, replace(cause, kind="load", message=message))
    return None
