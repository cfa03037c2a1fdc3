"""One worker: a thread of its own that loads a handler, here or in a child, and takes batches for it."""

import enum
import math
import threading
import time
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple, Protocol

from workers import clock, host, logs
from workers.description import Description
from workers.failures import NO_ROOM, Failure
from workers.handling.modes import choose_mode
from workers.job import Job
from workers.outcome import ENDS_WORKER, Fault, Interrupted, Outcome, Remedy
from workers.placement.rules import Placement
from workers.policies.sizes import Size
from workers.runners.base import Runner
from workers.runners.gauge import Gauge
from workers.scheduling.in_flight import BatchNotes, InFlightBatches, Steps
from workers.scheduling.inbox import Inbox
from workers.scheduling.queue import BatchQueue
from workers.scheduling.warmup import warm_up
from workers.spec import ModelSpec

MIN_START_TIMEOUT_S = 120  # For starting a child and importing torch, which are not the model's doing.


class State(enum.Enum):
    """A worker only ever moves down this list. It is replaced, never revived."""

    LOADING = enum.auto()
    READY = enum.auto()
    DRAINING = enum.auto()  # Finishes its load or its batch, and takes no other.
    STOPPED = enum.auto()


_LEAVING = (State.DRAINING, State.STOPPED)


class WorkerSnapshot(NamedTuple):
    """What is shown of a worker, as plain data."""

    id: int
    pid: int
    state: State
    busy: bool
    loaded: bool
    placement: Placement
    device: str
    started_at: float
    size: Size | None
    silent_since: float = math.inf

    @classmethod
    def of(cls, worker: "Worker") -> "WorkerSnapshot":
        return cls(*(getattr(worker, name) for name in cls._fields))


class WorkerPool(Protocol):
    """The pool, as a worker's thread sees it. The `on_` methods are posted to the loop, never called."""

    queue: BatchQueue
    torch_threads: int

    def too_large(self, worker: "Worker") -> str: ...

    def on_loaded(self, worker: "Worker", outcome: Outcome, load_s: float) -> None: ...

    def on_outcome(self, worker: "Worker", jobs: list[Job], outcome: Outcome) -> None: ...

    def on_stopped(self, worker: "Worker", fault: Fault | None) -> None: ...


