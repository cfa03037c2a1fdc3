"""Scheduling modes. Each is a policy over the one queue and pool, and this page picks a model's."""

from collections.abc import Callable

from workers.errors import BadRequest, InvalidModel
from workers.handling import envelopes
from workers.handling.async_handler import AsyncHandler
from workers.handling.handler import Handler
from workers.runners.base import Fault
from workers.scheduling.batch import Batch
from workers.scheduling.continuous import ContinuousHandler, serve_steps
from workers.scheduling.overlap import serve_calls
from workers.scheduling.queue import BatchQueue
from workers.scheduling.sequences import SequenceQueue
from workers.scheduling.worker import Worker
from workers.spec import ModelSpec


def queue_for(spec: ModelSpec) -> BatchQueue:
    return SequenceQueue(spec) if spec.sequence_batching else BatchQueue(spec)


def serving(spec: ModelSpec) -> Callable[[Worker], Fault | None]:
    if spec.async_handler:
        return serve_calls
    return serve_steps if spec.continuous_batching else serve_batches


def handler_class(spec: ModelSpec) -> type[Handler]:
    if spec.async_handler:
        return AsyncHandler
    return ContinuousHandler if spec.continuous_batching else Handler


def serve_batches(worker: Worker) -> Fault | None:
    """The plain mode: one call for each batch."""
    while jobs := worker.take():
        if fault := worker.run(Batch(jobs, worker.spec, worker.inbox)):
            return fault
    return None


def check(spec: ModelSpec) -> None:
    """Refuse settings that cannot go together."""
    torchrun = spec.yaml_config.get("torchrun")
    nodes = str(torchrun.get("nnodes") or 1) if isinstance(torchrun, dict) else "1"
    if spec.ranks and nodes not in ("1", "1:1"):
        raise InvalidModel(f"Model {spec.label} has nnodes: {nodes}, but a worker's ranks share one machine")
    if spec.async_handler and spec.ranks:
        raise InvalidModel(f"Model {spec.label} is async, so its ranks could not keep in step; use custom")
    if spec.envelope and not envelopes.can_open(spec):
        raise InvalidModel(f"Model {spec.label} has {_mode(spec)}, so it cannot have an envelope")


def check_envelope(spec: ModelSpec) -> None:
    if not envelopes.can_open(spec):
        raise BadRequest(f"Model {spec.label} has {_mode(spec)}, and so answers only at /predictions")


def _mode(spec: ModelSpec) -> str:
    return "asyncCommunication" if spec.async_handler else "continuousBatching"
