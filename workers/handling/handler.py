"""Load a handler and call it. Thread and process workers both run this.

`run` takes one batch at a time, which also serves for warm-up samples and the steps of continuous batching.
`serve` takes several, through one of the `executors`: on an event loop, or with helpers that work ahead.
"""

import copy
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ts
from relight.models import current_caller
from ts._optimize import Optimizer
from ts._optimize.engines.cache import Cache
from ts._optimize.own_model import speed_up_own_model
from ts.context import Context
from ts.metrics.recorder import MetricsRecorder
from workers import clock, host
from workers.description import Description
from workers.failures import Failure
from workers.handling import diagnosis
from workers.handling.brief_calls import BriefCalls
from workers.handling.current_gpu import CurrentGpu
from workers.handling.executors.overlapping import OverlappingExecutor, awaited_results
from workers.handling.executors.staged import StagedExecutor
from workers.handling.loading import load_entry
from workers.handling.loop import close_event_loop, event_loop
from workers.handling.modes import choose_mode
from workers.handling.modules import imported
from workers.handling.native.calls import Caller, ServerConnection
from workers.handling.stages.fork_server import sockets_and_pipes
from workers.handling.stages.plan import with_helpers
from workers.libraries import imported_versions
from workers.messages import Reply, Request, Sample
from workers.outcome import Call, Channel, Fault, Interrupted, Outcome, Remedy, Stages
from workers.spec import ModelSpec

MAX_STAGE_CHARS = 64
_PICKLED_CLASS = (
    "A pickle names a class by the module that it was in when saved, and this server has no such class. "
    "Save the model's state_dict() alone, or define the class in the archive's model file"
)

# Gives a reason to use a process, if a process would not have met that error.
ThreadOnly = Callable[[BaseException], str]


