"""A batch in a worker's hands: its deadline, its streams, and splitting it when it fails."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

from workers.errors import TimedOut
from workers.inbox import Inbox
from workers.job import Job
from workers.messages import Reply, Request
from workers.runner import Channel, Fault, Outcome, Remedy
from workers.spec import ModelSpec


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
            job.queue_s = self.started - job.arrived

    def run(self, call: Callable[[list[Request], Channel], Outcome]) -> Iterator[tuple[list[Job], Outcome]]:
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
                job = self._running[index]
                if job.wait_for_room(piece, timeout_s):
                    self._inbox.post(job.deliver, piece)
                else:
                    self._inbox.post(job.fail, TimedOut(f"The client read nothing for {timeout_s:g} s"))
        finally:
            self.deadline = time.monotonic() + timeout_s

    def departed(self) -> list[int]:
        return [index for index, job in enumerate(self._running) if job.done]

    def _should_split(self, jobs: list[Job], fault: Fault) -> bool:
        if len(jobs) == 1 or any(job.streaming for job in jobs):
            return False
        return fault.remedy is Remedy.HALVE or (
            fault.remedy is Remedy.SPLIT and self._spec.split_failed_batches
        )
