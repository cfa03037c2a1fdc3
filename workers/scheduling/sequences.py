"""Sequence batching: requests that share an id go to one worker, one at a time and in order."""

import math
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from workers import clock
from workers.errors import BadRequest, Preempted, SequenceLost, Unavailable
from workers.job import Job
from workers.messages import Headers, InSequence, Request
from workers.scheduling.queue import BatchQueue
from workers.scheduling.worker import Worker
from workers.spec import ModelSpec

DEFAULT_MAX_IDLE_MS = 60_000
MAX_ID_BYTES = 256
MAX_LOST_IDS = 10_000  # Past it, the one that was asked for longest ago is forgotten.


@dataclass(eq=False)
class _Sequence:
    id: bytes
    opened: float
    active: float
    background: bool
    worker: Worker | None = None  # The one that holds its state.
    jobs: list[Job] = field(default_factory=list)  # Unanswered, oldest first.
    taken: int = 0
    last_taken: str = ""  # The request's id.
    invented: bool = False  # Its id is ours, and no reply has told the client yet.
    closed: bool = False


class SequenceQueue(BatchQueue):
    """The event loop changes the tables under the lock, and workers read them under it."""

    def __init__(self, spec: ModelSpec, call_size: int = 0) -> None:
        super().__init__(spec, call_size)
        self._scaled_to_zero = False
        self._open: dict[bytes, _Sequence] = {}
        self._sequence_of: dict[Job, _Sequence] = {}
        # Whether each was a background sequence, in the order in which they were last asked for.
        self._lost: dict[bytes, bool] = {}
        self._workers: dict[Worker, float] = {}  # With the time by which each must leave.

    @property
    def in_use(self) -> bool:
        return bool(self.unanswered or self._open)

    def configure(self, spec: ModelSpec, call_size: int = 0) -> None:
        super().configure(spec, call_size)
        self._by_size = False
        self._spec = spec
        self._id, self._start, self._end = (name.lower().encode() for name in spec.sequence_headers)
        self._max_idle_s = (spec.sequence_max_idle_ms or DEFAULT_MAX_IDLE_MS) / 1000
        self._lifetime_s = spec.sequence_timeout_ms / 1000 or math.inf

    @property
    def open_sequences(self) -> frozenset[bytes]:
        with self._lock:
            return frozenset(each.id for each in self._open.values() if not each.background)

    def sequence_id(self, request: Request) -> bytes:
        return (request.sequence and request.sequence.id) or _header(request.headers, self._id)

    def has_sequence_of(self, request: Request) -> bool:
        sequence = self._open.get(sequence_id := self.sequence_id(request))
        return not (sequence.background if sequence else self._lost.get(sequence_id, True))

    def put(self, job: Job) -> None:
        if job.low:
            raise BadRequest(
                f"Model {self._spec.label} has sequenceBatching, which cannot go with low priority "
                "(X-Priority: low, a job or a bulk run): its sequence would keep an online client from one "
                "of the maxNumSequence places"
            )
        request, given = job.request, job.request.sequence or InSequence()
        place = InSequence(  # What the protocol did not say, a client may have put in headers.
            self.sequence_id(request),
            given.start or _is_set(request.headers, self._start),
            given.end or _is_set(request.headers, self._end),
        )
        if invented := not place.id and not request.alone:  # To describe a model opens no sequence.
            place = InSequence(f"ts-seq-{uuid.uuid4()}".encode(), True, place.end)
        if place.id:
            request.sequence = place
            self.sweep(job.arrived, scaled_to_zero=self._scaled_to_zero)
            sequence = self._admit(place, job)
            with self._lock:
                self._open[place.id] = self._sequence_of[job] = sequence
                sequence.jobs.append(job)
                sequence.invented = invented
                sequence.background &= request.background
        super().put(job)
        self.wake_all()

    def put_back(self, jobs: Sequence[Job]) -> None:
        orphans = []
        with self._lock:
            for job in jobs:
                if (sequence := self._sequence_of.get(job)) is None:
                    continue
                if self._open.get(sequence.id) is not sequence:  # A sweep has found it lost meanwhile.
                    orphans.append(job)
                elif sequence.taken == 1:
                    sequence.worker, sequence.taken = None, 0  # It has no state yet to lose.
        for job in orphans:
            job.fail(self._lost_error())
        super().put_back(jobs)
        self.wake_all()

    def forget(self, job: Job) -> None:
        super().forget(job)
        reply = job.unread_reply
        with self._lock:
            if sequence := self._sequence_of.pop(job, None):
                sequence.jobs.remove(job)
                sequence.active = clock.now()
                sequence.closed |= reply is not None and (job.request.sequence or InSequence()).end
                # Otherwise it would hold one of maxNumSequence places, and nobody could name it to end it.
                sequence.closed |= sequence.invented and reply is None and not job.streaming
            for ended in _header(reply.headers if reply else [], self._end).split(b";"):
                if closing := self._open.get(ended.strip()):
                    closing.closed = True
            self._changed.notify_all()  # The next of its sequence may go now.

    def sweep(self, now: float, *, scaled_to_zero: bool = False) -> None:
        orphans, self._scaled_to_zero = [], scaled_to_zero
        with self._lock:
            self._workers = {w: by for w, by in self._workers.items() if not w.stopped}
            for sequence in list(self._open.values()):
                if not sequence.jobs and self._has_ended(sequence, now):
                    del self._open[sequence.id]
                elif sequence.worker is not None and sequence.worker.stopped:
                    del self._open[sequence.id]
                    self._remember_lost(sequence)
                    orphans += [job for job in sequence.jobs if job.queued]
            if any(worker.retiring for worker in self._workers):
                self._changed.notify_all()
        for job in orphans:
            job.fail(self._lost_error())

    def take(self, should_stop: Callable[[], bool], worker: Worker) -> list[Job]:
        with self._lock:
            self._workers.setdefault(worker, math.inf)
        return super().take(lambda: should_stop() and not self._stays(worker), worker)

    def take_follow_ups(self, live: Sequence[Job], limit: int, worker: Worker) -> list[Job]:
        with self._lock:
            self._set_aside_expired(clock.now())
            running = {self._sequence_of.get(job) for job in live} - {None}
            offered = [job for job in self._offered_to(worker) if self._sequence_of.get(job) in running]
            return self._pop_batch(offered, limit, worker) if offered and limit > 0 else []

    def _admit(self, place: InSequence, job: Job) -> _Sequence:
        spec, sequence_id = self._spec, place.id
        if len(sequence_id) > MAX_ID_BYTES:
            raise BadRequest(f"A sequence id may have {MAX_ID_BYTES} bytes, not {len(sequence_id)}")
        if sequence_id in self._lost and not place.start:
            self._lost[sequence_id] = self._lost.pop(sequence_id)
            raise self._lost_error()
        sequence = self._open.get(sequence_id)
        if sequence is None:
            if len(self._open) >= spec.max_sequences and (job.request.background or not self._preempt()):
                raise Unavailable(
                    f"Model {spec.label} has maxNumSequence ({spec.max_sequences}) open already"
                )
            self._lost.pop(sequence_id, None)
            return _Sequence(sequence_id, job.arrived, job.arrived, job.request.background)
        if job.arrived - sequence.opened > self._lifetime_s:
            raise SequenceLost(
                f"This sequence has outlived sequenceTimeoutMSec ({spec.sequence_timeout_ms:g})"
            )
        if sum(waiting.queued for waiting in sequence.jobs) >= spec.max_sequence_queue_size:
            limit = f"maxSequenceJobQueueSize ({spec.max_sequence_queue_size})"
            raise Unavailable(f"This sequence has {limit} requests waiting already")
        return sequence

    def _preempt(self) -> bool:
        """End a background sequence, if there is one, to make room for a client's."""
        if sequence := next((each for each in self._open.values() if each.background), None):
            for job in list(sequence.jobs):
                job.fail(Preempted())
            with self._lock:
                del self._open[sequence.id]
                self._remember_lost(sequence)
        return sequence is not None

    def _has_ended(self, sequence: _Sequence, now: float) -> bool:
        idle, old = now - sequence.active > self._max_idle_s, now - sequence.opened > self._lifetime_s
        return sequence.closed or idle or old

    def _remember_lost(self, sequence: _Sequence) -> None:
        self._lost[sequence.id] = sequence.background
        if len(self._lost) > MAX_LOST_IDS:
            del self._lost[next(iter(self._lost))]

    def _lost_error(self) -> SequenceLost:
        return SequenceLost(
            f"The worker of model {self._spec.label} that held this sequence's state is gone; "
            f"start again with a new id, or with the header {self._start.decode()}: true"
        )

    # The rest runs in workers' threads, under the lock.

    def _stays(self, worker: Worker) -> bool:
        """A worker that is being retired keeps its sequences for up to one `responseTimeout`."""
        if not worker.retiring:
            return False
        now = clock.now()
        self._workers[worker] = leave_by = min(self._workers[worker], now + self._spec.response_timeout_s)
        own = [sequence for sequence in self._open.values() if sequence.worker is worker]
        return now < leave_by and any(sequence.jobs or not self._scaled_to_zero for sequence in own)

    def _offered_to(self, worker: Worker) -> Sequence[Job]:
        # New sequences go to whichever workers have the fewest.
        load = Counter(sequence.worker for sequence in self._open.values())
        loads = {each: load[each] for each in self._workers if not each.should_stop()}
        takes_new = worker in loads and loads[worker] == min(loads.values())
        # An async call whose client has left is answered for, and still runs.
        running = {job.request.id for job in worker.jobs}
        offered = []
        for job in self._waiting:
            sequence = self._sequence_of.get(job)
            if sequence is None or (
                self._is_next(job, sequence, running)
                and (sequence.worker is worker if sequence.worker else takes_new)
            ):
                offered.append(job)
        return offered

    def _is_next(self, job: Job, sequence: _Sequence, running: set[str]) -> bool:
        if self._spec.continuous_batching and not self._spec.async_handler:
            # It joins its sequence's stream between two steps, which is how TorchServe's clients cancel one.
            return all(earlier.streaming for earlier in sequence.jobs[: sequence.jobs.index(job)])
        return sequence.jobs[0] is job and sequence.last_taken not in running

    def _pop_batch(self, offered: Sequence[Job], limit: int, worker: Worker) -> list[Job]:
        jobs = super()._pop_batch(offered, limit, worker)
        for job in jobs:
            if sequence := self._sequence_of.get(job):
                sequence.worker, sequence.last_taken = worker, job.request.id
                sequence.taken += 1
        self._changed.notify_all()  # Who has the fewest may have changed.
        return jobs


def _header(headers: Headers, name: bytes) -> bytes:
    return next((value for key, value in headers if key == name), b"")


def _is_set(headers: Headers, name: bytes) -> bool:
    return _header(headers, name).lower() == b"true"
