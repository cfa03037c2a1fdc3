"""One model version's queue and workers. The pool has a target, and reconciles towards it."""

import enum
import math
import time
from collections import deque
from dataclasses import replace

import anyio

from workers.errors import InvalidModel, QueueFull, ServingError, TimedOut, Unavailable
from workers.failures import Failure, LoadFailed
from workers.job import Job
from workers.logs import Tags, log
from workers.messages import Reply, Request
from workers.pools.backoff import Backoff
from workers.pools.builder import Builder, Site
from workers.runners.base import Fault, Outcome, Remedy
from workers.scheduling import modes
from workers.scheduling.worker import State, Worker

KEPT_FAILURES = 10


class Status(enum.Enum):
    READY = enum.auto()
    LOADING = enum.auto()  # For the first time, or in a rebuild. Requests wait.
    FAILED = enum.auto()  # No worker, and the last load failed. Requests are refused.
    IDLE = enum.auto()  # Scaled to zero.


_REFUSING = (Status.IDLE, Status.FAILED)


class Pool:
    """Start-up, scaling, rebuilding, reloading and moving are all `reconcile`. Event loop only."""

    def __init__(self, builder: Builder, site: Site, *, at_startup: bool) -> None:
        self.builder, self.spec = builder, builder.spec
        self.at_startup = at_startup
        self.queue = modes.queue_for(builder.spec)
        self.workers: list[Worker] = []
        self.stopped: list[Worker] = []  # Whose threads have not ended yet. The watchdog prunes it.
        self.min_workers = self.max_workers = self.target = 0
        self.torch_threads = 1
        self.has_loaded = False
        self.restarts = 0
        self.failures: deque[Failure] = deque(maxlen=KEPT_FAILURES)
        self.load_failure: Failure | None = None  # Of the last load, if it failed.
        self.awaited_reports = 0  # Of hung loads. No retry starts before we know where the last one hung.
        self._site = site
        self._proven = False  # Until one worker has loaded this code, no second one tries.
        self._edited = False  # Its code was replaced, and has not loaded since.
        self._backoff = Backoff()
        self._detour = ""
        self._changed = anyio.Event()

    @property
    def status(self) -> Status:
        if not self.target:
            return Status.IDLE
        for worker in self.workers:
            if worker.state is State.READY:
                return Status.READY
        return Status.FAILED if self.load_failure else Status.LOADING

    @property
    def healthy(self) -> bool:
        return self.status is not Status.FAILED or not (self.has_loaded or self.at_startup)

    # What the server asks of it.

    def submit(self, request: Request) -> Job:
        status = self.status
        if status in _REFUSING or len(self.queue) >= self.queue.limit:
            raise self._refusal(status)
        if self.spec.refuse_when_busy and not self._has_free_worker():
            raise QueueFull(f"Model {self.spec.label} has no idle worker, and useJobTicket forbids queueing")
        if request.envelope:
            modes.check_envelope(self.spec)
        job = Job(request, self.queue.forget)
        self.queue.put(job)
        return job

    def scale(self, min_workers: int, max_workers: int) -> None:
        """As in TorchServe: add workers up to the minimum, and remove those above the maximum."""
        self.min_workers, self.max_workers = min_workers, max_workers
        self.target = min(max(self.target, min_workers), max_workers) if min_workers else 0
        self._site.targets_changed()
        self._try_afresh()

    def replace(self, builder: Builder) -> None:
        """Change to new code or settings. The old workers serve until new ones are ready."""
        if builder.spec.sequence_batching != self.spec.sequence_batching:
            raise InvalidModel(f"Register {self.spec.label} again to turn sequenceBatching on or off")
        self.builder, self.spec = builder, builder.spec
        self.queue.configure(builder.spec)
        self._proven, self._edited = False, True
        for worker in self.workers:
            worker.outdated = True
        self._try_afresh()

    def move(self, reason: str) -> bool:
        """Go over to processes, if the model is free to. Its threads serve until the children are ready."""
        if not self.builder.move(reason):
            return False
        log.warning("Moving to a process because %s", reason, extra={"model": self.spec.label})
        self._site.targets_changed()
        for worker in self.workers:
            worker.outdated |= worker.placement.isolation == "thread"
        return True

    async def wait_settled(self) -> None:
        """Wait until the workers are as many as asked for, and ready. Raises LoadFailed."""
        while True:
            if self.load_failure is not None and self.target:
                raise LoadFailed(self.spec.label, self.load_failure)
            # A load cannot be stopped safely in a thread, so one that is no longer wanted is not waited for.
            present = [worker for worker in self.workers if worker.loaded or worker.state is State.LOADING]
            if len(present) == self.target and all(
                w.state is State.READY and not w.outdated for w in present
            ):
                return
            await self._changed.wait()

    def abort(self, error: ServingError) -> None:
        """Answer every request with `error`, and stop every worker now."""
        self.min_workers = self.max_workers = self.target = 0
        for job in list(self.queue.unanswered):
            job.fail(error)
        for worker in list(self.workers):
            leaving = worker.state is State.DRAINING  # If it is stuck, the watchdog will no longer see it.
            held = worker.stop(error.message)
            self.discard(worker)
            if held or leaving or not worker.loaded:
                worker.runner.interrupt(lambda location, stack: None)
        self.reconcile()

    # Reconciling.

    def reconcile(self) -> None:
        self.queue.sweep(time.monotonic())
        self._retire_surplus()
        current = [w for w in self.workers if w.state in (State.LOADING, State.READY) and not w.outdated]
        missing = self._wanted() - len(current)
        if missing > 0 and not self._proven:
            missing = 0 if any(worker.state is State.LOADING for worker in current) else 1
        if time.monotonic() >= self._backoff.next_try and not self.awaited_reports:
            for _ in range(missing):
                self._start_worker()
        if self.queue and self.status in _REFUSING and not self._can_serve():
            for job in self.queue.waiting():
                job.fail(self._refusal(self.status))
        if self._changed.statistics().tasks_waiting:
            self._changed.set()
            self._changed = anyio.Event()

    def _wanted(self) -> int:
        # Scaled to zero, a pool still owes answers to the requests that it accepted.
        return self.target or (1 if self.queue and self.load_failure is None else 0)

    def _retire_surplus(self) -> None:
        keep = self._wanted()
        ready = sorted((w for w in self.workers if w.state is State.READY), key=lambda w: w.outdated)
        room = keep - sum(not worker.outdated for worker in ready)
        loading = [worker for worker in self.workers if worker.state is State.LOADING]
        surplus = [*ready[keep:], *[w for w in loading if not w.outdated][max(room, 0) :]]
        # An outdated load is let finish: it may serve while its replacement starts.
        for worker in surplus + [worker for worker in loading if worker.outdated and room <= 0]:
            worker.become(State.DRAINING, "no longer needed")
            if not worker.loaded and worker.placement.isolation == "process":
                worker.runner.interrupt(lambda location, stack: None)

    def _can_serve(self) -> bool:
        return any(
            worker.state is State.READY or (worker.state is State.LOADING and not self.load_failure)
            for worker in self.workers
        )

    def _has_free_worker(self) -> bool:
        free = sum(worker.state is State.READY and not worker.busy for worker in self.workers)
        return len(self.queue) < free * self.spec.batch_size

    def _start_worker(self) -> None:
        detour, self._detour = self._detour, ""
        worker = self.builder.build(self, at_startup=self.at_startup and not self.has_loaded, detour=detour)
        self.workers.append(worker)
        try:
            worker.thread.start()
        except RuntimeError as error:  # The machine has no thread to spare.
            worker.stop("could not start")
            self.discard(worker)
            self.load_failed(worker, Failure.from_exception("load", error, self.spec.model_dir))

    def _try_afresh(self) -> None:
        self.load_failure = None
        self._backoff = Backoff()
        self.reconcile()

    def _refusal(self, status: Status) -> Unavailable:
        label, limit = self.spec.label, self.queue.limit
        if status is Status.IDLE:
            return Unavailable(f"Model {label} has zero workers; add some with the management API")
        if status is Status.FAILED and self.load_failure is not None:
            cause = self.load_failure.type
            return Unavailable(f"Model {label} failed to load ({cause}); its description has the cause")
        if status is Status.LOADING:
            return Unavailable(f"Model {label} is loading, and {limit} requests are already waiting for it")
        return QueueFull(
            f"The queue of model {label} is full at {limit}; add workers or raise job_queue_size"
        )

    # What workers report.

    def on_loaded(self, worker: Worker, outcome: Outcome, load_s: float) -> None:
        if worker.state is not State.LOADING:
            return
        worker.loaded = self.has_loaded = True
        worker.entry = outcome.entry
        worker.become(State.READY, "loaded")
        if not worker.outdated:
            self._proven, self._edited, self.load_failure = True, False, None
        details = (load_s, worker.device, self.torch_threads, *worker.placement)
        log.info("Ready in %.2f s on %s, torch threads: %d, in a %s because %s", *details, extra=worker.tags)
        self._site.observer.worker_loaded(self.spec, worker.id, load_s)
        self._site.observer.recorded(self.spec, outcome.samples)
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
        worker.handled += sum([job.done for job in jobs])
        self._site.observer.batch_finished(self.spec, len(jobs), outcome.handler_s)
        if outcome.samples:
            self._site.observer.recorded(self.spec, outcome.samples)
        if 0 < self.spec.recycle_after_requests <= worker.handled:
            self.recycle(worker, f"{worker.handled} requests")

    def on_stopped(self, worker: Worker, jobs: list[Job], fault: Fault | None) -> None:
        if worker.state is State.STOPPED:  # The watchdog has answered for it.
            return
        unwanted_load = worker.state is State.DRAINING and not worker.loaded
        worker.stop(fault.message if fault else "drained")
        self.discard(worker)
        if fault is not None and not unwanted_load:
            self._recover(worker, [job for job in jobs if not job.done], fault)
        self.reconcile()

    def _recover(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        if fault.remedy is Remedy.DETOUR:
            self._detour = fault.message
        elif fault.remedy is Remedy.MOVE:
            self.move(fault.message)
            self.queue.put_back([job for job in jobs if not job.streaming])
            for job in jobs:
                if job.streaming:
                    job.fail(ServingError("The model had to move to a process in the middle of this stream"))
        elif fault.failure is not None and not worker.loaded:
            self.load_failed(worker, replace(fault.failure, kind="load"))
        else:
            if fault.remedy is Remedy.REQUEUE:
                self.queue.put_back([job for job in jobs if not job.streaming])
                jobs = [job for job in jobs if job.streaming]
            if not jobs and not worker.handled:
                self._backoff.failed(time.monotonic())
            self._fail(worker, jobs, fault)
            self.count_restart()

    # What the watchdog needs too.

    def discard(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self.stopped.append(worker)

    def recycle(self, worker: Worker, after: str) -> None:
        if worker.state is State.READY and not worker.outdated:
            log.info("Recycling after %s", after, extra=worker.tags)
            worker.outdated = True
            self.reconcile()

    def count_restart(self) -> None:
        self.restarts += 1
        self._site.observer.worker_restarted(self.spec)

    def load_failed(self, worker: Worker, failure: Failure) -> None:
        if worker.outdated:  # Its code or its placement has been replaced since.
            return
        self._proven, self.load_failure = False, failure
        now = time.monotonic()
        patience_s = None if self.has_loaded else self.spec.max_retry_timeout_s
        if self._edited and self.status is Status.READY:  # The old code serves until the next edit.
            patience_s = 0
        self._backoff.failed(now, give_up_after_s=patience_s)
        delay_s = self._backoff.next_try - now
        then = "giving up" if math.isinf(delay_s) else f"trying again in {delay_s:.0f} s"
        self.record(failure, f"Failed to load ({then})", worker.tags)

    def record(self, failure: Failure, event: str, tags: Tags) -> None:
        last = self.failures[-1] if self.failures else None
        repeat = failure.kind == "load" and last is not None and last.traceback == failure.traceback
        self.failures.append(failure)
        self._site.observer.failed(self.spec, failure)
        extra = {**tags, "traceback": "" if repeat else failure.traceback}
        log.error("%s: %s", event, failure.summary, extra=extra)

    def _fail(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        if fault.failure is not None:
            event = "Worker died" if fault.remedy in (Remedy.REPLACE, Remedy.REQUEUE) else "Prediction failed"
            self.record(
                fault.failure, event, worker.tags | {"request": jobs[0].request.id} if jobs else worker.tags
            )
        for job in jobs:
            # A handler's own refusal goes out word for word; clients parse those.
            suffix = f" (request {job.request.id})" if fault.failure else ""
            kind = TimedOut if fault.failure and fault.failure.kind == "timeout" else ServingError
            job.fail(kind(fault.message + suffix, status=fault.status))
