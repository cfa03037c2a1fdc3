"""One model version's queue and workers."""

import time
from dataclasses import replace

from workers.errors import BadRequest, InvalidModel, QueueFull, ServingError, TimedOut
from workers.failures import NO_ROOM, Failure
from workers.handling.repeats import REMEDY, fail_together
from workers.job import Job
from workers.logs import log
from workers.messages import Reply, Request
from workers.optimize.optimizer import ALONE, SHARED_WEIGHTS
from workers.outcome import Fault, Outcome, Remedy
from workers.placement import rules
from workers.policies import sizes
from workers.pools.backoff import Backoff
from workers.pools.builder import Builder
from workers.pools.reruns import runs_one_batch
from workers.pools.roster import REFUSING, Roster, Status
from workers.scheduling.worker import State, Worker
from workers.spec import ModelSpec

__all__ = ["Pool", "Status"]


class Pool(Roster):
    """Takes requests, and acts on what its workers and the watchdog report. Event loop only."""

    @property
    def takes_envelopes(self) -> bool:
        return not self.builder.mode.no_envelopes

    @property
    def healthy(self) -> bool:
        """A model that failed to wake is tried again by a request, so requests must keep coming."""
        return self.status is not Status.FAILED or not (self.target and (self.has_loaded or self.at_startup))

    @property
    def starved(self) -> bool:
        """Requests wait, and it has had no ready worker for as long as a load may take."""
        return bool(self.queue) and time.monotonic() - self._unready_since > self.spec.startup_timeout_s

    # What the server asks of it.

    def submit(self, request: Request) -> Job:
        if not self.target and self.load_failure and time.monotonic() >= self._backoff.next_try:
            self.load_failure = None
        status = self.status
        if status in REFUSING or len(self.queue) >= self.queue.limit:
            raise self._refusal(status)
        if self.spec.refuse_when_busy and not self._has_free_worker(status):
            raise QueueFull(f"Model {self.spec.label} has no idle worker, and useJobTicket forbids queueing")
        if request.envelope and (setting := self.builder.mode.no_envelopes):
            raise BadRequest(f"Model {self.spec.label} has {setting}, and so answers only at /predictions")
        job = Job(request, self.queue.forget)
        self.queue.put(job)
        self.last_used, self.used_at = job.arrived, time.time()
        if not self.target:
            self.on_demand_changed()
        return job

    def scale(self, min_workers: int, max_workers: int, *, wake: bool = True) -> None:
        """As in TorchServe: add workers up to the minimum, and remove those above the maximum.

        A model that is asleep has to find room first, and without `wake` stays asleep.
        """
        self.min_workers, self.max_workers = min_workers, max_workers
        asleep = not self.target and (self.may_sleep or not self.builder.opened)
        self.waking = self.enabled and asleep and wake
        self.target = min(max(self.target, self.least), max_workers) if self.enabled and not asleep else 0
        if max_workers > 1 and not self.spec.sequence_batching:
            self._replace_private_weights()
        self.on_demand_changed()
        self._shared.targets_changed()
        self._try_afresh()

    def _replace_private_weights(self) -> None:
        """A worker that loaded while it was the only one would keep a whole copy beside the shared one."""
        if self.about.get("optimizations", {}).get("notInUse", {}).get(SHARED_WEIGHTS) == ALONE:
            for worker in self.workers:
                worker.outdated |= worker.spec.weights_dir is None

    def configure(self, spec: ModelSpec) -> None:
        """Change when it sleeps and grows, and keep its workers. Call `scale` next."""
        self.builder.configure(spec)
        self.spec = spec

    def replace(self, builder: Builder) -> None:
        """Change to new code or settings. The old workers serve until new ones are ready."""
        if builder.mode.queue is not self.builder.mode.queue:
            raise InvalidModel(f"Register {self.spec.label} again to turn sequenceBatching on or off")
        if self.needs_process:
            builder.move(self.needs_process)
        self.builder, self.spec = builder, builder.spec
        self.queue.configure(builder.spec, builder.mode.call_size)
        self._proven, self._edited = False, True
        self.size = self.loaded_size = None
        for worker in self.workers:
            worker.outdated = True
        self._try_afresh()

    def move(self, reason: str) -> bool:
        """Go over to processes, if the model is free to. Its threads serve until the children are ready."""
        if not self.builder.move(reason):
            return False
        log.warning("Moving to a process because %s", reason, extra={"model": self.spec.label})
        self._shared.targets_changed()
        for worker in self.workers:
            worker.outdated |= worker.runner.shares_gil
        return True

    def abort(self, error: ServingError) -> None:
        """Answer every request with `error`, and stop every worker now."""
        self.min_workers = self.max_workers = self.target = 0
        self.waking = False
        for job in list(self.queue.unanswered):
            job.fail(error)
        for worker in list(self.workers):
            leaving = worker.state is State.DRAINING  # If it is stuck, the watchdog will no longer see it.
            held = self._discard(worker, error.message)
            if held or leaving or not worker.loaded:
                worker.runner.interrupt(lambda location, stack: None)
        self.reconcile()

    def _has_free_worker(self, status: Status) -> bool:
        if self.may_sleep and status is not Status.READY:  # Or no request could ever wake it.
            return True
        free = sum(worker.state is State.READY and not worker.busy for worker in self.workers)
        return len(self.queue) < free * self.spec.batch_size

    def _build_worker(self) -> Worker:
        reason, self._next_in_process = self._next_in_process, ""
        at_startup = self.at_startup and not self.has_loaded
        taken = [worker.device for worker in self.workers if not worker.outdated]
        return self.builder.build(
            self, at_startup=at_startup, process_reason=reason, taken=taken, alone=self.max_workers == 1
        )

    # What workers report.

    def on_loaded(self, worker: Worker, outcome: Outcome, load_s: float) -> None:
        if worker.state is not State.LOADING:
            return
        if self.status is not Status.READY:
            self.ready_since, self.load_s = time.monotonic(), load_s
        self._note_size(worker)
        worker.loaded = self.has_loaded = True
        self.about = outcome.about
        self.builder.note_loaded(worker)
        worker.become(State.READY, "loaded")
        if not worker.outdated:
            self._proven, self._edited, self.load_failure = True, False, None
        details = (load_s, worker.device, self.torch_threads, *worker.placement)
        log.info("Ready in %.2f s on %s, torch threads: %d, in a %s because %s", *details, extra=worker.tags)
        self._shared.observer.worker_loaded(self.spec, worker.id, load_s)
        self._shared.observer.recorded(self.spec, outcome.samples)
        self.reconcile()

    def _note_size(self, worker: Worker) -> None:
        if worker.size and not worker.outdated:
            self.loaded_size, self.size = worker.size, sizes.largest([worker.size, self.size or worker.size])
            self.on_demand_changed()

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
        worker.handled += (answered := sum([job.done for job in jobs]))
        self.answered += answered
        self.batches += 1
        self._shared.observer.batch_finished(self.spec, len(jobs), outcome.handler_s, jobs, outcome.stages)
        if outcome.about:
            self.about |= outcome.about
        if outcome.samples:
            self._shared.observer.recorded(self.spec, outcome.samples, jobs)
        if 0 < self.spec.recycle_after_requests <= worker.handled:
            self.recycle(worker, f"{worker.handled} requests")

    def on_stopped(self, worker: Worker, fault: Fault | None) -> None:
        if worker.state is State.STOPPED:  # The watchdog has answered for it.
            return
        unwanted_load = worker.state is State.DRAINING and not worker.loaded
        jobs = self._discard(worker, fault.message if fault else "drained")
        if fault is not None and not unwanted_load:
            self._recover(worker, [job for job in jobs if not job.done], fault)
        self.reconcile()

    def _recover(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        if fault.remedy is Remedy.MOVE_ONCE:
            self._next_in_process = fault.message
        elif fault.remedy is Remedy.MOVE:
            self._leave_threads(worker, jobs, fault)
        elif fault.failure is not None and fault.failure.type == NO_ROOM and worker.size:
            self._note_size(worker)
            self._load_failed(worker, fault.failure)
        elif fault.failure is not None and not worker.loaded:
            failure, again = replace(fault.failure, kind="load"), self.builder.may_have_left_something(worker)
            if again and not worker.outdated and self.move(f"{rules.FAILED_AGAIN} ({failure.type})"):
                self._record(failure, "Failed to load (trying in a process)", worker.tags)
            else:
                self._load_failed(worker, failure)
        else:
            unseen = fault.remedy is Remedy.REQUEUE
            if (unseen or not jobs) and not worker.handled:
                self._backoff.failed(time.monotonic())
            self._report(worker, [] if unseen else jobs, fault)
            lost = self._reruns.requeue(worker, jobs, fault)
            self._answer(worker, lost, fault, splittable=not unseen and runs_one_batch(worker))
            self._count_restart()

    def _leave_threads(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        self.move(fault.message)
        if not (lost := self._reruns.requeue(worker, jobs, fault)):
            return
        log.warning("The requests in hand are not run again in the process. %s", REMEDY, extra=worker.tags)
        for job in lost:
            message = (
                "The model had to move to a process in the middle of this request, and did not finish it"
            )
            job.fail(ServingError(f"{message} (request {job.request.id})"))
        # Requests wait for the child: each of the other threads would lose some in the same way.
        for other in self.workers:
            if other.runner.shares_gil and other.state is State.READY:
                other.become(State.DRAINING, fault.message)

    # What the watchdog reports.

    def on_expired(self, jobs: list[Job]) -> None:
        limit = f"clientTimeoutInMills ({self.spec.client_timeout_ms:g} ms)"
        _time_out(jobs, f"The request waited for model {self.spec.label} past its {limit}")

    def on_overdue(self, worker: Worker) -> None:
        """Its clients are answered now. The line that it hung on is recorded once the runner has found it."""
        spec, tags, event = worker.spec, worker.tags.copy(), "Rebuilding the worker"
        jobs = self._discard(worker, "out of time")
        if jobs:
            tags["request"] = jobs[0].request.id
            limit = f"responseTimeout ({spec.response_timeout_s:g} s)"
            _time_out(jobs, f"Model {spec.label} did not answer within its {limit}")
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
                self._record(located, event, tags)

        worker.runner.interrupt(lambda location, stack: self._shared.inbox.post(report, location, stack))

    def on_stall(self, stalled_s: float, culprits: list[Worker]) -> None:
        """The whole server stood still. That counts only against the deadlines of `culprits`."""
        for worker in list(self.workers):
            if worker not in culprits:
                worker.extend_deadline(stalled_s)
                continue
            message = f"native code held the GIL, and the whole server stood still for {stalled_s:.1f} s"
            self._record(Failure(kind="stall", type="Stall", message=message), "Stalled", worker.tags)
            self.move(rules.STALLED)
            # Requests wait for the child: serving them from the thread could stall the server again.
            if not self.builder.placement.in_server and worker.state is State.READY:
                worker.become(State.DRAINING, rules.STALLED)

    def recycle(self, worker: Worker, after: str) -> None:
        if worker.state is State.READY and not worker.outdated:
            log.info("Recycling after %s", after, extra=worker.tags)
            worker.outdated = True
            self.reconcile()

    def _count_restart(self) -> None:
        self.restarts += 1
        self._shared.observer.worker_restarted(self.spec)

    def _report(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        if fault.failure is not None:
            event = "Worker died" if fault.remedy in (Remedy.REPLACE, Remedy.REQUEUE) else "Prediction failed"
            tags = worker.tags | {"request": jobs[0].request.id} if jobs else worker.tags
            self._record(fault.failure, event, tags)

    def _fail(self, worker: Worker, jobs: list[Job], fault: Fault) -> None:
        self._report(worker, jobs, fault)
        self._answer(worker, jobs, fault, splittable=fault.remedy in (Remedy.SPLIT, Remedy.HALVE))

    def _answer(self, worker: Worker, jobs: list[Job], fault: Fault, *, splittable: bool) -> None:
        """Jobs whose clients have left count too, since the fault may quote their requests."""
        if len(jobs) > 1 and not all(job.done for job in jobs):
            splittable &= not (worker.in_flight.mode.stateful or any(job.streaming for job in jobs))
            fault = fail_together(fault, [job.request.id for job in jobs], worker.spec, splittable=splittable)
        for job in jobs:
            job.fail(fault.to_error(job.request.id))


def _time_out(jobs: list[Job], message: str) -> None:
    for job in jobs:
        job.fail(TimedOut(f"{message} (request {job.request.id})"))
