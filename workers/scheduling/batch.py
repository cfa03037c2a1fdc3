"""One batch in a worker's hands. To the handler it is a call, and the channel to its clients."""

import time
from collections.abc import Callable, Mapping
from typing import Protocol

from workers import clock
from workers.job import Job
from workers.messages import Reply
from workers.outcome import Fault, Outcome


class Holder(Protocol):
    """The `InFlightBatches` that a batch is one of."""

    def send(self, batch: "Batch", pieces: Mapping[int, Reply | Fault]) -> None: ...

    def finish(self, batch: "Batch", outcome: Outcome) -> None: ...


class Batch:
    def __init__(self, key: int, jobs: list[Job], holder: Holder, allowed_s: float) -> None:
        self.key = key
        self.jobs = jobs
        self.requests = [job.request for job in jobs]
        self.started = time.monotonic()  # For measuring, so a pause counts.
        now = clock.now()
        self.deadline = now + allowed_s  # Its holder moves it, and the watchdog reads it.
        self._holder = holder
        for job in jobs:
            job.queue_s = job.queue_s or now - job.arrived

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        self._holder.send(self, pieces)

    def departed(self) -> list[int]:
        return [index for index, job in enumerate(self.jobs) if job.done]

    def finish(self, outcome: Outcome) -> None:
        self._holder.finish(self, outcome)

    def watch(self, on_departure: Callable[[], object]) -> None:
        for job in self.jobs:
            job.on_cancel = on_departure
