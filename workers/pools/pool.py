"""One model version's queue and workers."""

import contextlib
import enum
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Protocol

import anyio

from workers import clock
from workers.description import Description
from workers.errors import InvalidModel, Preempted, QueueFull, ServingError, TimedOut, Unavailable
from workers.failures import NO_ROOM, Failure, LoadFailed
from workers.handling.repeats import REMEDY
from workers.job import Job, online
from workers.logs import Tags, log
from workers.messages import Reply, Request
from workers.outcome import Fault, Outcome, Remedy
from workers.placement import rules
from workers.policies.sizes import Size, largest
from workers.pools.builder import Builder, Shared
from workers.pools.observer import Incident
from workers.pools.retries import Backoff, Reruns, fail_jobs
from workers.scheduling.queue import BatchQueue
from workers.scheduling.sequences import SequenceQueue
from workers.scheduling.worker import State, Worker, WorkerView
from workers.spec import ModelSpec

KEPT_FAILURES = 10
PREEMPT_AFTER_S = 1.0  # How long a client waits behind background work, unless a load takes longer.

_is_done = attrgetter("done")


class Status(enum.Enum):
    READY = enum.auto()
    LOADING = enum.auto()  # Workers are on their way. Requests wait.
    FAILED = enum.auto()  # No worker, and the last load failed. Requests are refused.
    IDLE = enum.auto()  # Scaled to zero. Requests are refused.
    SLEEPING = enum.auto()  # It has no workers, and nobody is asking for any.


REFUSING = (Status.IDLE, Status.FAILED)


class Scaling(Protocol):
    """Decides how many workers a pool has, and says so through `Pool.set_target`."""

    @property
    def on_demand(self) -> bool:
        """Whether the pool may be left without workers until they are needed."""

    @property
    def wanted(self) -> bool:
        """Whether workers have been asked for, other than by a request."""

    def on_scaled(self, *, wake: bool, target: int | None) -> None: ...

    def on_changed(self) -> None:
        """The pool has another target or size, or has requests and no target."""

    def on_needed(self) -> None:
        """A request has come, and the last load failed."""

    def on_load_failed(self, failure: Failure, tags: Tags) -> bool:
        """True if it has dealt with the failure. Otherwise the pool tries again by itself."""

    def claim(self, *, low: bool = False) -> contextlib.AbstractContextManager[None]:
        """Count the block as a waiting request. Raises Unavailable where a request would fail."""

    def too_large(self, worker: Worker) -> str:
        """Why a worker that has just loaded exceeds a memory budget, or nothing. Its thread calls this."""