class Handler:
    """An entry and all that its calls share. Whatever the model does, bar `Interrupted`, is an outcome."""

    description: Description  # Once it has loaded.

    def __init__(
        self,
        spec: ModelSpec,
        device: str,
        connection: ServerConnection,
        thread_only: ThreadOnly = lambda _: "",
    ) -> None:
        self.spec = spec
        self.caller = Caller(connection)
        self.gpu = CurrentGpu(device)
        # The entry keeps this. A method would make a cycle, and the model would outlive its modules.
        self.diagnose = partial(_diagnose, spec, device, thread_only)
        self._device = device
        self._thread_only = thread_only
        self._threads = _TorchThreads()
        self.ended = threading.Event()  # A thread's runner sets it, so that work in the background stops.
        self._brief_calls = BriefCalls(spec, device, own_process=_has_own_process())

    def load(self, threads: int) -> Outcome:
        try:
            self._load(threads)
        except Interrupted:
            raise
        except diagnosis.Diagnosed as error:
            return Outcome(fault=error.fault)
        except BaseException as error:
            close_event_loop()
            failure = Failure.from_exception("load", error, self.spec.model_dir)
            if _is_unpickling_a_stranger(error):
                failure = replace(failure, message=f"{failure.message}. {_PICKLED_CLASS}")
            fault = _move(self._thread_only, error) or Fault(Remedy.REPLACE, failure.type, failure)
            return Outcome(fault=fault)
        if self.spec.optimize != "off" and _has_own_process():
            host.keep_freed_memory()
        return Outcome(samples=self.samples(), description=self.redescribe())

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        self._threads.apply(self._brief_calls.begin(threads))
        call = OpenCall(self, self.context, self.caller, requests, channel)
        try:
            if self._overlaps:  # A warm-up sample, which has the loop to itself.
                outcome = call.encode(event_loop().run_until_complete(awaited_results(call)))
            else:
                outcome = call.encode(call.run(call.prepare()))
        except Interrupted:
            raise
        except BaseException as error:
            outcome = Outcome(fault=self.diagnose(error))
        call.close(outcome)
        self._brief_calls.end(outcome.handler_s)
        return outcome

    def serve(self, calls: Iterable[Call], threads: int) -> Outcome:
        """Take calls as they come, for a mode with a depth. A fault in the result ends the worker.

        Iterating blocks. It ends once the worker should stop and every call is finished.
        """
        if self._device != "cpu":  # Beside a GPU, torch's idle threads would spin on the helpers' cores.
            threads = max(threads - (self.description.preprocess_workers or 0), 1)
        self._threads.apply(threads)
        if _has_own_process():  # These executors keep deadlines, and only the server has a watchdog.
            threading.Thread(target=_tick_for_ever, name="clock", daemon=True).start()
        return Outcome(fault=(self._staged or OverlappingExecutor(self)).serve(calls))

    def open(self, requests: list[Request], channel: Channel) -> "OpenCall":
        """Begin a call. One that overlaps with others has a context and a caller of its own."""
        if self._overlaps:
            return OpenCall(self, copy.copy(self.context), copy.copy(self.caller), requests, channel)
        return OpenCall(self, self.context, self.caller, requests, channel)

    def samples(self) -> Sequence[Sample]:
        """What the handler has recorded since this was last called."""
        return list(map(Sample._make, recorded)) if (recorded := self._metrics.drain()) else ()

    def redescribe(self) -> Description:
        """The description, with the fast paths that are in use now."""
        self.description = replace(self.description, **self.optimizer.news(), versions=imported_versions())
        return self.description

    def _load(self, threads: int) -> None:
        spec = self.spec
        self._threads.apply(threads)
        self._metrics = MetricsRecorder(spec.name, spec.metrics_config and os.fspath(spec.metrics_config))
        self.context = _make_context(spec, self._device, self._metrics)
        self.optimizer = Optimizer.of(self.context)
        self.optimizer.mapped_files = host.mapped_files
        self.optimizer.release_memory = host.release_memory
        self.optimizer.mark_expendable = host.mark_expendable
        self.optimizer.available_memory = host.available_memory
        self.optimizer.ended = self.ended
        if spec.engines_dir and spec.engine_cache_size:
            self.optimizer.engine_cache = Cache(spec.engines_dir, spec.engine_cache_size)
        # Helpers are forked at the end of the load, which is safe only while no other thread is at work.
        postponed: list[Callable[[], object]] = []
        at_once, self.optimizer.after_load = self.optimizer.after_load, postponed.append
        current_caller.set(self.caller)
        # Helpers may share these, but none that the handler opens.
        self.own_descriptors = sockets_and_pipes() if spec.preprocess_workers else None
        self.gpu.install()
        if "torch" in sys.modules:  # Before the handler's own code, which may choose otherwise.
            self.optimizer.prepare_device()
        if spec.async_handler:
            event_loop()  # vLLM's handler keeps the loop that it finds, and expects requests to run on it.
        self.entry = load_entry(spec, self.context, self.diagnose)
        # The handler's instance, or its function.
        self.target: Any = getattr(self.entry.target, "__self__", self.entry.target)
        speed_up_own_model(self.optimizer, self.target)
        self.description = with_helpers(spec, self.entry.describe(), self.target, self._device, threads)
        executor = choose_mode(spec, self.description).executor
        self._overlaps = executor == "overlapping"
        self._staged = StagedExecutor(self) if executor == "staged" else None
        self.optimizer.after_load = at_once
        for start in postponed:
            start()


