"""Load a handler and call it. Thread and process workers both run this."""

import copy
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import ts
from ts.context import Context
from ts.metrics.recorder import MetricsRecorder
from workers.failures import Failure
from workers.formats import codec
from workers.handling import diagnosis as faults
from workers.handling.entry import Entry, load_entry
from workers.handling.envelopes.dispatch import Envelopes
from workers.handling.exchange import Exchange
from workers.handling.torch_threads import TorchThreads
from workers.messages import Reply, Request, Sample
from workers.runners.base import Channel, Fault, Outcome, Remedy
from workers.spec import ModelSpec


class Interrupted(BaseException):
    """Raised inside a thread whose time is up. Not an Exception, so that most handlers let it pass."""


class Handler:
    """Whatever the handler's code does, short of `Interrupted`, comes back as an outcome."""

    entry: Entry  # Once loaded.
    _envelopes: Envelopes

    def __init__(
        self, spec: ModelSpec, device: str, thread_only: Callable[[BaseException], str] = lambda error: ""
    ) -> None:
        """`thread_only` gives a reason to use a process, if a process would not have met that error."""
        self.spec = spec
        self._device = device
        self._thread_only = thread_only
        self._threads = TorchThreads()
        self._metrics = MetricsRecorder(spec.name, spec.metrics_config and os.fspath(spec.metrics_config))
        self.context = _make_context(spec, device, self._metrics)

    def load(self, threads: int) -> Outcome:
        try:
            self._threads.apply(threads)
            self.entry = load_entry(self.spec, self.context)
            self._envelopes = Envelopes(self.spec, self.entry, self.row)
        except Interrupted:
            raise
        except BaseException as error:
            failure = Failure.from_exception("load", error, self.spec.model_dir)
            return Outcome(fault=self._move(error) or Fault(Remedy.REPLACE, failure.type, failure))
        return Outcome(samples=self._samples(), entry=self.entry.description)

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        exchanges = self.begin(self.context, requests, channel)
        started = time.perf_counter()
        try:
            self._threads.apply(threads)
            outcome = self.outcome(exchanges, self.call(requests))
        except Interrupted:
            raise
        except BaseException as error:
            outcome = Outcome(fault=self.fault(error))
        return self.end(self.context, outcome, started)

    # The steps of a call, which the scheduling modes share.

    def begin(self, context: Context, requests: list[Request], channel: Channel) -> list[Exchange]:
        exchanges = [Exchange(request) for request in requests]
        context.request_ids = {index: request.id for index, request in enumerate(requests)}
        context.request_processor = list(exchanges)
        context.cl_socket = _Stream(channel, exchanges, self.spec.max_response_size)
        return exchanges

    def call(self, requests: list[Request]) -> Any:
        # Decoded anew for each call: a handler may spoil its rows, and a split batch runs again.
        if self.spec.envelope or any(request.envelope for request in requests):
            return self._envelopes.call(requests, self.context)
        return self.entry.call([self.row(request) for request in requests], self.context)

    def row(self, request: Request) -> dict[str, Any]:
        if self.spec.decode_input:
            return {field.name: codec.decode(field) for field in request.fields}
        return {field.name: bytearray(field.data) for field in request.fields}

    def outcome(self, exchanges: list[Exchange], results: Any) -> Outcome:
        if isinstance(results, list) and len(results) == len(exchanges):
            return Outcome(list(map(self._result, exchanges, results)))
        return Outcome(fault=faults.from_wrong_results(results, len(exchanges), self.spec))

    def fault(self, error: BaseException) -> Fault:
        return self._move(error) or faults.from_exception(error, self.spec, self._device)

    def end(self, context: Context, outcome: Outcome, started: float) -> Outcome:
        if isinstance(context.cl_socket, _Stream):
            context.cl_socket.close()
        context.cl_socket = None
        outcome.handler_s = time.perf_counter() - started
        outcome.samples = self._samples()
        return outcome

    def _result(self, exchange: Exchange, value: Any) -> Reply | Fault:
        if isinstance(value, Fault):  # An envelope refused this one request.
            return value
        try:
            return exchange.reply(value, max_size=self.spec.max_response_size)
        except Exception as error:
            return faults.from_unsendable(error)

    def _move(self, error: BaseException) -> Fault | None:
        reason = self._thread_only(error)
        return Fault(Remedy.MOVE, reason) if reason else None

    def _samples(self) -> list[Sample]:
        return [Sample(*sample) for sample in self._metrics.drain()]


class _Stream:
    """The context's `cl_socket`, through which `ts` streams pieces and asks after clients."""

    def __init__(self, channel: Channel, exchanges: list[Exchange], max_size: int) -> None:
        self._channel = channel
        self._exchanges = exchanges
        self._max_size = max_size
        self._lock = threading.Lock()  # A handler may stream from threads of its own.
        self._closed = False

    def send(self, results: dict[int, Any]) -> None:
        pieces = {
            int(index): self._exchanges[index].reply(result, max_size=self._max_size, more=True)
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
    context.system_properties.update(device=device, trust_pickle=spec.trust_pickle)
    names = spec.sequence_headers
    context.header_key_sequence_id, context.header_key_sequence_start, context.header_key_sequence_end = names
    return context