class Pool:
    """Queues requests, and starts and retires workers until it has `target` of them. Event loop only.

    Start-up, scaling, rebuilding, reloading and moving to a process all go through `reconcile`.
    Others read its attributes, and change them only through its methods.
    """

    def __init__(self, builder: Builder, shared: Shared, scaling: Scaling, *, at_startup: bool) -> None:
        self.builder, self.spec = builder, builder.spec
        self.at_startup = at_startup
        queue_class = SequenceQueue if self.spec.sequence_batching else BatchQueue
        self.queue = queue_class(self.spec, builder.mode.call_size)
        self.min_workers = self.max_workers = self.target = 0
        self.torch_threads = 1
        self.workers: list[Worker] = []
        self.stopped: list[Worker] = []  # Those whose threads have not ended yet.

        # What its loads have shown. It outlasts the workers.
        self.has_loaded = False
        self.load_failure: Failure | None = None  # Of the last load, if it failed.
        self.size: Size | None = None  # Of one worker.
        self.loaded_size: Size | None = None  # The same, before any request.
        self.load_s = self.ready_since = 0.0
        self.unready_since = math.inf  # Since when it has had a target and no ready worker.
        self._description: Description | None = None

        # What it has done.
        self.last_used = 0.0  # By an online request.
        self.used_at: float | None = None  # By anyone, in seconds since the epoch.
        self.answered = self.batches = self.restarts = 0
        self.handler_s = 0.0
        self.failures: deque[Failure] = deque(maxlen=KEPT_FAILURES)

        # When and how the next worker starts.
        self._backoff = Backoff()
        self._proven = False  # Until one worker has loaded this code, no second one tries.
        self._edited = False  # Its code was replaced, and has not loaded since.
        self._awaited_reports = 0  # Stacks of hung loads. No retry starts until they have been recorded.
        self._next_in_process = self._always_in_process = ""  # Each is the reason, if there is one.

        self._shared, self._scaling = shared, scaling
        self._accepting = False  # If set, only a full queue refuses a request, so `submit` skips `_admit`.
        self._reruns = Reruns(self.queue)
        self._watchers: list[Callable[[], None]] = []
        self._changed = anyio.Event()

    # Its state.

    @property
    def status(self) -> Status:
        if not self.min_workers and not self.enabled:
            return Status.IDLE
        if self.target:
            for worker in self.workers:
                if worker.state is State.READY:
                    return Status.READY
        if self.load_failure:
            return Status.FAILED
        return Status.LOADING if self.target or self.queue or self._scaling.wanted else Status.SLEEPING

    @property
    def enabled(self) -> bool:
        """False if it was scaled to zero."""
        return bool(self.min_workers or (self.spec.autoscale and self.max_workers))

    @property
    def description(self) -> Description | None:
        """What its code reported at its load. After a reload, the old one holds while old workers serve."""
        return self._description or next((worker.description for worker in self._ready()), None)

    @property
    def all_workers(self) -> Sequence[WorkerView]:
        return self.workers

    @property
    def backlog(self) -> int:
        """The requests that wait, apart from the low-priority ones."""
        return self.queue.depth(low=False)

    @property
    def low_backlog(self) -> int:
        return self.queue.depth(low=True)

    @property
    def next_try(self) -> float:
        """No worker starts before this time. It is infinite once the pool has given up."""
        return self._backoff.next_try

    @property
    def settled(self) -> bool:
        """Whether the workers are as many as asked for, and ready."""
        if self.status is Status.LOADING or (not self.enabled and (self.target or self.queue)):
            return False
        # A load cannot be stopped safely in a thread, so one that is no longer wanted is not waited for.
        present = [worker for worker in self.workers if worker.loaded or worker.state is State.LOADING]
        return len(present) == self.target and all(w.state is State.READY and not w.outdated for w in present)

    @property
    def at_rest(self) -> bool:
        """Whether time alone can change nothing about it."""
        if self.stopped or self.queue.in_use or len(self.workers) != self.target or self._waiters:
            return False
        return not any(
            worker.state is not State.READY or worker.outdated or worker.busy or worker.runner.asked_to_leave
            for worker in self.workers
        )

    @property
    def _waiters(self) -> int:
        return self._changed.statistics().tasks_waiting

    def _ready(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.state is State.READY]

    # Requests.

    def submit(
        self, request: Request, make_job: Callable[[Request, Callable[[Job], None]], Job] = Job
    ) -> Job:
        """Raises ServingError if the request cannot be queued."""
        queue = self.queue
        if not self._accepting or len(queue.unanswered) >= queue.limit:
            self._admit(request)
        queue.put(job := make_job(request, queue.forget))
        self.used_at = time.time()
        if not (request.background or job.low):
            self.last_used = job.arrived
        if not self.target:
            self._scaling.on_changed()
        return job

    def has_sequence_of(self, request: Request) -> bool:
        return self.queue.has_sequence_of(request)

    def refusal(self, *, low: bool = False) -> Unavailable:
        """What a request that it cannot take now is told."""
        status, label, limit = self.status, self.spec.label, self.queue.limit
        if status is Status.IDLE:
            return Unavailable(f"Model {label} has zero workers; add some with the management API")
        if status is Status.FAILED and self.load_failure:
            return _not_loaded(label, self.load_failure)
        if low:
            remedy = "send fewer at a time, or raise job_queue_size"
            return QueueFull(f"The low-priority queue of model {label} is full at {limit}; {remedy}")
        if status is Status.LOADING:
            return Unavailable(f"Model {label} is loading, and {limit} requests are already waiting for it")
        return QueueFull(
            f"The queue of model {label} is full at {limit}; add workers or raise job_queue_size"
        )

    def _admit(self, request: Request) -> None:
        if self.status is Status.FAILED:
            self._scaling.on_needed()
        if self.status in REFUSING:
            raise self.refusal()
        if request.low:  # It is meant to wait, so it needs no job ticket.
            if self.queue.depth(low=True) >= self.queue.limit:
                raise self.refusal(low=True)
            return
        if self.queue.depth(low=False) >= self.queue.limit:
            if request.background or not (background := self.queue.newest_background()):
                raise self.refusal()
            background.fail(Preempted())
        if self.spec.refuse_when_busy and not self._has_free_worker():
            raise QueueFull(f"Model {self.spec.label} has no idle worker, and useJobTicket forbids queueing")

    def _has_free_worker(self) -> bool:
        if self._scaling.on_demand and self.status is not Status.READY:  # Or it could never get one.
            return True
        free = sum(not any(online(worker.jobs)) for worker in self._ready())
        return len(online(self.queue.waiting())) < free * self.spec.batch_size

    # Waiting for it.

    async def described(self, *, low: bool = False) -> Description:
        """Its description. If it has none yet, this waits for a worker, and is refused, as a request is."""
        if description := self.description:
            return description
        with self._scaling.claim(low=low):
            while not (description := self.description):
                if self.status in REFUSING:
                    raise self.refusal()
                await self._changed.wait()
        return description

    async def wake(self, *, low: bool) -> None:
        """Wait for a ready worker, as a request of that priority would. Raises Unavailable."""
        with self._scaling.claim(low=low):
            while (status := self.status) is not Status.READY:
                if status in REFUSING:
                    raise self.refusal()
                await self._changed.wait()

    async def wait_settled(self) -> None:
        """Raises LoadFailed."""
        while True:
            if self.enabled and self.load_failure:
                raise LoadFailed(self.spec.label, self.load_failure)
            if self.settled:
                return
            await self._changed.wait()

    async def claim_workers(self) -> None:
        """As `wait_settled`, but workers that are on their way get memory as they would for a request."""
        with self._scaling.claim() if self.status is Status.LOADING else contextlib.nullcontext():
            await self.wait_settled()

    def watch(self, on_change: Callable[[], None]) -> None:
        self._watchers.append(on_change)

    def _announce_change(self) -> None:
        if self._waiters:
            self._changed.set()
            self._changed = anyio.Event()
        for on_change in self._watchers:
            on_change()

    # Changing it.

    def scale(
        self, min_workers: int, max_workers: int, *, wake: bool = True, target: int | None = None
    ) -> None:
        """Set its bounds, and forget earlier failures. `Tenant.on_scaled` explains the keywords."""
        self.min_workers, self.max_workers = min_workers, max_workers
        self.load_failure, self._backoff = None, Backoff()
        # A worker that loaded while it was the only one would keep a whole copy beside the shared one.
        unshared = self.description and self.description.unshared_weights
        if max_workers > 1 and unshared and not self.spec.sequence_batching:
            for worker in self.workers:
                worker.outdated |= worker.spec.weights_dir is None
        self._scaling.on_scaled(wake=wake, target=target)

    def set_target(self, target: int) -> None:
        self.target = target
        self._scaling.on_changed()
        self._shared.targets_changed()
        self.reconcile()

    def set_torch_threads(self, threads: int) -> None:
        self.torch_threads = threads

    def configure(self, spec: ModelSpec) -> None:
        """Take a spec that differs only in how the model scales, and keep the workers. Call `scale` next."""
        self.builder.configure(spec)
        self.spec = spec

    def replace(self, builder: Builder) -> None:
        """Change to new code or settings. The old workers serve until new ones are ready."""
        if builder.spec.sequence_batching != self.spec.sequence_batching:
            raise InvalidModel(f"Register {self.spec.label} again to turn sequenceBatching on or off")
        if self._always_in_process:
            builder.move(self._always_in_process)
        self.builder, self.spec = builder, builder.spec
        self.queue.configure(builder.spec, builder.mode.call_size)
        self._proven, self._edited, self._backoff = False, True, Backoff()
        self._description = self.size = self.loaded_size = self.load_failure = None
        for worker in self.workers:
            worker.outdated = True
        self._shared.targets_changed()
        self.reconcile()

    def move(self, reason: str, *, for_good: bool = False) -> bool:
        """Go over to processes, if the model is free to. Its threads serve until the children are ready.

        New code gets a fresh chance in a thread, unless the move is `for_good`.
        """
        if for_good:
            self._always_in_process = reason
        if not self.builder.move(reason):
            return False
        log.warning("Moving to a process because %s", reason, extra={"model": self.spec.label})
        self._shared.targets_changed()
        for worker in self.workers:
            worker.outdated |= worker.runner.shares_gil
        return True

    def recycle(self, worker: Worker, after: str) -> None:
        if worker.state is State.READY and not worker.outdated:
            log.info("Recycling after %s", after, extra=worker.tags)
            worker.outdated = True
            self.reconcile()

    def drop_background(self) -> None:
        """End all background requests, and the children that are running nothing else."""
        for job in [job for job in self.queue.unanswered if job.request.background]:
            job.fail(Preempted())
        for worker in [] if self.queue.open_sequences else list(self.workers):
            if worker.runner.killable and worker.in_flight.close_if_background():
                self._discard(worker, "a client needs it")
                worker.interrupt()

    def abort(self, error: ServingError) -> None:
        """Answer every request with `error`, and stop every worker now."""
        for job in list(self.queue.unanswered):
            job.fail(error)
        for worker in list(self.workers):
            leaving = worker.state is State.DRAINING  # If it is stuck, the watchdog will no longer see it.
            if self._discard(worker, error.message) or leaving or not worker.loaded:
                worker.interrupt()
        self.scale(0, 0)

    def note_failed_load(self, failure: Failure, tags: Tags, *, on_demand: bool = False) -> None:
        """Refuse requests from the next `reconcile` on. A load `on_demand` is never given up on."""
        self._proven, self.load_failure = False, failure
        give_up_after_s = None if self.has_loaded or on_demand else self.spec.max_retry_timeout_s
        if self._edited and self.status is Status.READY:  # The old code serves until the next edit.
            give_up_after_s = 0
        self._backoff.failed(now := clock.now(), give_up_after_s=give_up_after_s)
        then = "giving up" if math.isinf(self.next_try) else f"trying again in {self.next_try - now:.0f} s"
        self._record(failure, "Failed to wake" if on_demand else f"Failed to load ({then})", tags)

    def forget_failed_load(self) -> None:
        self.load_failure = None

    def note_size(self, worker: Worker, size: Size) -> None:
        """Take a new measurement of a worker that is serving."""
        worker.size = size
        self.size = largest([each.size for each in self.workers if each.size and not each.outdated])

    # Meeting the target.

    def reconcile(self) -> None:
        now = clock.now()
        self._expire(now)
        status = self.status
        self._accepting = status is Status.READY and not self.spec.refuse_when_busy
        unready = self.target and status in (Status.LOADING, Status.FAILED)
        self.unready_since = min(self.unready_since, now) if unready else math.inf
        self.stopped = [worker for worker in self.stopped if worker.thread.is_alive()]
        self._retire_surplus()
        if now >= self.next_try and not self._awaited_reports:
            self._start_missing()
        self._announce_change()
        if self.load_failure and not self._ready():
            for job in self.queue.waiting():
                job.fail(_not_loaded(self.spec.label, self.load_failure))
        elif self.queue and not self.target:
            self._scaling.on_changed()

    def _expire(self, now: float) -> None:
        if expired := self.queue.pop_expired(now):
            limit = f"clientTimeoutInMills ({self.spec.client_timeout_ms:g} ms)"
            _fail_each(expired, TimedOut, f"The request waited for model {self.spec.label} past its {limit}")
        self.queue.sweep(now, scaled_to_zero=not self.enabled)
        self._reruns.expire(now)
        if now - self.queue.client_waiting_since() > max(PREEMPT_AFTER_S, self.load_s):
            held = [worker.jobs for worker in self._ready()]
            if all(held) and any(job.request.background for jobs in held for job in jobs):
                self.drop_background()

    def _retire_surplus(self) -> None:
        # An idle worker goes before a busy one, since its memory comes back at once.
        ready = sorted(self._ready(), key=lambda worker: (worker.outdated, not worker.busy))
        room = self.target - sum(not worker.outdated for worker in ready)
        loading = [worker for worker in self.workers if worker.state is State.LOADING]
        surplus = [*ready[self.target :], *[w for w in loading if not w.outdated][max(room, 0) :]]
        # An outdated load is let finish: it may serve while its replacement starts.
        for worker in surplus + [worker for worker in loading if worker.outdated and room <= 0]:
            worker.become(State.DRAINING, "no longer needed")
            if not worker.loaded and worker.runner.killable:
                worker.interrupt()

    def _start_missing(self) -> None:
        current = [worker for worker in self.workers if not worker.outdated]
        missing = self.target - len(current)
        if missing > 0 and not self._proven:
            missing = 0 if any(worker.state is State.LOADING for worker in current) else 1
        for _ in range(missing):
            reason, self._next_in_process = self._next_in_process, ""
            worker = self.builder.build(
                self,
                at_startup=self.at_startup and not self.has_loaded,
                process_reason=reason,
                taken=[worker.device for worker in self.workers if not worker.outdated],
                alone=self.max_workers <= 1,
            )
            self.workers.append(worker)
            try:
                worker.thread.start()
            except RuntimeError as error:  # The machine has no thread to spare.
                self._discard(worker, "could not start")
                self._load_failed(worker, Failure.from_exception("load", error, self.spec.model_dir))
                return

    def _discard(self, worker: Worker, why: str) -> list[Job]:
        """Stop it, and return the jobs that it held."""
        self.workers.remove(worker)
        self.stopped.append(worker)
        jobs = worker.stop(why)
        for batch in worker.in_flight.running:
            self._shared.observer.batch_lost(self.spec, time.monotonic() - batch.started, batch.jobs, why)
        return jobs

    # What workers report.

    def too_large(self, worker: Worker) -> str:
        return self._scaling.too_large(worker)

    def on_loaded(self, worker: Worker, outcome: Outcome, load_s: float) -> None:
        if worker.state is not State.LOADING:
            return
        if self.status is not Status.READY:
            self.ready_since, self.load_s = clock.now(), load_s
        worker.loaded = self.has_loaded = True
        self._note_loaded_size(worker)
        self._note_description(worker, outcome)
        self.builder.note_loaded(worker)
        worker.become(State.READY, "loaded")
        if not worker.outdated:
            self._proven, self._edited, self.load_failure = True, False, None
        details = (load_s, worker.device, self.torch_threads, *worker.placement)
        log.info("Ready in %.2f s on %s, torch threads: %d, in a %s because %s", *details, extra=worker.tags)
        self._shared.observer.worker_loaded(self.spec, worker.id, load_s)
        self._shared.observer.recorded(self.spec, outcome.samples)
        self.reconcile()

    def on_outcome(self, worker: Worker, jobs: list[Job], outcome: Outcome) -> None:
        if outcome.fault is not None:
            self._fail(worker, jobs, outcome.fault)
        for job, result in zip(jobs, outcome.results, strict=False):
            job.handler_s = outcome.handler_s
            if isinstance(result, Reply):
                job.deliver(result)
            else:
                self._fail(worker, [job], result)
        if not worker.handled and self.load_failure is None:
            # Only now, or a worker that loads and then dies would restart in a spin.
            self._backoff = Backoff()
        answered = sum(map(_is_done, jobs))
        worker.handled += answered
        self.answered += answered
        self.batches += 1
        self.handler_s += outcome.handler_s
        self._shared.observer.batch_finished(self.spec, len(jobs), outcome.handler_s, jobs, outcome.stages)
        if outcome.description:
            self._note_description(worker, outcome)
        if outcome.samples:
            self._shared.observer.recorded(self.spec, outcome.samples, jobs)
        if 0 < self.spec.recycle_after_requests <= worker.handled:
            self.recycle(worker, f"{worker.handled} requests")

    def on_stopped(self, worker: Worker, fault: Fault | None) -> None:
        if worker.state is State.STOPPED:  # The pool has discarded it already.
            return
        unwanted_load = worker.state is State.DRAINING and not worker.loaded
        jobs = self._discard(worker, fault.message if fault else "drained")
        if fault is not None and not unwanted_load:
            self._recover(worker, jobs, fault)
        self.reconcile()

    def _note_description(self, worker: Worker, outcome: Outcome) -> None:
        worker.description = outcome.description
        if not (worker.outdated or worker.stopped):
            self._description = worker.description

    def _note_loaded_size(self, worker: Worker) -> None:
        if worker.size and not worker.outdated:
            self.loaded_size, self.size = worker.size, largest([worker.size, self.size or worker.size])
            self._scaling.on_changed()

    # What the watchdog reports.

    def on_overdue(self, worker: Worker) -> None:
        """Its clients are answered now. The line that it hung on is recorded once the runner has found it."""
        spec, event = worker.spec, "Rebuilding the worker"
        jobs = self._discard(worker, "out of time")
        if jobs:
            limit = f"responseTimeout ({spec.response_timeout_s:g} s)"
            _fail_each(jobs, TimedOut, f"Model {spec.label} did not answer within its {limit}")
            failure = Failure(kind="timeout", type="Timeout", message=f"no answer within {limit}")
            self._count_restart()
        elif worker.loaded:
            failure = Failure(kind="timeout", type="Timeout", message="its event loop is blocked")
            event = "Ending the worker by force"
        else:
            limit = f"startupTimeout ({spec.startup_timeout_s:g} s)"
            failure = Failure(kind="load", type="Timeout", message=f"not loaded within {limit}")
            self._awaited_reports += 1

        def report(location: str, stack: str) -> None:
            located = replace(failure, location=location, traceback=stack)
            if failure.kind == "load":
                self._awaited_reports -= 1
                self._load_failed(worker, located)
                self.reconcile()
            else:
                self._record(located, event, worker.tags, worker, jobs)

        worker.runner.interrupt(lambda location, stack: self._shared.inbox.post(report, location, stack))

    def on_stall(self, worker: Worker, stalled_s: float) -> None:
        message = f"native code held the GIL, and the whole server stood still for {stalled_s:.1f} s"
        failure = Failure(kind="stall", type="Stall", message=message)
        self._record(failure, "Stalled", worker.tags, worker, worker.in_flight.last_jobs or worker.jobs)
        self.move(rules.STALLED)
        # Requests wait for the child: serving them from the thread could stall the server again.
        if not self.builder.placement.in_server and worker.state is State.READY:
            worker.become(State.DRAINING, rules.STALLED)

    # Failures.

    def _recover(self, worker: Worker, held: list[Job], fault: Fault) -> None:
        jobs = [job for job in held if not job.done]
        if fault.remedy is Remedy.MOVE_ONCE:
            self._next_in_process = fault.message
        elif fault.remedy is Remedy.MOVE:
            self._leave_threads(worker, jobs, fault)
        elif fault.failure is not None and fault.failure.type == NO_ROOM and worker.size:
            self._note_loaded_size(worker)
            self._load_failed(worker, fault.failure)
        elif fault.failure is not None and not worker.loaded:
            failure, again = replace(fault.failure, kind="load"), self.builder.may_have_left_something(worker)
            if again and not worker.outdated and self.move(f"{rules.FAILED_AGAIN} ({failure.type})"):
                self._record(failure, "Failed to load (trying in a process)", worker.tags, worker)
            else:
                self._load_failed(worker, failure)
        else:
            unseen = fault.remedy is Remedy.REQUEUE
            if (unseen or not jobs) and not worker.handled:
                self._backoff.failed(clock.now())
            lost = self._reruns.requeue(worker, jobs, fault)
            # A request whose client has left may be the guilty one all the same.
            self._report(worker, lost if unseen else held, fault)
            fail_jobs(worker, lost, fault)
            self._count_restart()

    def _leave_threads(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        self.move(fault.message)
        if not (lost := self._reruns.requeue(worker, jobs, fault)):
            return
        log.warning("The requests in hand are not run again in the process. %s", REMEDY, extra=worker.tags)
        message = "The model had to move to a process in the middle of this request, and did not finish it"
        _fail_each(lost, ServingError, message)
        # Requests wait for the child: each of the other threads would lose some in the same way.
        for other in self._ready():
            if other.runner.shares_gil:
                other.become(State.DRAINING, fault.message)

    def _load_failed(self, worker: Worker, failure: Failure) -> None:
        # An outdated worker's code or placement has been replaced since.
        if not worker.outdated and not self._scaling.on_load_failed(failure, worker.tags):
            self.note_failed_load(failure, worker.tags)

    def _fail(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        self._report(worker, jobs, fault)
        fail_jobs(worker, jobs, fault)

    def _report(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        if fault.failure is not None:
            event = "Worker died" if fault.remedy in (Remedy.REPLACE, Remedy.REQUEUE) else "Prediction failed"
            self._record(fault.failure, event, worker.tags, worker, jobs)

    def _record(
        self, failure: Failure, event: str, tags: Tags, worker: Worker | None = None, jobs: Sequence[Job] = ()
    ) -> None:
        spec, digest = (worker.spec, worker.digest) if worker else (self.spec, self.builder.digest)
        failure = failure.identified(spec.label, digest, spec.model_dir)
        versions = worker.description.versions if worker and worker.description else {}
        requests, device = [job.request for job in jobs], worker.device if worker else ""
        self._shared.on_failure(Incident(spec, failure, requests, digest, device, versions))
        last = self.failures[-1] if self.failures else None
        repeat = failure.kind == "load" and last is not None and last.traceback == failure.traceback
        self.failures.append(failure)
        self._shared.observer.failed(self.spec, failure)
        tags = tags | {"request": jobs[0].request.id} if jobs else tags
        extra = {**tags, "traceback": "" if repeat else failure.traceback, "fields": {"failure": failure.id}}
        log.error("%s: %s", event, failure.summary, extra=extra)
        self._announce_change()

    def _count_restart(self) -> None:
        self.restarts += 1
        self._shared.observer.worker_restarted(self.spec)


def _not_loaded(label: str, failure: Failure) -> Unavailable:
    if failure.type == NO_ROOM:
        return Unavailable(f"Model {label} can never fit: {failure.message}")
    return Unavailable(f"Model {label} failed to load ({failure.type}); its description has the cause")


def _fail_each(jobs: list[Job], error: type[ServingError], message: str) -> None:
    for job in jobs:
        job.fail(error(f"{message} (request {job.request.id})"))
