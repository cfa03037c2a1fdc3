"""Takes jobs from the store as their models have room, runs them, and stores what comes of each."""

import asyncio
import contextlib
import math
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from app.jobs.database import Database
from app.jobs.job import MAX_ATTEMPTS, Interrupted, StoredJob, StoredReply, StoredRequest, Target
from app.jobs.places import Places, Targets
from app.service.predictions import Predictions
from app.tracing.records import RequestRecord
from workers import clock
from workers.errors import ProcessLost, ServingError, Unavailable, WorkerDied
from workers.pools.pool import Pool, Status

if TYPE_CHECKING:
    from app.jobs.store import Store

RETRY_S = 1.0  # After a pool has refused a job, or the store has failed.
# How often a model is looked at while its jobs wait, if it is not ready and if it has online requests.
POLL_S, BUSY_POLL_S = 0.1, 0.01
YIELDED_BATCHES = 2  # After so many online batches a job joins the queue anyway, which will not starve it.

# Runs a request under a record. It gives the reply, and the error if that is a failure.
Perform = Callable[[StoredRequest, RequestRecord], Awaitable[tuple[StoredReply, ServingError | None]]]


@dataclass
class _Attempt:
    job: StoredJob
    record: RequestRecord
    pool: Pool | None  # It has one of this pool's places, until its handler is done.
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    withdrawn: bool = False


