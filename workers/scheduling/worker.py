"""One worker: a thread of its own that loads a handler, here or in a child, and takes batches for it."""

import enum
import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from workers import host, logs
from workers.failures import Failure
from workers.handling.handler import Interrupted
from workers.job import Job
from workers.messages import Request
from workers.placement.rules import Placement
from workers.runners.base import ENDS_WORKER, Channel, Fault, Outcome, Remedy, Runner
from workers.scheduling.batch import Batch, Held
from workers.scheduling.inbox import Inbox
from workers.scheduling.queue import BatchQueue
from workers.scheduling.warmup import warm_up
from workers.spec import ModelSpec

MIN_START_TIMEOUT_S = 120  # For starting a child and importing torch, which are not the model's doing.


class State(enum.Enum):
    LOADING = enum.auto()
    READY = enum.auto()
    DRAINING = enum.auto()  # Finishes its load or its batch, and takes no other.
    STOPPED = enum.auto()


_NEXT = {
    State.LOADING: {State.READY, State.DRAINING, State.STOPPED},
    State.READY: {State.DRAINING, State.STOPPED},
    State.DRAINING: {State.STOPPED},
    State.STOPPED: set(),  # A worker is replaced, never revived.
}


class Owner(Protocol):
    """The pool, as a worker sees it. Its methods are posted to the event loop, never called."""

    queue: BatchQueue
    target: int
    torch_threads: int

    def on_loaded(self, worker: "Worker", outcome: Outcome, load_s: float) -> None: ...

    def on_outcome(self, worker: "Worker", jobs: list[Job], outcome: Outcome) -> None: ...

    def on_stopped(self, worker: "Worker", jobs: list[Job], fault: Fault | None) -> None:
        """It will take no more batches. `jobs` are those that it still held."""


class Worker:
    """The event loop owns `state`; the worker's thread owns `batch`. One lock covers their meeting."""

    def __init__(
        self,
        worker_id: int,
        spec: ModelSpec,
        placement: Placement,
        device: str,
        make_runner: Callable[["Worker"], Runner],
        serve: Callable[["Worker"], Fault | None],
        owner: Owner,
        inbox: Inbox,
    ) -> None:
        """`serve` is the scheduling mode. It runs until the worker should stop, or returns what ended it."""
        self.id = worker_id
        self.spec = spec
        self.call_size = spec.call_size
        self.placement = placement
        self.device = device
        self.tags: logs.Tags = {"model": spec.label, "worker": worker_id}
        self.state = State.LOADING
        self.started_at = time.time()
        self.loaded = False
        self.entry = ""  # Such as "class Handler in handler.py", once loaded.
        self.outdated = False  # Serves only until its replacement is ready.
        self.handled = 0
        self.batch: Held | None = None
        self.last_batch_times = (0.0, 0.0)  # Its start and end, for finding who stalled the server.
        self.cpu_clock: int | None = None
        self.runner = make_runner(self)
        self.owner = owner
        self.inbox = inbox
        self._serve = serve
        self._unfinished: list[Job] = []
        self._lock = threading.Lock()
        self._load_deadline = math.inf
        # A daemon, so that a thread that never stops cannot keep the server from exiting.
        self.thread = threading.Thread(target=self._main, name=f"worker-{worker_id}", daemon=True)

    @property
    def pid(self) -> int:
        return self.runner.pid

    @property
    def busy(self) -> bool:
        return (batch := self.batch) is not None and bool(batch.jobs)

    def become(self, state: State, why: str) -> None:
        if state not in _NEXT[self.state]:
            raise RuntimeError(f"worker {self.id} cannot go from {self.state.name} to {state.name}")
        logs.log.debug("%s to %s: %s", self.state.name, state.name, why, extra=self.tags)
        self.state = state
        self.owner.queue.wake_all()

    def extend_deadline(self, seconds: float) -> None:
        self._load_deadline += seconds
        if (batch := self.batch) is not None:
            batch.extend(seconds)

    def stop_if_overdue(self, now: float) -> list[Job] | None:
        """The jobs that it held, if its load or batch is out of time; it is then stopped."""
        with self._lock:
            deadline = self._load_deadline if self.batch is None else self.batch.deadline
            if now < deadline:
                return None
            self.become(State.STOPPED, "out of time")
            return self.batch.jobs if self.batch else []

    def stop(self, why: str) -> list[Job]:
        """Return the jobs that it held. Whatever it does from now on is dropped."""
        with self._lock:
            self.become(State.STOPPED, why)
            return self.batch.jobs if self.batch else []

    # The rest runs in the worker's thread.

    def should_stop(self) -> bool:
        return self.state in (State.DRAINING, State.STOPPED) or self.runner.death is not None

    def take(self) -> list[Job]:
        """Block until there is a batch. There is none once the worker should stop."""
        return self.owner.queue.take(self.should_stop, self)

    def run(self, batch: Batch) -> Fault | None:
        """Return a fault only if it ends this worker."""
        self.hold(batch)
        try:
            for part, outcome in batch.run(self._call):
                if outcome.fault is not None and outcome.fault.remedy in ENDS_WORKER:
                    return outcome.fault
                self.inbox.post(self.owner.on_outcome, self, part, outcome)
            return None
        finally:
            self.let_go(batch)

    def hold(self, batch: Held) -> None:
        """From now on the watchdog keeps the batch's deadline."""
        with self._lock:
            if self.state is State.STOPPED:
                self.inbox.post(self.owner.queue.put_back, batch.jobs)
                raise Interrupted
            self.batch = batch

    def let_go(self, batch: Held) -> None:
        self._unfinished = batch.jobs
        self.last_batch_times = (batch.started, time.monotonic())
        self.batch = None
        logs.current.tags.pop("request", None)

    def _main(self) -> None:
        logs.current.tags = self.tags.copy()
        self.cpu_clock = host.thread_cpu_clock()
        fault = None
        try:
            fault = self._load() or self._serve(self) or self.runner.death
        except Interrupted:
            pass
        except BaseException as error:  # Our own bug, or the machine's refusal. Clients still get answers.
            failure = Failure.from_exception("death" if self.loaded else "load", error, self.spec.model_dir)
            fault = Fault(Remedy.REPLACE, f"Worker died: {failure.type}", failure)
        finally:
            self.inbox.post(self.owner.on_stopped, self, self._unfinished, fault)
            self.runner.close()

    def _load(self) -> Fault | None:
        timeout_s = self.spec.startup_timeout_s
        if self.placement.isolation == "process":  # A thread waits only for others' loads, which are timed.
            self._load_deadline = time.monotonic() + max(timeout_s, MIN_START_TIMEOUT_S)
        if (fault := self.runner.start()) or self.should_stop():
            return fault
        started = time.monotonic()
        self._load_deadline = started + timeout_s
        outcome = self.runner.load(self.owner.torch_threads)
        fault = outcome.fault or warm_up(self.runner, self.spec.warmup, self.owner.torch_threads)
        self._load_deadline = math.inf
        if fault is None:
            self.inbox.post(self.owner.on_loaded, self, outcome, time.monotonic() - started)
        return fault

    def _call(self, requests: list[Request], channel: Channel) -> Outcome:
        logs.current.tags["request"] = requests[0].id
        return self.runner.run(requests, channel, self.owner.torch_threads)
