"""The batches that one worker has in flight: taking them, their deadlines, their streams and splitting."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from workers import clock
from workers.errors import TimedOut
from workers.handling.modes import Mode
from workers.job import Job
from workers.messages import Reply
from workers.outcome import Fault, Outcome, Remedy

if TYPE_CHECKING:
    from workers.scheduling.worker import Worker

SLOW_CLIENT_S = 5.0  # How long a client that reads nothing may hold up other requests.
_LONG_BATCH_S = 0.5
WIND_DOWN_S = 3.0  # How long a retired worker has to end after its last batch.


class BatchNotes(Protocol):
    """Where a thread worker notes what it is running, so that a crash of the server can be traced to it."""

    def hold(self, jobs: list[Job]) -> int:
        """Returns the note's slot, or 0 if there was no room."""

    def release(self, slot: int) -> None: ...

    def close(self) -> None: ...


class Batch:
    """The requests of one call to the handler, and the channel through which it answers them."""

    slot = 0  # In its worker's notes.

    def __init__(self, key: int, jobs: list[Job], holder: "InFlightBatches", allowed_s: float) -> None:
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


class InFlightBatches:
    """Iterating gives the batches to run. With a depth, one thread iterates and others finish them."""

    def __init__(self, worker: "Worker", mode: Mode) -> None:
        self.last_batch_times = (0.0, 0.0)  # The start and the end of the batch that finished last.
        self.last_jobs: Sequence[Job] = ()  # That batch's, if it was long enough to have stalled the server.
        self.mode = mode
        self._worker, self._queue, self._inbox = worker, worker.pool.queue, worker.inbox
        self._allowed_s = worker.spec.response_timeout_s + mode.grace_s
        self._keys = itertools.count()
        self._batches: dict[int, Batch] = {}
        self._halves: deque[Batch] = deque()  # These are in `_batches` too, and have yet to run.
        self._lock = threading.Lock()  # A batch is taken before `close`, or is put back.
        self._changed = threading.Event()
        self._closed = False
        self._waiting_for_client = False
        self._end_by = math.inf

    # These run on the event loop.

    @property
    def batches(self) -> list[Batch]:
        return list(self._batches.copy().values())

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(job for batch in self.batches for job in batch.jobs))

    @property
    def running(self) -> list[Batch]:
        """The batches that the handler may be at work on. The others are waiting to run."""
        return self.batches[:1] if self.mode.in_order else self.batches

    @property
    def deadline(self) -> float:
        # Time spent waiting for a client is not the handler's.
        deadlines = [] if self._waiting_for_client else [batch.deadline for batch in self.running]
        return min(deadlines, default=self._end_by)

    @property
    def silent_since(self) -> float:
        """Since when, by `time.monotonic`, it has had work and given nothing. Infinite if it has none."""
        if not self._batches:
            return math.inf
        # It is rounded so that a report to the other processes stays equal to the last one.
        return round(max(clock.to_monotonic(self.deadline - self._allowed_s), self.last_batch_times[1]), 1)

    def charge(self, paused_s: float) -> None:
        """Count a pause that this worker caused against its batches, as far as they were there for it."""
        for batch in self.batches:
            batch.deadline -= min(paused_s, time.monotonic() - batch.started)

    def close_if_background(self) -> bool:
        """Take no more batches if it is busy, and only with background requests. True if so."""
        with self._lock:
            only_background = self._worker.loaded and self._worker.in_background
            self._closed |= only_background
        return only_background

    def close(self) -> None:
        """Take no more batches."""
        with self._lock:
            self._closed = True
        self._wake()

    # These run in the worker's threads.

    def room_for_low(self, *, has_turn: bool) -> int:
        """How many low-priority requests its next batch may hold. The queue asks, under its lock."""
        batches = self.batches
        # Nothing overtakes a batch that is with the helpers, so a low-priority one must start at once.
        if self.mode.in_order and batches and not has_turn:
            return 0
        return self.mode.call_size if sum(batch.jobs[0].low for batch in batches) < self.mode.low_slots else 0

    def __iter__(self) -> Iterator[Batch]:
        leaving = False
        while not self._closed:
            if self._halves:
                half = self._halves.popleft()
                with self._lock:  # The batches are kept in the order in which they run.
                    self._batches[half.key] = self._batches.pop(half.key)
                yield self._noted(half)
            elif len(self._batches) >= (1 if leaving else self.mode.depth or 1):
                self._changed.wait()
                self._changed.clear()
            elif leaving:
                self._end_by = clock.now() + WIND_DOWN_S
                return
            elif not (jobs := self._next_jobs()):
                leaving = not self._halves and self._worker.should_stop()
            elif batch := self._hold(jobs, self._allowed_s):
                yield self._noted(batch)

    def _noted(self, batch: Batch) -> Batch:
        if notes := self._worker.notes:
            batch.slot = notes.hold(batch.jobs)
        return batch

    def send(self, batch: Batch, pieces: Mapping[int, Reply | Fault]) -> None:
        received = not pieces and not all(job.done for job in batch.jobs)
        for index, piece in pieces.items():
            job = batch.jobs[index]
            if isinstance(piece, Fault):
                self._inbox.post(job.fail, piece.to_error(job.request.id))
            elif self._wait_for_client(job, piece):
                self._inbox.post(job.deliver, piece)
                received = True
        if received:  # Pieces that nobody receives buy no time.
            batch.deadline = clock.now() + self._allowed_s

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        if batch.slot and (notes := self._worker.notes):
            notes.release(batch.slot)
        if outcome.fault is not None and self._should_split(batch.jobs, outcome.fault):
            middle = len(batch.jobs) // 2
            for half in batch.jobs[middle:], batch.jobs[:middle]:
                jobs = [job for job in half if not job.done]
                # The halves keep the deadline of the whole.
                if jobs and (again := self._hold(jobs, batch.deadline - clock.now())):
                    self._halves.appendleft(again)
        else:
            self._inbox.post(self._worker.pool.on_outcome, self._worker, batch.jobs, outcome)
        self.last_batch_times = (batch.started, ended := time.monotonic())
        self.last_jobs = batch.jobs if ended - batch.started > _LONG_BATCH_S else ()
        if self.mode.in_order:
            for waiting in self.batches:
                waiting.deadline = clock.now() + self._allowed_s
        del self._batches[batch.key]
        if self.mode.depth:
            self._wake()

    def _next_jobs(self) -> list[Job]:
        return self._queue.take(self._should_not_wait, self._worker)

    def _should_not_wait(self) -> bool:
        return self._closed or bool(self._halves) or self._worker.should_stop()

    def _hold(self, jobs: list[Job], allowed_s: float) -> Batch | None:
        batch = Batch(next(self._keys), jobs, self, allowed_s)
        with self._lock:
            if not self._closed:
                self._batches[batch.key] = batch
                return batch
        self._inbox.post(self._queue.put_back, jobs)
        return None

    def _wake(self) -> None:
        self._changed.set()
        self._queue.wake_all()

    def _should_split(self, jobs: list[Job], fault: Fault) -> bool:
        if len(jobs) == 1 or not self.mode.repeatable or any(job.streaming for job in jobs):
            return False
        return fault.remedy is Remedy.SPLIT

    def _wait_for_client(self, job: Job, piece: Reply) -> bool:
        """Block until the client has room for `piece`. False if it has left, or read nothing in time."""
        if job.wait_for_room(piece, 0):
            return not job.done
        started, self._waiting_for_client = clock.now(), True
        try:
            while not job.wait_for_room(piece, 0.25):
                limit_s = self._worker.spec.response_timeout_s
                if self._queue.depth(low=False) or len(self.jobs) > 1:
                    limit_s = min(limit_s, SLOW_CLIENT_S)
                if clock.now() - started >= limit_s:
                    self._inbox.post(job.fail, TimedOut(f"The client read nothing for {limit_s:g} s"))
                    return False
            return not job.done
        finally:
            for batch in self.batches:
                batch.deadline += clock.now() - started
            self._waiting_for_client = False