@dataclass(eq=False, repr=False)
class Worker:
    """The event loop owns `state`, and the worker's thread takes the batches of `in_flight`."""

    id: int
    spec: ModelSpec
    placement: Placement
    device: str
    make_runner: InitVar[Callable[["Worker"], Runner]]
    before_load: Callable[[], None]
    pool: WorkerPool
    inbox: Inbox
    gauge: Gauge = field(init=False)  # Once it has a size.
    digest: str = ""  # Of the code that it runs.
    notes: BatchNotes | None = None  # If it runs that in the server's process.

    def __post_init__(self, make_runner: Callable[["Worker"], Runner]) -> None:
        self.tags: logs.Tags = {"model": self.spec.label, "worker": self.id}
        self.state = State.LOADING
        self.started_at = time.time()
        self.loaded = False
        self.outdated = False  # Serves only until its replacement is ready.
        self.handled = 0
        self.size: Size | None = None  # Measured once it has loaded.
        self.description: Description | None = None
        self.cpu_clock: int | None = None
        self.runner = make_runner(self)
        self.in_flight = InFlightBatches(self, choose_mode(self.spec))  # Empty until the load replaces it.
        self._load_deadline = math.inf
        self._left_loading = threading.Event()
        # A daemon, so that a thread that never stops cannot keep the server from exiting.
        self.thread = threading.Thread(target=self._main, name=f"worker-{self.id}", daemon=True)

    @property
    def pid(self) -> int:
        return self.runner.pid

    @property
    def call_size(self) -> int:
        return self.in_flight.mode.call_size

    @property
    def jobs(self) -> list[Job]:
        return self.in_flight.jobs

    @property
    def busy(self) -> bool:
        return bool(self.in_flight.batches)

    @property
    def silent_since(self) -> float:
        return self.in_flight.silent_since

    @property
    def in_background(self) -> bool:
        """Whether it runs, or is loading for, background requests only."""
        jobs = self.jobs if self.loaded else self.pool.queue.waiting()
        return bool(jobs) and all(job.request.background for job in jobs)

    @property
    def stopped(self) -> bool:
        return self.state is State.STOPPED

    @property
    def retiring(self) -> bool:
        return self.state is State.DRAINING and self.runner.death is None

    @property
    def deadline(self) -> float:
        return min(self._load_deadline, self.in_flight.deadline)

    def become(self, state: State, why: str) -> None:
        if state.value <= self.state.value:
            raise RuntimeError(f"worker {self.id} cannot go from {self.state.name} to {state.name}")
        logs.log.debug("%s to %s: %s", self.state.name, state.name, why, extra=self.tags)
        self.state = state
        self.outdated |= state is State.DRAINING
        self._left_loading.set()
        self.pool.queue.wake_all()

    def interrupt(self) -> None:
        """End its load or its call, when nobody needs to know which line that was on."""
        self.runner.interrupt(lambda location, stack: None)

    def stop(self, why: str) -> list[Job]:
        """Return the jobs that it was running. Whatever it does from now on is dropped."""
        self.become(State.STOPPED, why)
        self.in_flight.close()
        # Helpers may have prepared the batches that wait behind the running one.
        seen = self.in_flight.running if self.in_flight.mode.repeatable else self.in_flight.batches
        running = dict.fromkeys(job for batch in seen for job in batch.jobs)
        self.pool.queue.put_back([job for job in self.jobs if job not in running])
        return list(running)

    # The rest runs in the worker's thread.

    def should_stop(self) -> bool:
        return self.state in _LEAVING or self.runner.death is not None

    def _main(self) -> None:
        logs.current.tags = self.tags.copy()
        self.cpu_clock = host.thread_cpu_clock()
        fault = None
        try:
            with host.signal_stack():
                fault = self._load() or self._serve() or self.runner.death
        except Interrupted:
            pass
        except BaseException as error:  # Our own bug, or the machine's refusal. Clients still get answers.
            failure = Failure.from_exception("death" if self.loaded else "load", error, self.spec.model_dir)
            fault = Fault(Remedy.REPLACE, f"Worker died: {failure.type}", failure)
        finally:
            self.in_flight.close()
            if self.notes:  # No later crash can be that of a batch which it did not finish.
                self.notes.close()
            self.inbox.post(self.pool.on_stopped, self, fault)
            self.runner.close()

    def _load(self) -> Fault | None:
        timeout_s = self.spec.startup_timeout_s
        if self.runner.killable:  # A thread waits only for others' loads, which are timed.
            self._load_deadline = clock.now() + max(timeout_s, MIN_START_TIMEOUT_S)
        self.before_load()
        if (fault := self.runner.start()) or self.should_stop():
            return fault
        self.gauge = Gauge(self.runner.pids, self.device, in_server=self.placement.in_server)
        started = clock.now()
        self._load_deadline = started + timeout_s
        threads = self.pool.torch_threads
        outcome = warm_up(self.runner, self.spec, threads, self.runner.load(threads))
        load_s = clock.now() - started
        fault = outcome.fault or self._weigh()
        self._load_deadline = math.inf
        if fault is None:
            mode = choose_mode(self.spec, outcome.description)
            self.in_flight = (Steps if mode.executor == "stepped" else InFlightBatches)(self, mode)
            self.inbox.post(self.pool.on_loaded, self, outcome, load_s)
            # The pool may still discard a worker that it takes to be loading, so that must hold no job.
            self._left_loading.wait()
        return fault

    def _weigh(self) -> Fault | None:
        self.size = self.gauge.after_load()
        why = self.pool.too_large(self)
        return Fault(Remedy.REPLACE, why, Failure(kind="load", type=NO_ROOM, message=why)) if why else None

    def _serve(self) -> Fault | None:
        """Run batches until the worker should stop, or return the fault that ends it."""
        if self.in_flight.mode.depth and not self.should_stop():
            return self.runner.serve(self.in_flight, self.pool.torch_threads)
        tags = logs.current.tags
        for batch in self.in_flight:
            tags["request"] = batch.requests[0].id
            outcome = self.runner.run(batch.requests, batch, self.pool.torch_threads)
            del tags["request"]
            if outcome.fault is not None and outcome.fault.remedy in ENDS_WORKER:
                return outcome.fault
            batch.finish(outcome)
        return None


WorkerView = Worker | WorkerSnapshot
