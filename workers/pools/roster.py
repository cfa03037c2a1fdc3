"""The half of a pool that has a target, and starts and retires workers until it is met."""

import abc
import contextlib
import enum
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio

from workers.description import Description
from workers.errors import QueueFull, Unavailable
from workers.failures import NO_ROOM, Failure, LoadFailed
from workers.job import Job
from workers.logs import Tags, log
from workers.policies.sizes import Size
from workers.pools.backoff import Backoff
from workers.pools.builder import Builder, Shared
from workers.pools.reruns import Reruns
from workers.scheduling.worker import State, Worker, WorkerView

KEPT_FAILURES = 10


class Status(enum.Enum):
    READY = enum.auto()
    LOADING = enum.auto()  # For the first time, in a rebuild, or to wake. Requests wait.
    FAILED = enum.auto()  # No worker, and the last load failed. Requests are refused.
    IDLE = enum.auto()  # Scaled to zero.
    SLEEPING = enum.auto()  # It has no workers, and the next request wakes it.


REFUSING = (Status.IDLE, Status.FAILED)


class Roster(abc.ABC):
    """Start-up, scaling, rebuilding, reloading, moving and sleeping are all `reconcile`. Event loop only."""

    open: Callable[[], Awaitable[None]]  # Gets a lazy model's files, and gives it a builder that is opened.

    def __init__(self, builder: Builder, shared: Shared, *, at_startup: bool) -> None:
        self.builder, self.spec = builder, builder.spec
        self.at_startup = at_startup
        self.queue = builder.mode.queue(builder.spec, builder.mode.call_size)
        self.about: dict[str, Any] = {}  # What its last load reported.
        self.before_load: Callable[[], None] = lambda: None  # Each worker's thread calls it first.
        self.too_large: Callable[[Worker], str] = lambda worker: ""  # And this last.
        self.on_demand_changed: Callable[[], None] = lambda: (
            None
        )  # It has, or wants, other workers than before.
        self.waking = False  # It wants its workers, though no request may be waiting.
        self.claims: list[float] = []  # When each management call that waits for its workers began to.
        self.last_used = self.ready_since = self.load_s = 0.0
        self.used_at: float | None = None  # `last_used`, in seconds since the epoch.
        self.answered = self.batches = 0
        self.size: Size | None = None  # Of one worker. It is remembered while the model sleeps.
        self.loaded_size: Size | None = None  # The same, before any request.
        self.workers: list[Worker] = []
        self.stopped: list[Worker] = []  # Those whose threads have not ended yet.
        self.min_workers = self.max_workers = self.target = 0
        self.torch_threads = 1
        self.has_loaded = False
        self.needs_process = ""  # A reason that holds for new code too.
        self.restarts = 0
        self.failures: deque[Failure] = deque(maxlen=KEPT_FAILURES)
        self.load_failure: Failure | None = None  # Of the last load, if it failed.
        self._awaited_reports = 0  # Of hung loads. No retry starts before we know where the last one hung.
        self._shared = shared
        self._proven = False  # Until one worker has loaded this code, no second one tries.
        self._edited = False  # Its code was replaced, and has not loaded since.
        self._backoff = Backoff()
        self._reruns = Reruns(self.queue)
        self._unready_since = math.inf
        self._next_in_process = ""
        self._changed = anyio.Event()

    @property
    def description(self) -> Description | None:
        """What its last load reported, which is remembered while it sleeps. Reading this wakes nothing."""
        names = {"preprocessWorkers": "preprocess_workers"}
        return Description(**{names.get(k, k): v for k, v in self.about.items()}) if self.about else None

    async def described(self) -> Description:
        """Its description, for which it is woken if it has never loaded. Raises ServingError."""
        while (description := self.description) is None:
            if self.status in REFUSING:
                raise self._refusal(self.status)
            self.waking = not self.target
            self.on_demand_changed()
            with contextlib.suppress(LoadFailed):
                await self.claim_workers()
        return description

    @property
    def status(self) -> Status:
        if not self.target:
            if not self.enabled:
                return Status.IDLE
            if self.load_failure:
                return Status.FAILED
            return Status.LOADING if self.waking or self.queue else Status.SLEEPING
        for worker in self.workers:
            if worker.state is State.READY:
                return Status.READY
        return Status.FAILED if self.load_failure else Status.LOADING

    @property
    def share(self) -> int:
        """How many of the target's workers run in this process."""
        return self.target

    @property
    def all_workers(self) -> Sequence[WorkerView]:
        """Those of the server's other processes too."""
        return self.workers

    @property
    def backlog(self) -> int:
        """The requests that wait for a worker, in all of the server's processes."""
        return len(self.queue)

    @property
    def answers(self) -> bool:
        """Whether it counts as ready: it has a ready worker, or is asleep or waking as it was meant to."""
        return self.status is Status.READY or (
            self.may_sleep
            and self.status not in REFUSING
            and (self.has_loaded or self.spec.lazy or not self.target)
        )

    @property
    def enabled(self) -> bool:
        """False if it was scaled to zero, so that requests are refused."""
        return bool(self.min_workers or (self.spec.autoscale and self.max_workers))

    @property
    def may_sleep(self) -> bool:
        return self.spec.may_sleep or (self.spec.autoscale and not self.min_workers)

    @property
    def least(self) -> int:
        """The workers that it wakes with."""
        return max(self.min_workers, 1)

    @property
    def wants_workers(self) -> bool:
        return not self.target and self.status is Status.LOADING

    @property
    def at_rest(self) -> bool:
        """Whether time alone can change nothing about it."""
        if self.stopped or self.queue.in_use or len(self.workers) != self.share:
            return False
        for worker in self.workers:
            if (
                worker.state is not State.READY
                or worker.outdated
                or worker.busy
                or worker.runner.asked_to_leave
            ):
                return False
        return True

    def set_target(self, target: int) -> None:
        """For the policies, which keep to the pool's bounds. With 0 it sleeps."""
        self.target, self.waking = target, False
        self._shared.targets_changed()
        self.reconcile()

    async def wait_settled(self) -> None:
        """Wait until the workers are as many as asked for, and ready. Raises LoadFailed."""
        while True:
            if self.enabled and (failure := self._failed_load()):
                raise LoadFailed(self.spec.label, failure)
            if self._is_settled() and not self.wants_workers:
                return
            await self._changed.wait()

    async def claim_workers(self) -> None:
        """As `wait_settled`, but the caller waits for room as a request does, and may get `no_room`."""
        self.claims.append(since := time.monotonic())
        try:
            while self.wants_workers:
                await self._changed.wait()
                if since not in self.claims:  # The scaler has turned it away.
                    raise self.no_room()
            await self.wait_settled()
        finally:
            if since in self.claims:
                self.claims.remove(since)

    def no_room(self) -> Unavailable:
        limit = f"startupTimeout ({self.spec.startup_timeout_s:g} s)"
        return Unavailable(
            f"Model {self.spec.label} found no room within its {limit}: the models in memory stayed busy"
        )

    def _failed_load(self) -> Failure | None:
        return self.load_failure

    def _is_settled(self) -> bool:
        # A load cannot be stopped safely in a thread, so one that is no longer wanted is not waited for.
        present = [worker for worker in self.workers if worker.loaded or worker.state is State.LOADING]
        return len(present) == self.share and all(w.state is State.READY and not w.outdated for w in present)

    def reconcile(self) -> None:
        now = time.monotonic()
        self.queue.sweep(now, scaled_to_zero=not self.enabled)
        self._reruns.expire(now)
        unready = self.target and self.status is not Status.READY
        self._unready_since = min(self._unready_since, now) if unready else math.inf
        self.stopped = [worker for worker in self.stopped if worker.thread.is_alive()]
        self._retire_surplus()
        current = [w for w in self.workers if w.state in (State.LOADING, State.READY) and not w.outdated]
        missing = self._wanted() - len(current)
        if missing > 0 and not self._proven:
            missing = 0 if any(worker.state is State.LOADING for worker in current) else 1
        if now >= self._backoff.next_try and not self._awaited_reports:
            for _ in range(missing):
                self._start_worker()
        if self.queue and self.status in REFUSING and not self._can_serve():
            for job in self.queue.waiting():
                job.fail(self._refusal(self.status))
        self._announce_change()

    def _announce_change(self) -> None:
        if self._changed.statistics().tasks_waiting:
            self._changed.set()
            self._changed = anyio.Event()

    def _wanted(self) -> int:
        # Scaled to zero, a pool still owes answers to the requests that it accepted.
        owes = self.queue and not self.enabled and self.builder.opened and self.load_failure is None
        return self.share if self.target else int(bool(owes))

    def _retire_surplus(self) -> None:
        keep = self._wanted()
        ready = sorted((w for w in self.workers if w.state is State.READY), key=lambda w: w.outdated)
        room = keep - sum(not worker.outdated for worker in ready)
        loading = [worker for worker in self.workers if worker.state is State.LOADING]
        surplus = [*ready[keep:], *[w for w in loading if not w.outdated][max(room, 0) :]]
        # An outdated load is let finish: it may serve while its replacement starts.
        for worker in surplus + [worker for worker in loading if worker.outdated and room <= 0]:
            worker.become(State.DRAINING, "no longer needed")
            if not worker.loaded and worker.runner.killable:
                worker.runner.interrupt(lambda location, stack: None)

    def _can_serve(self) -> bool:
        return any(
            worker.state is State.READY or (worker.state is State.LOADING and not self.load_failure)
            for worker in self.workers
        )

    @abc.abstractmethod
    def _build_worker(self) -> Worker: ...

    def _start_worker(self) -> None:
        self.workers.append(worker := self._build_worker())
        try:
            worker.thread.start()
        except RuntimeError as error:  # The machine has no thread to spare.
            self._discard(worker, "could not start")
            self._load_failed(worker, Failure.from_exception("load", error, self.spec.model_dir))

    def _try_afresh(self) -> None:
        self.load_failure = None
        self._backoff = Backoff()
        self.reconcile()

    def _refusal(self, status: Status) -> Unavailable:
        label, limit = self.spec.label, self.queue.limit
        if status is Status.IDLE:
            return Unavailable(f"Model {label} has zero workers; add some with the management API")
        if status is Status.FAILED and self.load_failure is not None:
            if (cause := self.load_failure.type) == NO_ROOM:
                return Unavailable(f"Model {label} can never fit: {self.load_failure.message}")
            return Unavailable(f"Model {label} failed to load ({cause}); its description has the cause")
        if status is Status.LOADING:
            return Unavailable(f"Model {label} is loading, and {limit} requests are already waiting for it")
        return QueueFull(
            f"The queue of model {label} is full at {limit}; add workers or raise job_queue_size"
        )

    def _discard(self, worker: Worker, why: str) -> list[Job]:
        """Stop it, and return the jobs that it held."""
        self.workers.remove(worker)
        self.stopped.append(worker)
        jobs = worker.stop(why)
        for batch in worker.in_flight.running:
            self._shared.observer.batch_lost(self.spec, time.monotonic() - batch.started, batch.jobs, why)
        return jobs

    def _load_failed(self, worker: Worker, failure: Failure) -> None:
        if worker.outdated:  # Its code or its placement has been replaced since.
            return
        if self.status is not Status.READY and self.may_sleep and (self.has_loaded or self.spec.lazy):
            self.on_wake_failed(failure, worker.tags)
            return
        self._proven, self.load_failure = False, failure
        now = time.monotonic()
        give_up_after_s = None if self.has_loaded else self.spec.max_retry_timeout_s
        if self._edited and self.status is Status.READY:  # The old code serves until the next edit.
            give_up_after_s = 0
        self._backoff.failed(now, give_up_after_s=give_up_after_s)
        delay_s = self._backoff.next_try - now
        then = "giving up" if math.isinf(delay_s) else f"trying again in {delay_s:.0f} s"
        self._record(failure, f"Failed to load ({then})", worker.tags)

    def on_wake_failed(self, failure: Failure, tags: Tags | None = None) -> None:
        """Answer those who wait, and give up the room. A request after the backoff tries again."""
        self._proven, self.load_failure = False, failure
        self._backoff.failed(time.monotonic())
        self._record(failure, "Failed to wake", tags or {"model": self.spec.label})
        self.set_target(0)

    def _record(self, failure: Failure, event: str, tags: Tags) -> None:
        last = self.failures[-1] if self.failures else None
        repeat = failure.kind == "load" and last is not None and last.traceback == failure.traceback
        self.failures.append(failure)
        self._shared.observer.failed(self.spec, failure)
        extra = {**tags, "traceback": "" if repeat else failure.traceback}
        log.error("%s: %s", event, failure.summary, extra=extra)
