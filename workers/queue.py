"""The bounded queue between the event loop, which puts jobs, and workers, which take batches."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice

from workers import batching
from workers.job import Job
from workers.spec import ModelSpec


class BatchQueue:
    """A batch forms when a worker is free, from what is waiting then."""

    def __init__(self, spec: ModelSpec) -> None:
        self.unanswered: set[Job] = set()  # Waiting or running. Only the event loop changes it.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Job] = deque()
        self._expired: list[Job] = []
        self.configure(spec)

    def __len__(self) -> int:
        return len(self._waiting)

    def configure(self, spec: ModelSpec) -> None:
        self.limit = spec.queue_size
        self._batch_size = spec.batch_size
        self._by_size = spec.batch_by_size and spec.batch_size > 1
        self._delay_s = spec.max_batch_delay_ms / 1000
        self._max_wait_s = spec.client_timeout_ms / 1000 or math.inf
        self._patience = batching.Patience(strict=spec.strict_batch_delay)

    def put(self, job: Job) -> None:
        """The caller has checked that there is room."""
        with self._lock:
            job.queued = True
            self.unanswered.add(job)
            self._waiting.append(job)
            self._patience.arrived(len(self.unanswered))
            # A worker is woken to start its clock and to leave, not for each job in between.
            if len(self._waiting) == 1 or self._is_complete():
                self._changed.notify()

    def put_back(self, jobs: Sequence[Job]) -> None:
        """Return jobs to the front. They were accepted once, so the limit does not apply."""
        with self._lock:
            for job in reversed(jobs):
                if not job.done:
                    job.queued = True
                    self._waiting.appendleft(job)
            self._changed.notify()

    def forget(self, job: Job) -> None:
        """The job is done; if it was still waiting, its place is free."""
        self.unanswered.discard(job)
        if job.queued:
            with self._lock:
                if job.queued:
                    job.queued = False
                    self._waiting.remove(job)

    def waiting(self) -> list[Job]:
        with self._lock:
            return list(self._waiting)

    def pop_expired(self, now: float) -> list[Job]:
        """The jobs that have waited longer than their clients allow."""
        with self._lock:
            self._set_aside_expired(now)
            expired, self._expired = self._expired, []
        return expired

    def wake_all(self) -> None:
        """Make waiting workers look at their `should_stop` again."""
        with self._lock:
            self._changed.notify_all()

    def take(self, should_stop: Callable[[], bool]) -> list[Job]:
        """Block until there is a batch, or return none once `should_stop`. For worker threads."""
        with self._lock:
            jobs = self._next_batch(should_stop)
            if self._waiting:
                self._changed.notify()  # What is left, or the wake-up that we used, is another's.
            return jobs

    def _next_batch(self, should_stop: Callable[[], bool]) -> list[Job]:
        held_back = False
        while not should_stop():
            now = time.monotonic()
            self._set_aside_expired(now)
            if not self._waiting:
                held_back = False
                self._changed.wait()
                continue
            if self._is_complete():
                return self._pop_batch()
            # Never hold a job back until it expires.
            remaining_s = self._waiting[0].arrived + min(self._delay_s, self._max_wait_s / 2) - now
            if remaining_s <= 0:
                if held_back:
                    self._patience.waited_out(len(self.unanswered))
                return self._pop_batch()
            held_back = True
            self._changed.wait(remaining_s)
        return []

    def _is_complete(self) -> bool:
        return (
            len(self._waiting) >= self._batch_size
            or self._waiting[0].request.alone
            or not self._patience.expects_more(len(self.unanswered))
        )

    def _pop_batch(self) -> list[Job]:
        if self._batch_size == 1 or self._waiting[0].request.alone:
            jobs = [self._waiting.popleft()]
        else:
            window = islice(self._waiting, self._batch_size * batching.WINDOW_BATCHES)
            jobs = [job for job in window if not job.request.alone]
            if self._by_size and len(jobs) > self._batch_size:
                jobs = [jobs[i] for i in batching.choose_by_size([j.size for j in jobs], self._batch_size)]
            del jobs[self._batch_size :]
            for job in jobs:
                self._waiting.remove(job)
        for job in jobs:
            job.queued = False
        return jobs

    def _set_aside_expired(self, now: float) -> None:
        while self._waiting and now - self._waiting[0].arrived > self._max_wait_s:
            job = self._waiting.popleft()
            job.queued = False
            self._expired.append(job)
