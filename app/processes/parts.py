"""A pool's parts, one in each process: the share that each is given, and what it reports back."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from app.processes.forwarding import Forwarding, MovableJob, OnEnd
from workers.description import Description
from workers.errors import ServingError
from workers.failures import Failure
from workers.pools.pool import Status
from workers.scheduling.worker import WorkerSnapshot

OWNER = 0


class Assignment(NamedTuple):
    """What the owner has decided for a pool."""

    min_workers: int
    max_workers: int
    target: int
    home: int  # The process that gets the first worker.
    whole: bool  # All its workers are in the owner instead.
    code: int  # It changes when the workers are to be replaced.
    revision: int  # It changes with every decision, so that a report can say which it answers.


class Report(NamedTuple):
    """A process's account of its own part."""

    revision: int
    status: Status
    settled: bool
    load_failure: Failure | None
    has_loaded: bool
    moved_because: str  # Why it has given up on threads, if it has.
    used_at: float | None
    unanswered: tuple[int, int]  # Each pair is indexed by `Job.low`, since the classes have room apart.
    waiting: tuple[int, int]
    workers: tuple[WorkerSnapshot, ...]
    sequences: frozenset[bytes]
    description: Description | None


@dataclass(slots=True, eq=False)
class Part:
    index: int
    forwarding: Forwarding
    report: Report
    # The jobs that it last reported, corrected by what we have sent and got back since.
    load: list[int] = field(default_factory=lambda: [0, 0])
    ours: list[int] = field(default_factory=lambda: [0, 0])  # The jobs of ours that it has.

    def note(self, report: Report) -> None:
        self.report, self.load = report, list(map(max, report.unanswered, self.ours))

    def ahead_of(self, *, low: bool) -> int:
        """How many of its jobs a new one of that class would wait for."""
        return sum(self.load) if low else self.load[False]

    def send(self, key: str, job: MovableJob, on_end: OnEnd | None = None) -> None:
        """Without `on_end`, a job that it refuses fails."""
        self.load[job.low] += 1
        self.ours[job.low] += 1
        self.forwarding.send(key, job, partial(self._ended, job, on_end))

    def _ended(self, job: MovableJob, on_end: OnEnd | None, refusal: ServingError | None) -> None:
        self.ours[job.low] -= 1
        self.load[job.low] = max(self.ours[job.low], self.load[job.low] - 1)
        if on_end:
            on_end(refusal)
        elif refusal:
            job.refused = True
            job.fail(refusal)


def split(total: int, weights: list[int]) -> list[int]:
    """Whole parts that add up to `total`, in proportion to the weights."""
    parts, left, weight_left = [], total, sum(weights)
    for weight in weights:
        parts.append(left * weight // weight_left if weight else 0)
        left, weight_left = left - parts[-1], weight_left - weight
    return parts


def shares(target: int, home: int, processes: int) -> list[int]:
    """Workers are dealt out one by one from `home` on, so that scaling moves none."""
    each, extra = divmod(target, processes)
    return [each + ((index - home) % processes < extra) for index in range(processes)]
