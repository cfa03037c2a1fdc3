"""The bounded queue between the event loop, which puts jobs, and workers, which take batches."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from workers import clock
from workers.job import Job
from workers.messages import Request
from workers.spec import ModelSpec

if TYPE_CHECKING:
    from workers.scheduling.worker import Worker

SIMILAR_SIZE = 1.5  # Requests within this ratio count as the same size, and keep their order.
WINDOW_BATCHES = 8  # How far down the queue to look for similar sizes, in batches.


class ClientCount:
    """Learns how many clients there are, so that a batch waits only for those that can still come.

    With no history a batch waits out the delay. The requests then in the pool are taken to be all
    there are, and later batches leave once that many are in. More than that starts the count again.
    """

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._clients = math.inf

    def arrived(self, in_pool: int) -> None:
        if in_pool > self._clients:
            self._clients = math.inf

    def waited_out(self, in_pool: int) -> None:
        if not self._strict:
            self._clients = in_pool

    def expects_more(self, in_pool: int) -> bool:
        return in_pool < self._clients


def choose_by_size(sizes: Sequence[int], limit: int) -> list[int]:
    """Indices, in order, of the oldest request and those nearest to it in size, since batches are padded.

    The oldest always goes, so nothing starves: a request leaves within as many batches as it has
    requests ahead of it.
    """
    oldest = sizes[0] + 1

    def distance(index: int) -> float:
        size = sizes[index] + 1
        return max(size / oldest, oldest / size, SIMILAR_SIZE)

    return sorted(sorted(range(len(sizes)), key=distance)[:limit])


class BatchQueue:
    """A batch forms when a worker is free, from what is waiting then. Background jobs wait at the back."""

    def __init__(self, spec: ModelSpec, call_size: int = 0) -> None:
        self.unanswered: set[Job] = set()  # Waiting or running. Only the event loop changes it.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Job] = deque()
        self._blocked = 0  # How many workers wait for `_changed`.
        self._expired: list[Job] = []
        self.configure(spec, call_size)

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def in_use(self) -> bool:
        """Whether a client would lose something if the workers went away."""
        return bool(self.unanswered)

    def configure(self, spec: ModelSpec, call_size: int = 0) -> None:
        self.limit = spec.queue_size
        self._batch_size = call_size or spec.batch_size
        self._by_size = spec.batch_by_size
        self._delay_s = spec.max_batch_delay_ms / 1000
        self._max_wait_s = spec.client_timeout_ms / 1000 or math.inf
        self._clients = ClientCount(strict=spec.strict_batch_delay)

    @property
    def open_sequences(self) -> frozenset[bytes]:
        """The ids of its clients' sequences. Those of background requests give it no claim to anything."""
        return frozenset()

    def sequence_id(self, request: Request) -> bytes:
        return b""

    def has_sequence_of(self, request: Request) -> bool:
        """Whether the request goes on with a client's sequence that this queue has open, or has lost."""
        return False

    def put(self, job: Job) -> None:
        """The caller has checked that there is room."""
        waiting = self._waiting
        with self._lock:
            job.queued = True
            self.unanswered.add(job)
            if waiting and waiting[-1].request.background and not job.request.background:
                waiting.insert(next(at for at, other in enumerate(waiting) if other.request.background), job)
            else:
                waiting.append(job)
            if self._batch_size > 1:
                self._clients.arrived(len(self.unanswered))
            # A worker is woken to start its clock and to leave, not for each job in between.
            if self._blocked and (len(waiting) == 1 or self._is_complete(waiting)):
                self._changed.notify()

    def put_back(self, jobs: Sequence[Job]) -> None:
        """Return jobs to the front. They were accepted once, so the limit does not apply."""
        with self._lock:
            for job in reversed(jobs):
                if not job.done:
                    job.queued = True
                    self.unanswered.add(job)
                    self._waiting.appendleft(job)
            self._changed.notify()

    def forget(self, job: Job) -> None:
        """The job is done; if it was still waiting, its place is free."""
        self.unanswered.discard(job)
        if job.queued:
            self.withdraw(job)

    def withdraw(self, job: Job) -> bool:
        """Take a waiting job out. False if a worker has just taken it."""
        with self._lock:
            if not job.queued:
                return False
            job.queued = False
            self._waiting.remove(job)
        self.unanswered.discard(job)
        return True

    def waiting(self) -> list[Job]:
        with self._lock:
            return list(self._waiting)

    def newest_background(self) -> Job | None:
        with self._lock:
            return self._waiting[-1] if self._waiting and self._waiting[-1].request.background else None

    def client_waiting_since(self) -> float:
        """When the first client in the queue came. Infinite if none waits."""
        with self._lock:
            return next((job.arrived for job in self._waiting if not job.request.background), math.inf)

    def pop_expired(self, now: float) -> list[Job]:
        """The jobs that have waited longer than their clients allow."""
        with self._lock:
            self._set_aside_expired(now)
            expired, self._expired = self._expired, []
        return expired

    def sweep(self, now: float, *, scaled_to_zero: bool = False) -> None:
        """Called whenever the pool reconciles, for a queue that keeps more than jobs."""

    def wake_all(self) -> None:
        """Make waiting workers look at their `should_stop` again."""
        with self._lock:
            self._changed.notify_all()

    def take(self, should_stop: Callable[[], bool], worker: "Worker") -> list[Job]:
        """Block until there is a batch, or return none once `should_stop`. For worker threads."""
        with self._lock:
            jobs = self._next_batch(should_stop, worker)
            if self._blocked and self._waiting:
                self._changed.notify()  # What is left, or the wake-up that we used, is another's.
            return jobs

    def take_now(self, limit: int, worker: "Worker") -> list[Job]:
        """Up to `limit` of the jobs that are waiting already, to join a batch that is running."""
        with self._lock:
            self._set_aside_expired(clock.now())
            offered = self._offered_to(worker)
            return self._pop_batch(offered, limit, worker) if offered and not offered[0].request.alone else []

    def take_follow_ups(self, live: Sequence[Job], limit: int, worker: "Worker") -> list[Job]:
        """Up to `limit` waiting jobs that go on with the sequences of `live`."""
        return []

    def _offered_to(self, worker: "Worker") -> Sequence[Job]:
        """The waiting jobs that this worker may take, oldest first."""
        return self._waiting

    def _next_batch(self, should_stop: Callable[[], bool], worker: "Worker") -> list[Job]:
        limit = worker.call_size  # It differs from the queue's if its load chose it, or after a reload.
        held_back = False
        while not should_stop():
            if self._max_wait_s != math.inf:
                self._set_aside_expired(clock.now())
            offered = self._offered_to(worker)
            if not offered:
                held_back = False
                self._wait(None)
                continue
            if limit == 1 or self._is_complete(offered):
                return self._pop_batch(offered, limit, worker)
            # Never hold a job back until it expires.
            remaining_s = offered[0].arrived + min(self._delay_s, self._max_wait_s / 2) - clock.now()
            if remaining_s <= 0:
                if held_back:
                    self._clients.waited_out(len(self.unanswered))
                return self._pop_batch(offered, limit, worker)
            held_back = True
            self._wait(remaining_s)
        return []

    def _wait(self, seconds: float | None) -> None:
        self._blocked += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._blocked -= 1

    def _is_complete(self, offered: Sequence[Job]) -> bool:
        return (
            len(offered) >= self._batch_size
            or offered[0].request.alone
            or offered[0].group is not None
            or not self._clients.expects_more(len(self.unanswered))
        )

    def _pop_batch(self, offered: Sequence[Job], limit: int, worker: "Worker") -> list[Job]:
        first = offered[0]
        if limit == 1 or first.request.alone:
            jobs = [first]
        else:
            group, background = first.group, first.request.background
            jobs = [
                job
                for job in islice(offered, limit * WINDOW_BATCHES)
                if job.group is group and job.request.background == background and not job.request.alone
            ]
            if self._by_size and len(jobs) > limit:
                jobs = [jobs[index] for index in choose_by_size([job.size for job in jobs], limit)]
            del jobs[limit:]
        for job in jobs:
            job.queued = False
            self._waiting.remove(job)
        return jobs

    def _set_aside_expired(self, now: float) -> None:
        while self._waiting and now - self._waiting[0].arrived > self._max_wait_s:
            job = self._waiting.popleft()
            job.queued = False
            self._expired.append(job)