class OpenCall:
    """The steps of one call. It is also the handler's channel, which any of the handler's threads may use."""

    __slots__ = ("_channel", "_closed", "_handler", "_lock", "_started", "caller", "context", "requests")

    def __init__(
        self, handler: Handler, context: Context, caller: Caller, requests: list[Request], channel: Channel
    ) -> None:
        handler.gpu.apply()
        self.context, self.caller, self.requests = context, caller, requests
        self._handler, self._channel = handler, channel
        self._lock = threading.Lock()
        self._closed = False
        caller.requests = requests
        context.stage_marks = []
        self._started = time.perf_counter()

    def prepare(self) -> list[Any]:
        entry = self._handler.entry
        return [entry.prepare(entry.decode(request)) for request in self.requests]

    def run(self, items: list[Any]) -> Any:
        """A result for each request or one fault for them all, or an awaitable of that."""
        self.context.begin_stage("predict")
        return self._handler.entry.run(items, self.context, self)

    def encode(self, results: list[Any] | Fault) -> Outcome:
        self.context.begin_stage("encode")
        if isinstance(results, Fault):
            return Outcome(fault=results)
        return Outcome(list(map(self._handler.entry.encode, results)))

    def close(self, outcome: Outcome) -> Outcome:
        with self._lock:  # A thread that outlives its call must not reach the clients of the next.
            self._closed = True
        self.caller.requests = ()
        ended = time.perf_counter()
        outcome.handler_s = ended - self._started
        outcome.stages = _stages(self._started, self.context.stage_marks, ended)
        outcome.samples = self._handler.samples()
        if self._handler.optimizer.changed:
            outcome.description = self._handler.redescribe()
        return outcome

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        with self._lock:
            if not self._closed:
                self._channel.send(pieces)

    def departed(self) -> list[int]:
        with self._lock:
            return list(range(len(self.requests))) if self._closed else self._channel.departed()


class _TorchThreads:
    """Keeps a worker within its share of the CPU. torch keeps the count for each thread, so use it in one."""

    def __init__(self) -> None:
        self._applied = 0
        self._handler_decides = False

    def apply(self, threads: int) -> None:
        """Does nothing until torch has been imported, so a handler that needs none never pays for it."""
        if threads == self._applied or self._handler_decides:
            return
        if (torch := imported("torch")) is None:
            return
        # Reading first also matters: without it, the count that we set would not be this thread's own.
        found = torch.get_num_threads()
        if self._applied and found != self._applied:
            self._handler_decides = True
        else:
            torch.set_num_threads(threads)
            self._applied = threads


def _make_context(spec: ModelSpec, device: str, metrics: MetricsRecorder) -> Context:
    # Copies, since a handler may change what it is given, and its successor must not see that.
    manifest, yaml_config = copy.deepcopy((spec.manifest, spec.yaml_config))
    context = Context(
        spec.name,
        os.fspath(spec.model_dir),
        manifest,
        spec.batch_size,
        int(device.partition(":")[2]) if device.startswith("cuda") else None,
        ts.__version__,
        spec.limit_max_image_pixels,
        metrics,
        yaml_config,
    )
    context.system_properties.update(
        device=device,
        trust_pickle=spec.trust_pickle,
        optimize=spec.optimize,
        exif_orientation=spec.exif_orientation,
        max_response_size=spec.max_response_size,
    )
    if spec.share_weights and device == "cpu":
        context.system_properties["weights_dir"] = os.fspath(spec.weights_dir or "")
    names = spec.sequence_headers
    context.header_key_sequence_id, context.header_key_sequence_start, context.header_key_sequence_end = names
    return context


def _stages(started: float, marks: list[tuple[str, float]], ended: float) -> Stages:
    stages, name, since = [], "decode", started
    for following, at in marks:
        if following != "preprocess" or name != "predict":  # What comes before preprocess counts with it.
            stages.append((name, at - since))
            since = at
        name = str(following)[:MAX_STAGE_CHARS]
    stages.append((name, ended - since))
    return stages


def _diagnose(spec: ModelSpec, device: str, thread_only: ThreadOnly, error: BaseException) -> Fault:
    return _move(thread_only, error) or diagnosis.from_exception(error, spec, device)


def _move(thread_only: ThreadOnly, error: BaseException) -> Fault | None:
    reason = thread_only(error)
    return Fault(Remedy.MOVE, reason) if reason else None


def _has_own_process() -> bool:
    return threading.current_thread() is threading.main_thread()


def _tick_for_ever() -> None:
    while True:
        clock.tick()
        time.sleep(clock.TICK_S)


def _is_unpickling_a_stranger(error: BaseException) -> bool:
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    missing = isinstance(error, ModuleNotFoundError | AttributeError)
    return missing and ("find_class" in functions or str(error).startswith("Can't get attribute"))