class Steps(InFlightBatches):
    """Continuous batching: each batch is one step, and requests join and leave between two steps."""

    _going_on: Sequence[Job] = ()

    def room_for_low(self, *, has_turn: bool) -> int:
        return self.mode.low_slots - sum(job.low and not job.done for job in self._going_on)

    def finish(self, batch: Batch, outcome: Outcome) -> None:
        self._going_on = [
            job
            for job, result in zip(batch.jobs, outcome.results, strict=False)
            if isinstance(result, Reply) and result.more and self._wait_for_client(job, result)
        ]
        super().finish(batch, outcome)

    def _next_jobs(self) -> list[Job]:
        live = [job for job in self._going_on if not job.done]
        if not live:
            return super()._next_jobs()
        if live[0].request.alone:
            return live
        # A request that cancels its sequence's stream cannot wait for a place, so a step may be twice as
        # large for those, as in TorchServe.
        live += self._queue.take_follow_ups(live, 2 * self.mode.call_size - len(live), self._worker)
        room = self.mode.call_size - len(live)
        if room <= 0 or self._worker.should_stop():
            return live
        return live + self._queue.take_now(room, self._worker)

    def _hold(self, jobs: list[Job], allowed_s: float) -> Batch | None:
        if batch := super()._hold(jobs, allowed_s):
            # As in TorchServe, a request's payload is there on its first step only.
            batch.requests = [replace(j.request, fields=[]) if j.streaming else j.request for j in jobs]
        return batch
