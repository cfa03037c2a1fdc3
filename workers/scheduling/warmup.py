"""Run a model's sample requests before its worker counts as ready."""

import mimetypes
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from workers.failures import Failure
from workers.messages import Field, InSequence, Reply, Request
from workers.outcome import Fault, Outcome, Remedy
from workers.runners.base import Runner
from workers.spec import ModelSpec


class NoClients:
    """The channel for a call that nobody waits for."""

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None: ...

    def departed(self) -> list[int]:
        return []


def sample_request(file: Path) -> Request:
    """The file as a request's body, with the content type that its name suggests."""
    content_type = mimetypes.guess_type(file)[0] or ""
    return Request("sample", [Field("body", file.read_bytes(), content_type)])


def warm_up(runner: Runner, spec: ModelSpec, threads: int, loaded: Outcome) -> Outcome:
    """The load's outcome, with the fault of a sample that failed, or with a newer description."""
    for file in () if loaded.fault else spec.warmup:
        request = sample_request(file)
        if spec.sequence_batching:
            request.sequence = InSequence(b"warm-up", start=True, end=True)
        while True:
            outcome = runner.run([request], NoClients(), threads)
            loaded.description = outcome.description or loaded.description
            result = outcome.fault or outcome.results[0]
            if isinstance(result, Fault):
                return Outcome(fault=_as_failed_load(result, file))
            if not (spec.continuous_batching and result.more):
                break
            request = replace(request, fields=[])  # Its next step, so that the handler does not keep it open.
    return loaded


def _as_failed_load(fault: Fault, sample: Path) -> Fault:
    if fault.remedy is Remedy.MOVE:
        return fault
    cause = fault.failure or Failure(kind="load", type="PredictionException", message=fault.message)
    message = f"{cause.message} (for the warm-up sample {sample.name})"
    return Fault(Remedy.REPLACE, cause.type, replace(cause, kind="load", message=message))
