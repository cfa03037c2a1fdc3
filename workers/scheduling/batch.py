"""A batch in a worker's hands: its deadline, its streams, and splitting it when it fails."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from workers.errors import TimedOut
from workers.job import Job
from workers.messages import Reply, Request
from workers.runners.base import Channel, Fault, Outcome, Remedy
from workers.scheduling.inbox import Inbox
from workers.spec import ModelSpec

Call = Callable[[list[Request], Channel], Outcome]

# A client that is a megabyte behind holds up the requests that share its steps or its event loop.
SHARED_PATIENCE_S = 5.0


class Held(Protocol):
    """What a worker has in hand, as the watchdog sees it."""

    @property
    def jobs(self) -> list[Job]: ...

    @property
    def started(self) -> float: ...

    @property
    def deadline(self) -> float: ...

    def extend(self, seconds: float) -> None: ...


class Batch:
    """Runs in the worker's thread. It is also the channel from the handler to the clients."""

    def __init__(self, jobs: list[Job], spec: ModelSpec, inbox: Inbox) -> None:
        self.jobs = jobs
        self.started = time.monotonic()
        self.deadline = self.started + spec.response_timeout_s  # The watchdog reads it.
        self._spec = spec
        self._inbox = inbox
        self._running: Sequence[Job] = jobs
        for job in jobs:
            job.queue_s = job.queue_s or self.started - job.arrived

    def extend(self, seconds: float) -> None:
        self.deadline += seconds

    def run(self, call: Call) -> Iterator[tuple[list[Job], Outcome]]:
        """Yield the final outcome of each part. Halves run within the deadline of the whole."""
        parts = [self.jobs]
        while parts:
            self._running = jobs = [job for job in parts.pop() if not job.done]
            if not jobs:
                continue
            outcome = call([job.request for job in jobs], self)
            if outcome.fault is not None and self._should_split(jobs, outcome.fault):
                middle = len(jobs) // 2
                parts += [jobs[middle:], jobs[:middle]]
            else:
                yield jobs, outcome

    def send(self, pieces: dict[int, Reply]) -> None:
        timeout_s = self._spec.response_timeout_s
        self.deadline = math.inf  # Time spent waiting for a client is not the handler's.
        try:
            for index, piece in pieces.items():
                send_piece(self._running[index], piece, timeout_s, self._inbox)
        finally:
            self.deadline = time.monotonic() + timeout_s

    def departed(self) -> list[int]:
        return [index for index, job in enumerate(self._running) if job.done]

    def _should_split(self, jobs: list[Job], fault: Fault) -> bool:
        if len(jobs) == 1 or self._spec.stateful or any(job.streaming for job in jobs):
            return False
        return fault.remedy is Remedy.HALVE or (
            fault.remedy is Remedy.SPLIT and self._spec.split_failed_batches
        )


def send_piece(job: Job, piece: Reply, patience_s: float, inbox: Inbox) -> None:
    if wait_for_client(job, piece, patience_s, inbox):
        inbox.post(job.deliver, piece)


def wait_for_client(job: Job, piece: Reply, patience_s: float, inbox: Inbox) -> bool:
    """Block until the client has room for `piece`. If it reads nothing in time, its job fails."""
    has_room = job.wait_for_room(piece, patience_s)
    if not has_room:
        inbox.post(job.fail, TimedOut(f"The client read nothing for {patience_s:g} s"))
    return has_room
