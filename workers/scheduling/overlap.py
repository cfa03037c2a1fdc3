"""Async handlers, the server's side: the calls that one worker has in flight."""

import itertools
import math
import threading
import time
from dataclasses import dataclass

from workers.job import Job
from workers.messages import Reply, Request
from workers.runners.base import Fault, Outcome
from workers.scheduling.batch import SHARED_PATIENCE_S, send_piece
from workers.scheduling.worker import State, Worker

MAX_CALLS = 256  # In one worker. More wait in the queue.
# The handler's event loop ends an overdue call by itself. If it has not this much later, it is blocked.
BLOCKED_AFTER_S = 0.3
WIND_DOWN_S = 3.0  # For the loop to end after a retired worker's last call.


def serve_calls(worker: Worker) -> Fault | None:
    calls = CallsInFlight(worker)
    worker.hold(calls)
    try:
        return worker.runner.overlap(calls, worker.owner.torch_threads)
    finally:
        calls.close()
        worker.let_go(calls)


@dataclass(slots=True)
class _Call:
    job: Job
    started: float
    deadline: float


class CallsInFlight:
    """A feeder thread stays in `receive`; the worker's own thread does the rest."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._allowed_s = worker.spec.response_timeout_s + BLOCKED_AFTER_S
        self._keys = itertools.count()
        self._calls: dict[int, _Call] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._waiting_for_client = False
        self._end_by = math.inf

    # As the watchdog sees them.

    @property
    def jobs(self) -> list[Job]:
        return [call.job for call in self._all()]

    @property
    def started(self) -> float:
        return min((call.started for call in self._all()), default=time.monotonic())

    @property
    def deadline(self) -> float:
        deadlines = [] if self._waiting_for_client else [call.deadline for call in self._all()]
        return min(deadlines, default=self._end_by)

    def extend(self, seconds: float) -> None:
        self._end_by += seconds
        for call in self._all():
            call.deadline += seconds

    # As the runner sees them.

    def receive(self) -> tuple[int, Request] | None:
        worker, queue = self._worker, self._worker.owner.queue
        self._wait_for_fewer_than(MAX_CALLS)
        for job in queue.take(lambda: self._closed or worker.should_stop(), worker):
            with self._changed:
                if not self._is_over():
                    now = time.monotonic()
                    job.queue_s = now - job.arrived
                    self._calls[key := next(self._keys)] = _Call(job, now, now + self._allowed_s)
                    return key, job.request
            worker.inbox.post(queue.put_back, [job])
        self._wait_for_fewer_than(1)
        self._end_by = time.monotonic() + WIND_DOWN_S
        return None

    def send(self, pieces: dict[int, Reply]) -> None:
        for key, piece in pieces.items():
            if call := self._calls.get(key):
                started, self._waiting_for_client = time.monotonic(), True
                send_piece(call.job, piece, SHARED_PATIENCE_S, self._worker.inbox)
                now = time.monotonic()
                if now - started > BLOCKED_AFTER_S / 2:
                    self.extend(now - started)
                call.deadline, self._waiting_for_client = now + self._allowed_s, False

    def departed(self) -> list[int]:
        return [key for key, call in self._calls.copy().items() if call.job.done]

    def finish(self, key: int, outcome: Outcome) -> None:
        worker = self._worker
        worker.inbox.post(worker.owner.on_outcome, worker, [self._calls[key].job], outcome)
        with self._changed:
            del self._calls[key]
            self._changed.notify()
        if worker.spec.sequence_batching:  # The next of its sequence may go now.
            worker.owner.queue.wake_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._worker.owner.queue.wake_all()

    def _all(self) -> list[_Call]:
        return list(self._calls.copy().values())

    def _is_over(self) -> bool:
        return self._closed or self._worker.state is State.STOPPED

    def _wait_for_fewer_than(self, count: int) -> None:
        with self._changed:
            while len(self._calls) >= count and not self._is_over():
                self._changed.wait(1)  # The watchdog stops a worker without a word to us.
