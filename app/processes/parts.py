"""What a process knows of the other processes' parts of a pool."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from app.processes.forwarding import Forwarding
from workers.failures import Failure
from workers.placement.rules import Placement
from workers.policies.sizes import Size
from workers.pools.pool import Status
from workers.scheduling.worker import State, WorkerView


class Assignment(NamedTuple):
    """What the owner has decided for a pool."""

    min_workers: int
    max_workers: int
    target: int
    home: int  # The process that gets the first worker.
    whole: bool  # It lives in that process alone.
    code: int  # It changes when the workers are to be replaced.
    revision: int  # It changes with every order, so that a report can say which it answers.


class FarWorker(NamedTuple):
    id: int
    pid: int
    state: State
    busy: bool
    loaded: bool
    placement: Placement
    device: str
    started_at: float
    size: Size | None

    @classmethod
    def of(cls, worker: WorkerView) -> "FarWorker":
        return cls(*(getattr(worker, name) for name in cls._fields))


class Report(NamedTuple):
    """A process's account of its own part."""

    revision: int
    status: Status
    settled: bool
    load_failure: Failure | None
    has_loaded: bool
    moved_because: str  # Why it has given up on threads, if it has.
    last_used: float
    unanswered: int
    waiting: int
    workers: tuple[FarWorker, ...]
    sequences: frozenset[bytes]
    about: dict[str, Any]


@dataclass(slots=True, eq=False)
class Part:
    index: int
    forwarding: Forwarding
    report: Report
    load: int = 0  # The jobs that it last reported, corrected by what we have sent and got back since.
    ours: int = 0  # The jobs of ours that it has.

    def job_sent(self) -> None:
        self.load += 1
        self.ours += 1

    def job_ended(self) -> None:
        self.ours -= 1
        self.load = max(self.ours, self.load - 1)