class Runner:
    def __init__(self, database: Database, targets: Targets, predictions: Predictions) -> None:
        self.id = secrets.token_hex(8)
        self.in_hand: dict[str, _Attempt] = {}  # By id, until what came of them is stored.
        # While this is held, every job that the store has as running here is in hand, or never will be.
        self.claiming = asyncio.Lock()
        self._database = database
        self._targets = targets
        self._predictions = predictions
        self._waiting: dict[str, None] = {}  # The queues that may have jobs, with the longest unserved first.
        self._paused_until: dict[str, float] = {}
        self._yielding_since: dict[
            str, int
        ] = {}  # How many batches the pool had run when a job first gave way.
        self._woken: set[str] = set()  # Their models have been woken, and no job has gone there since.
        self._unsaved = 0  # The jobs whose replies the store has refused.
        self._draining = False
        self._changed, self._idle = asyncio.Event(), asyncio.Event()

    async def run(self, perform: Perform) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                poll_s = BUSY_POLL_S if self._yielding_since else POLL_S
                with anyio.move_on_after(poll_s if self._waiting else None):
                    await self._changed.wait()
                self._changed.clear()
                # After a failure, the queues that have jobs are offered again within a second.
                with contextlib.suppress(ServingError):
                    async with self.claiming:
                        await self._claim(tasks, perform)

    def offer(self, queue: str) -> None:
        """Say that it has a job."""
        if queue not in self._waiting:
            self._waiting[queue] = None
            self._changed.set()

    def offer_only(self, queues: Collection[str]) -> None:
        """Call it while holding `claiming`."""
        self._waiting = {queue: None for queue in self._waiting if queue in queues}
        self._yielding_since = {queue: n for queue, n in self._yielding_since.items() if queue in queues}
        for queue in queues:
            self.offer(queue)

    def abandon(self, ids: Collection[str]) -> None:
        """For jobs that have been cancelled, or that another server has taken over."""
        for attempt in filter(None, map(self.in_hand.get, ids)):
            attempt.scope.cancel()

    def drain(self) -> None:
        """Start no more, and give back those that no worker has taken."""
        self._draining = True
        for attempt in self.in_hand.values():
            record = attempt.record
            model = record.spec and self._predictions.registry.listed(record.spec.name, record.spec.version)
            if model and record.job and record.submitted == 1 and model.pool.queue.withdraw(record.job):
                attempt.withdrawn = not record.job.queue_s
                record.job.fail(Unavailable("The server is shutting down"))

    async def wait_idle(self) -> None:
        async with self.claiming:
            pass  # A claim that was under way has its jobs in hand now.
        while self.in_hand:
            self._idle.clear()
            await self._idle.wait()

    async def _claim(self, tasks: TaskGroup, perform: Perform) -> None:
        for queue in list(self._waiting):
            if self._draining or self._unsaved or clock.now() < self._paused_until.get(queue, 0):
                continue
            self._paused_until.pop(queue, None)
            places = self._targets.places(Target.of(queue))
            taken = Counter(attempt.pool for attempt in self.in_hand.values())
            if (free := places.count - taken[places.pool]) <= 0 or self._must_wait(queue, places, tasks):
                continue
            del self._waiting[queue]
            claimed = await self._take(queue, free, places)
            if len(claimed) == free:
                self._waiting[queue] = None
            for job, request in claimed:
                record = RequestRecord(request.method, request.path, request.headers, request.id)
                record.low_priority = True
                self.abandon([job.id])  # An earlier attempt here may have been taken over and given back.
                self.in_hand[job.id] = attempt = _Attempt(job, record, places.pool)
                tasks.start_soon(self._attempt, attempt, request, perform, name="job")

    def _must_wait(self, queue: str, places: Places, tasks: TaskGroup) -> bool:
        """A job that would only wait in the pool's queue is safer in the store."""
        if (pool := places.pool) is None or Target.of(queue).is_workflow:
            return False
        if pool.status is not Status.READY and queue not in self._woken:
            self._paused_until[queue] = math.inf
            tasks.start_soon(self._wake, queue, pool, name="waking for a job")
            return True
        if places.is_occupied:
            since = self._yielding_since.setdefault(queue, pool.batches)
            if since <= pool.batches < since + YIELDED_BATCHES:
                return True
        self._yielding_since.pop(queue, None)
        self._woken.discard(queue)
        return False

    async def _wake(self, queue: str, pool: Pool) -> None:
        try:
            await pool.wake(low=True)
        except ServingError:
            self._paused_until[queue] = clock.now() + RETRY_S
        else:
            self._paused_until.pop(queue, None)
            self._woken.add(queue)  # A job goes even if the model falls asleep again at once.
            self._changed.set()

    async def _take(self, queue: str, count: int, places: Places) -> list[tuple[StoredJob, StoredRequest]]:
        # Last attempts run one at a time, so that a job that ends the server uses up no other job's.
        last = not any(attempt.job.attempts == MAX_ATTEMPTS for attempt in self.in_hand.values())
        return await self._database.run(
            lambda store: store.claim(self.id, queue, count, places, last_attempt=last)
        )

    async def _attempt(self, attempt: _Attempt, request: StoredRequest, perform: Perform) -> None:
        job = attempt.job
        try:
            with attempt.scope:
                if self._draining:
                    await self._save(lambda store: store.release(job))
                else:
                    ending = self._ending(attempt, *await perform(request, attempt.record))
                    # Its place is free from now, so that the next claim shares a commit with this reply.
                    attempt.pool = None
                    self._changed.set()
                    await self._save(ending)
        finally:
            if self.in_hand.get(job.id) is attempt:
                del self.in_hand[job.id]
            self._changed.set()
            self._idle.set()

    def _ending(
        self, attempt: _Attempt, reply: StoredReply, error: ServingError | None
    ) -> "Callable[[Store], object]":
        job, spec = attempt.job, attempt.record.spec
        version = spec.version if spec else None
        may_run_again = job.repeatable and job.attempts < MAX_ATTEMPTS
        if isinstance(error, ProcessLost) or (isinstance(error, WorkerDied) and may_run_again):
            return lambda store: store.recover(job)
        if not isinstance(error, Unavailable):
            return lambda store: store.finish(job, reply, error, version)
        if job.repeatable or not self._may_have_run(attempt):
            self._paused_until[job.queue] = clock.now() + RETRY_S
            return lambda store: store.release(job)
        interrupted = Interrupted.because(error.message[:1].lower() + error.message[1:])
        return lambda store: store.finish(job, None, interrupted, version)

    def _may_have_run(self, attempt: _Attempt) -> bool:
        """For one that ended with a 503. Most mean a refusal, but a pool that is closed gives one too."""
        record = attempt.record
        if Target.of(attempt.job.queue).is_workflow or record.submitted > 1:
            return True
        return bool(record.job and not attempt.withdrawn and (record.job.queue_s or self._draining))

    async def _save(self, ending: "Callable[[Store], object]") -> None:
        """A reply waits in memory for as long as the disk is full or the database is away."""
        while True:
            with contextlib.suppress(ServingError):
                await self._database.run(ending)
                return
            self._unsaved += 1
            try:
                await anyio.sleep(RETRY_S)
            finally:
                self._unsaved -= 1
