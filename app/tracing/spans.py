"""Spans, made on the event loop from times that are measured anyway. Workers know nothing of them.

A request carries its span to its pool in a `traceparent` header, which its handler can continue too.
"""

import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from app.config.settings import SettingsError, install_command
from app.tracing.records import RequestRecord
from workers import __version__, clock
from workers.job import Job
from workers.messages import Headers, Request
from workers.outcome import Stages
from workers.spec import ModelSpec

MAX_BATCHES = 8  # That are traced for one request. With continuous batching, each step is a batch.
FLUSH_TIMEOUT_S = 2.0

_W3C = TraceContextTextMapPropagator()
_INNER = ("call", "node")
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class Tracer:
    def __init__(self, provider: TracerProvider) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("relight", __version__)
        self._batches: weakref.WeakKeyDictionary[Job, int] = weakref.WeakKeyDictionary()

    def carry(self, record: RequestRecord, request: Request) -> Request:
        """The request with the record's span in its headers."""
        ours: dict[str, str] = {}
        _W3C.inject(ours, trace.set_span_in_context(self._span_of(record)))
        headers = [header for header in request.headers if header[0] not in (b"traceparent", b"tracestate")]
        headers += [(name.encode(), text.encode()) for name, text in ours.items()]
        return replace(request, headers=headers)

    def finish(self, record: RequestRecord, status: int) -> None:
        """Only a request for a model is traced, so that probes and scrapes do not bury those."""
        if record.span is None and record.spec is None:
            return
        span, job = self._span_of(record), record.job
        if not span.is_recording():
            return
        span.set_attributes(
            {"relight.request_id": record.id, "relight.status": status, **_attributes_of(record.spec)}
        )
        if record.client_id:
            span.set_attribute("relight.client_request_id", record.client_id)
        if record.route:
            span.update_name(f"{record.method} {record.route}")
            http = {"http.request.method": record.method, "http.response.status_code": status}
            url = {"url.scheme": record.scheme, "url.path": record.path}
            span.set_attributes({**http, **url, "http.route": record.route})
        if record.first_piece_s:
            span.add_event("first piece", timestamp=_ns(record.arrived + record.first_piece_s))
        if status >= 500:
            span.set_attribute("error.type", str(status))
            span.set_status(StatusCode.ERROR, job.error.message if job and job.error else None)
        if job is not None:
            queued = clock.to_monotonic(job.arrived)
            self._add("queue", span, queued, queued + job.queue_s if job.queue_s else time.monotonic())
        span.end(_ns(time.monotonic()))

    def batch_ended(
        self, spec: ModelSpec, handler_s: float, jobs: Sequence[Job], stages: Stages, error: str
    ) -> None:
        """A span has one parent, so the batch is in its first request's trace, and the others link to it."""
        requests = [span for job in jobs if (span := self._traced(job))]
        if not requests:
            return
        ended = time.monotonic()
        started = at = ended - handler_s
        attributes = {**_attributes_of(spec), "relight.batch_size": len(jobs)}
        links = [Link(span.get_span_context()) for span in requests]
        batch = self._add("batch", requests[0], started, ended, error, attributes=attributes, links=links)
        for stage, seconds in stages:
            self._add(stage, batch, at, at := at + seconds)
        to_batch = [Link(batch.get_span_context())]
        for span in requests[1:]:
            self._add("shared batch", span, started, ended, error, attributes=attributes, links=to_batch)

    def close(self) -> None:
        """Send what is left. The exporter would go on retrying a collector that is down."""
        thread = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        thread.start()
        thread.join(FLUSH_TIMEOUT_S)

    def _span_of(self, record: RequestRecord) -> Span:
        if record.span is None:
            if record.parent is not None:
                context = trace.set_span_in_context(self._span_of(record.parent))
            elif record.method in _INNER:
                context = _W3C.extract(_carrier(record.headers), Context())
            else:
                context = propagate.extract(_carrier(record.headers), Context())
            kind = SpanKind.INTERNAL if record.method in _INNER else SpanKind.SERVER
            name = f"{record.method} {record.path}"
            record.span = self._tracer.start_span(name, context, kind, start_time=_ns(record.arrived))
        span: Span = record.span
        return span

    def _traced(self, job: Job) -> Span | None:
        self._batches[job] = count = self._batches.get(job, 0) + 1
        if count > MAX_BATCHES:
            return None
        span = trace.get_current_span(_W3C.extract(_carrier(job.request.headers), Context()))
        return span if span.get_span_context().trace_flags.sampled else None

    def _add(
        self, name: str, parent: Span, started: float, ended: float, error: str = "", **more: Any
    ) -> Span:
        context = trace.set_span_in_context(parent)
        span = self._tracer.start_span(name, context, start_time=_ns(started), **more)
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end(_ns(ended))
        return span


def _carrier(headers: Headers) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}


def _attributes_of(spec: ModelSpec | None) -> dict[str, str]:
    return {"relight.model": spec.name, "relight.model_version": spec.version} if spec else {}


def _ns(monotonic_s: float) -> int:
    return time.time_ns() - time.monotonic_ns() + int(monotonic_s * 1e9)


def new_provider(said: Mapping[str, str]) -> TracerProvider:
    """Where spans go. The SDK reads the sampler, the resource, the limits and the endpoint for itself.

    It is not made the global provider, which belongs to the app that mounts ours, or to a handler.
    """
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "relight", SERVICE_VERSION: __version__}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in map(str.strip, (said.get("OTEL_TRACES_EXPORTER") or "otlp").split(",")):
        exporter = _otlp(said) if name == "otlp" else name
        if not (found := entry_points(group="opentelemetry_traces_exporter", name=exporter)):
            raise SettingsError(f"there is no exporter {name!r}. For otlp, run: {install_command('tracing')}")
        # Its thread sends the spans, and its queue drops them when it is full.
        provider.add_span_processor(BatchSpanProcessor(next(iter(found)).load()()))
    return provider


def _otlp(said: Mapping[str, str]) -> str:
    protocol = said.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or said.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol and protocol not in _OTLP:
        raise SettingsError(f"the OTLP protocol must be {' or '.join(_OTLP)}, not {protocol!r}")
    return _OTLP[protocol or "http/protobuf"]
