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
LOW_TURN_AFTER_S = 5.0  # How long online requests may keep all the low-priority ones from running.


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
    """A batch forms when a worker is free, from what is waiting then.

    Online jobs go first, then low-priority ones, then background ones, and a batch holds only one kind.
    Low-priority jobs wait apart, with `limit` places of their own and no time limit.
    """

    def __init__(self, spec: ModelSpec, call_size: int = 0) -> None:
        self.unanswered: set[Job] = set()  # Waiting or running. Only the event loop changes it.
        self.unanswered_low: set[Job] = set()  # The low-priority ones among them.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Job] = deque()  # Online jobs, and behind them background ones.
        self._low: deque[Job] = deque()
        self._passed_over_since = math.inf  # Since when online batches have started, and no low one has run.
        self._blocked = 0  # How many workers wait for `_changed`.
        self._expired: list[Job] = []
        self.configure(spec, call_size)

    def __len__(self) -> int:
        return len(self._waiting) + len(self._low)

    def depth(self, *, low: bool) -> int:
        """How many of the `limit` places are taken, of those for low-priority jobs or those for the rest."""
        return len(self._low if low else self._waiting)

    def load(self, *, low: bool) -> int:
        """As `depth`, with the jobs that are running."""
        return len(self.unanswered_low) if low else len(self.unanswered) - len(self.unanswered_low)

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
        self._low_clients = ClientCount(strict=spec.strict_batch_delay)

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
        if job.low:
            self._put_low(job)
            return
        waiting = self._waiting
        with self._lock:
            job.queued = True
            self.unanswered.add(job)
            if waiting and waiting[-1].request.background and not job.request.background:
                waiting.insert(self._count_online(), job)
            else:
                waiting.append(job)
            if self._batch_size > 1:
                self._clients.arrived(len(self.unanswered) - len(self.unanswered_low))
            # A worker is woken to start its clock and to leave, not for each job in between.
            if self._blocked and (len(waiting) == 1 or self._low or self._is_complete(waiting)):
                self._changed.notify()

    def _put_low(self, job: Job) -> None:
        with self._lock:
            if not self._low:
                self._passed_over_since = math.inf
            job.queued = True
            self.unanswered.add(job)
            self.unanswered_low.add(job)
            self._low.append(job)
            self._low_clients.arrived(len(self.unanswered_low))
            if self._blocked and (len(self._low) == 1 or self._is_complete(self._low)):
                self._changed.notify_all()  # Not every worker that waits has room for it.

    def put_back(self, jobs: Sequence[Job]) -> None:
        """Return jobs to the front of their class. They were accepted once, so the limit does not apply."""
        with self._lock:
            for job in reversed(jobs):
                if job.done:
                    continue
                job.queued = True
                self.unanswered.add(job)
                if job.low:
                    self.unanswered_low.add(job)
                    self._low.appendleft(job)
                else:
                    self._waiting.insert(self._count_online() if job.request.background else 0, job)
            self._wake_next()

    def forget(self, job: Job) -> None:
        """The job is done; if it was still waiting, its place is free."""
        if job.low:  # First, or a worker could count too few online clients and wait for another.
            self.unanswered_low.discard(job)
        self.unanswered.discard(job)
        if job.queued:
            self.withdraw(job)

    def withdraw(self, job: Job) -> bool:
        """Take a waiting job out. False if a worker has just taken it."""
        with self._lock:
            if not job.queued:
                return False
            job.queued = False
            (self._low if job.low else self._waiting).remove(job)
            if self._waiting and job.low and not self._low:
                self._changed.notify()  # Background jobs no longer wait behind it.
        self.unanswered_low.discard(job)
        self.unanswered.discard(job)
        return True

    def waiting(self) -> list[Job]:
        with self._lock:
            return [*self._waiting, *self._low]

    def newest_background(self) -> Job | None:
        with self._lock:
            return self._waiting[-1] if self._waiting and self._waiting[-1].request.background else None

    def client_waiting_since(self) -> float:
        """When the first online request in the queue came. Infinite if none waits."""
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
            if self._blocked and (self._waiting or self._low):
                self._wake_next()  # What is left, or the wake-up that we used, is another's.
            return jobs

    def take_now(self, limit: int, worker: "Worker") -> list[Job]:
        """Up to `limit` of the jobs that are waiting already, to join a batch that is running."""
        with self._lock:
            self._set_aside_expired(clock.now())
            offered = self._offered_to(worker)
            if self._low:
                offered, limit = self._choose_class(offered, limit, worker)
            return self._pop_batch(offered, limit, worker) if offered and not offered[0].request.alone else []

    def take_follow_ups(self, live: Sequence[Job], limit: int, worker: "Worker") -> list[Job]:
        """Up to `limit` waiting jobs that go on with the sequences of `live`."""
        return []

    def _offered_to(self, worker: "Worker") -> Sequence[Job]:
        """The online and background jobs that this worker may take, oldest first."""
        return self._waiting

    def _choose_class(
        self, offered: Sequence[Job], limit: int, worker: "Worker"
    ) -> tuple[Sequence[Job], int]:
        """While low-priority jobs wait: the jobs from which the next batch is made, and its largest size."""
        has_online, has_turn = offered and not offered[0].request.background, self._low_has_turn()
        if (has_turn or not has_online) and (room := worker.in_flight.room_for_low(has_turn=has_turn)) > 0:
            return self._low, min(limit, room)
        return offered if has_online else (), limit

    def _low_has_turn(self) -> bool:
        """Whether one low-priority batch is to go ahead of the online jobs.

        The online jobs that were there when the class was first passed over may have waited for its last
        batch, so they all go before its next.
        """
        since = self._passed_over_since
        first = self._waiting[0] if self._waiting else None
        owes_online = first is not None and not first.request.background and first.arrived <= since
        return clock.now() - since >= LOW_TURN_AFTER_S and not owes_online

    def _note_taken(self, job: Job) -> None:
        """While low-priority jobs wait: time how long none of them runs."""
        is_served = job.low or len(self.unanswered_low) > len(self._low)
        self._passed_over_since = math.inf if is_served else min(self._passed_over_since, clock.now())

    def _count_online(self) -> int:
        waiting = self._waiting
        return next((at for at, job in enumerate(waiting) if job.request.background), len(waiting))

    def _wake_next(self) -> None:
        if self._low:
            self._changed.notify_all()
        else:
            self._changed.notify()

    def _next_batch(self, should_stop: Callable[[], bool], worker: "Worker") -> list[Job]:
        held_back: ClientCount | None = None  # That of the class whose batch has waited for more.
        while not should_stop():
            if self._max_wait_s != math.inf:
                self._set_aside_expired(clock.now())
            # The worker's size differs from the queue's if its load chose it, or after a reload.
            offered, limit = self._offered_to(worker), worker.call_size
            if self._low:
                offered, limit = self._choose_class(offered, limit, worker)
            if not offered:
                held_back = None
                self._wait(None)
                continue
            if limit == 1 or self._is_complete(offered):
                return self._pop_batch(offered, limit, worker)
            # Never hold a job back until it expires.
            remaining_s = offered[0].arrived + min(self._delay_s, self._max_wait_s / 2) - clock.now()
            low = offered[0].low
            clients = self._low_clients if low else self._clients
            if remaining_s <= 0 or (low and self._low_has_turn()):
                if held_back is clients:
                    clients.waited_out(self.load(low=low))
                return self._pop_batch(offered, limit, worker)
            held_back = clients
            self._wait(remaining_s)
        return []

    def _wait(self, seconds: float | None) -> None:
        self._blocked += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._blocked -= 1

    def _is_complete(self, offered: Sequence[Job]) -> bool:
        first = offered[0]
        if len(offered) >= self._batch_size or first.request.alone or first.group is not None:
            return True
        return not (self._low_clients if first.low else self._clients).expects_more(self.load(low=first.low))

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
        if self._low:
            self._note_taken(first)
        waiting = self._low if first.low else self._waiting
        for job in jobs:
            job.queued = False
            waiting.remove(job)
        return jobs

    def _set_aside_expired(self, now: float) -> None:
        while self._waiting and now - self._waiting[0].arrived > self._max_wait_s:
            job = self._waiting.popleft()
            job.queued = False
            self._expired.append(job)
