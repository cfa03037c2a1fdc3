"""Load a handler and call it. Thread and process workers both run this."""

import copy
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import ts
from ts.context import Context
from ts.metrics.recorder import MetricsRecorder
from workers import host
from workers.failures import Failure
from workers.handling import diagnosis
from workers.handling.current_gpu import CurrentGpu
from workers.handling.entry import Entry, load_entry
from workers.handling.envelopes.dispatch import Envelopes
from workers.handling.exchange import Exchange
from workers.handling.torch_threads import TorchThreads
from workers.messages import Reply, Request, Sample
from workers.optimize import Optimizer
from workers.outcome import Call, Channel, Fault, Interrupted, OpenLine, Outcome, Remedy, Stages
from workers.spec import ModelSpec

MAX_STAGE_CHARS = 64
_envelope_of = attrgetter("envelope")
_PICKLED_CLASS = (
    "A pickle names a class by the module that it was in when saved, and this server has no such class. "
    "Save the model's state_dict() alone, or define the class in the archive's model file"
)


class Handler:
    """Whatever the handler's code does, short of `Interrupted`, comes back as an outcome."""

    entry: Entry  # Once loaded.
    open_line: OpenLine  # The runner sets it before the load.
    _envelopes: Envelopes

    def __init__(
        self, spec: ModelSpec, device: str, thread_only: Callable[[BaseException], str] = lambda error: ""
    ) -> None:
        """`thread_only` gives a reason to use a process, if a process would not have met that error."""
        self.spec = spec
        self._device = device
        self._thread_only = thread_only
        self._threads = TorchThreads()
        self._gpu = CurrentGpu(device)
        self._metrics = MetricsRecorder(spec.name, spec.metrics_config and os.fspath(spec.metrics_config))
        self.context = _make_context(spec, device, self._metrics)
        self.optimizer = Optimizer.of(self.context)
        self.optimizer.mapped_files = host.mapped_files

    def load(self, threads: int) -> Outcome:
        try:
            self._gpu.install()
            self._threads.apply(threads)
            if "torch" in sys.modules:  # Before the handler's own code, which may choose otherwise.
                self.optimizer.prepare_device()
            self.entry = load_entry(self.spec, self.context, self.open_line)
            self._envelopes = Envelopes(self.spec, self.entry, self.fault)
            self.optimizer.own_model(self.entry.target)
        except Interrupted:
            raise
        except BaseException as error:
            failure = Failure.from_exception("load", error, self.spec.model_dir)
            if _is_unpickling_a_stranger(error):
                failure = replace(failure, message=f"{failure.message}. {_PICKLED_CLASS}")
            return Outcome(fault=self._move(error) or Fault(Remedy.REPLACE, failure.type, failure))
        # Only a worker with a process of its own runs in the main thread.
        if self.spec.optimize != "off" and threading.current_thread() is threading.main_thread():
            host.keep_freed_memory()
        about = self.entry.about | self.optimizer.news()
        return Outcome(samples=self.samples(), about=about, pace=self.entry.pace)

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        exchanges = self.begin(self.context, requests, channel)
        started = time.perf_counter()
        try:
            self._threads.apply(threads)
            outcome = self.outcome(exchanges, self.call(requests, self.context))
        except Interrupted:
            raise
        except BaseException as error:
            outcome = Outcome(fault=self.fault(error))
        return self.end(self.context, outcome, started)

    def serve(self, calls: Iterable[Call], threads: int) -> Outcome:
        """Take calls as they come, for a mode in which they overlap. A fault in the result ends the worker.

        Iterating blocks. It ends once the worker should stop and every call is finished.
        """
        raise NotImplementedError

    # The steps of a call, which the kinds of handler share.

    def begin(self, context: Context, requests: list[Request], channel: Channel) -> list[Exchange]:
        self._gpu.apply()
        exchanges = [Exchange(request, self.spec.sequence_headers) for request in requests]
        context.request_ids = {index: request.id for index, request in enumerate(requests)}
        context.request_processor = list(exchanges)
        context.cl_socket = _Stream(channel, exchanges, self.entry)
        context.stage_marks = []
        return exchanges

    def call(self, requests: list[Request], context: Context) -> Any:
        # Decoded anew for each call: a handler may spoil its rows, and a split batch runs again.
        items = None if self.needs_envelopes(requests) else list(map(self.entry.decode, requests))
        context.begin_stage("predict")
        results = self._envelopes.call(requests, context) if items is None else self.entry.run(items, context)
        context.begin_stage("encode")
        return results

    def needs_envelopes(self, requests: list[Request]) -> bool:
        return not self.entry.opens_envelopes and bool(self.spec.envelope or any(map(_envelope_of, requests)))

    def outcome(self, exchanges: list[Exchange], results: Any) -> Outcome:
        if isinstance(results, list) and len(results) == len(exchanges):
            return Outcome(list(map(self._result, exchanges, results)))
        return Outcome(fault=diagnosis.from_wrong_results(results, len(exchanges), self.spec))

    def fault(self, error: BaseException) -> Fault:
        return self._move(error) or diagnosis.from_exception(error, self.spec, self._device)

    def end(self, context: Context, outcome: Outcome, started: float) -> Outcome:
        if isinstance(context.cl_socket, _Stream):
            context.cl_socket.close()
        context.cl_socket = None
        ended = time.perf_counter()
        outcome.handler_s = ended - started
        outcome.stages = _stages(started, context.stage_marks, ended)
        outcome.samples = self.samples()
        outcome.about = self.optimizer.news()
        return outcome

    def samples(self) -> list[Sample]:
        """What the handler has recorded since this was last called."""
        return list(map(Sample._make, self._metrics.drain()))

    def _result(self, exchange: Exchange, value: Any) -> Reply | Fault:
        if isinstance(value, Fault):  # An envelope refused this one request.
            return value
        try:
            return self.entry.encode(exchange, value)
        except Exception as error:
            return diagnosis.from_unsendable(error)

    def _move(self, error: BaseException) -> Fault | None:
        reason = self._thread_only(error)
        return Fault(Remedy.MOVE, reason) if reason else None


class _Stream:
    """The context's `cl_socket`, through which `ts` streams pieces and asks after clients."""

    def __init__(self, channel: Channel, exchanges: list[Exchange], entry: Entry) -> None:
        self._channel = channel
        self._exchanges = exchanges
        self._entry = entry
        self._lock = threading.Lock()  # A handler may stream from threads of its own.
        self._closed = False

    def send(self, results: dict[int, Any]) -> None:
        pieces = {
            int(index): self._entry.encode(self._exchanges[index], result, more=True)
            for index, result in results.items()
        }
        with self._lock:
            if not self._closed:
                self._channel.send(pieces)

    def client_left(self, idx: int) -> bool:
        with self._lock:
            return self._closed or idx in self._channel.departed()

    def close(self) -> None:
        """A thread that outlives its call must not reach the clients of the next."""
        with self._lock:
            self._closed = True


def _stages(started: float, marks: list[tuple[str, float]], ended: float) -> Stages:
    stages, name, since = [], "decode", started
    for following, at in marks:
        if following != "preprocess" or name != "predict":  # What comes before preprocess counts with it.
            stages.append((name, at - since))
            since = at
        name = str(following)[:MAX_STAGE_CHARS]
    return [*stages, (name, ended - since)]


def _is_unpickling_a_stranger(error: BaseException) -> bool:
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    missing = isinstance(error, ModuleNotFoundError | AttributeError)
    return missing and ("find_class" in functions or str(error).startswith("Can't get attribute"))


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
