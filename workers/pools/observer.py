"""What pools report, for metrics to count and for the store of failures to keep."""

from collections.abc import Sequence
from typing import NamedTuple

from workers.failures import Failure
from workers.job import Job
from workers.messages import Request, Sample
from workers.outcome import Stages
from workers.spec import ModelSpec


class Incident(NamedTuple):
    """A failure, with all that it takes to run it again."""

    spec: ModelSpec
    failure: Failure
    requests: Sequence[Request]  # The guilty one, or all that were in hand.
    digest: str  # Of the model's code.
    device: str
    versions: dict[str, str]  # Of the worker's libraries, as its load reported them.


class Observer:
    """Ignores everything. Every method is called on the event loop, so an override must be quick."""

    def worker_loaded(self, spec: ModelSpec, worker_id: int, load_s: float) -> None: ...

    def worker_restarted(self, spec: ModelSpec) -> None: ...

    def woke(self, spec: ModelSpec) -> None: ...

    def slept(self, spec: ModelSpec) -> None: ...

    def failed(self, spec: ModelSpec, failure: Failure) -> None: ...

    def batch_finished(
        self, spec: ModelSpec, size: int, handler_s: float, jobs: Sequence[Job] = (), stages: Stages = ()
    ) -> None: ...

    def batch_lost(self, spec: ModelSpec, handler_s: float, jobs: Sequence[Job], why: str) -> None:
        """Its worker hung, died or was stopped while it ran."""

    def recorded(self, spec: ModelSpec, samples: Sequence[Sample], jobs: Sequence[Job] = ()) -> None: ...
