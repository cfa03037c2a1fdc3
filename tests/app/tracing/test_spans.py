"""Traces as an OTLP receiver gets them, over both of that protocol's transports."""

import contextlib
import http.server
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.tracing import open_tracer
from tests.app.api.grpc.support import GrpcServer
from tests.app.workflows.support import CHAIN, NODES, deploy
from tests.support.faulty import Model
from tests.support.server import ECHO, Server, wait_for, write_mar

pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

pytestmark = pytest.mark.slow

PARENT = "00f067aa0ba902b7"
QUICK = {"OTEL_BSP_SCHEDULE_DELAY": 50, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
STAGED = """
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def initialize(self, context): ...
        def preprocess(self, data): return data
        def inference(self, data): return [self.context.get_request_header(0, "traceparent")]
        def postprocess(self, data): return data
"""


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, context=None):
        for each in request.resource_spans:
            self.services.add(attributes(each.resource)["service.name"])
            self.spans += [span for scope in each.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def tree(self, trace_id):
        """The spans of a trace by their paths, once the request's own has come."""

        def path(span):
            parent = by_id.get(span.parent_span_id)
            return f"{path(parent)} > {span.name}" if parent else "request"

        wait_for(
            lambda: any(s.trace_id.hex() == trace_id and s.parent_span_id.hex() == PARENT for s in self.spans)
        )
        by_id = {span.span_id: span for span in self.spans if span.trace_id.hex() == trace_id}
        return {path(span): span for span in by_id.values()}


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def new_trace(flags="01"):
    trace_id = os.urandom(16).hex()
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


@pytest.fixture(scope="module")
def receiver():
    receiver = Receiver()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        receiver.url = f"http://127.0.0.1:{listener.server_port}"
        yield receiver
        listener.shutdown()


@pytest.fixture(scope="module")
def server(receiver):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, **QUICK}
    with GrpcServer({"access_log": True}, env=env) as server:
        server.deploy("echo", ECHO)
        yield server


def test_a_request_continues_its_trace_down_to_the_stages_of_a_child_process(server, receiver):
    server.deploy("staged", STAGED, config={"isolation": "process"})
    trace_id, headers = new_trace()
    reply = server.predict("staged", json={}, headers=headers | {"X-Request-ID": "mine"})
    tree = receiver.tree(trace_id)
    stages = [
        f"request > batch > {name}" for name in ("decode", "preprocess", "inference", "postprocess", "encode")
    ]
    assert tree.keys() == {"request", "request > queue", "request > batch", *stages}
    request = tree["request"]
    assert request.name == "POST /predictions/{model_name}" and receiver.services == {"relight"}
    wanted = {"relight.model_version": "1.0", "relight.client_request_id": "mine", "relight.status": 200}
    wanted |= {"http.request.method": "POST", "url.path": "/predictions/staged", "url.scheme": "http"}
    assert wanted.items() <= attributes(request).items() and "error.type" not in attributes(request)
    starts = [
        tree[name].start_time_unix_nano for name in ("request", "request > queue", stages[0], stages[-1])
    ]
    assert starts == sorted(starts) and starts[-1] <= request.end_time_unix_nano
    assert reply.text.startswith(f"00-{trace_id}-{request.span_id.hex()}-")
    server.wait_log(f"trace_id={trace_id}")


def test_a_grpc_call_continues_its_trace(server, receiver):
    trace_id, headers = new_trace()
    assert server.ask("echo", body="a", metadata=[*headers.items()]) == b"a"
    assert {"request", "request > queue", "request > batch"} <= receiver.tree(trace_id).keys()


def test_a_batch_and_its_requests_link_to_each_other(server, receiver, gate):
    model, traces = Model(server, batchSize=2, maxBatchDelay=0), [new_trace(), new_trace()]
    with model.queued(gate, []), ThreadPoolExecutor() as pool:
        for count, (_, headers) in enumerate(traces, 1):
            pool.submit(server.predict, model.name, json={}, headers=headers)
            model.wait_queued(count)
        gate.unlink()
    first, second = (receiver.tree(trace_id) for trace_id, _ in traces)
    batch = first["request > batch"]
    assert [link.span_id for link in batch.links] == [first["request"].span_id, second["request"].span_id]
    assert [link.span_id for link in second["request > shared batch"].links] == [batch.span_id]
    assert attributes(batch)["relight.batch_size"] == 2


def test_calls_between_models_and_a_workflows_nodes_are_in_the_trace(server, receiver):
    server.deploy(
        "caller", "import relight\ndef predict(batch):\n    return [relight.model('echo').predict(a=1)]"
    )
    trace_id, headers = new_trace()
    server.predict("caller", json={}, headers=headers).raise_for_status()
    assert {"request > call echo > queue", "request > call echo > batch"} <= receiver.tree(trace_id).keys()

    write_mar(server.store / "model.mar", NODES)
    deploy(server, "flow", CHAIN)
    trace_id, headers = new_trace()
    server.client.post("/wfpredict/flow", json={}, headers=headers).raise_for_status()
    assert {"request > node first > batch", "request > node model > batch"} <= receiver.tree(trace_id).keys()


def test_a_failure_is_marked_and_probes_and_unsampled_requests_leave_nothing(server, receiver):
    (probe, to_probe), (unsampled, to_skip), (failed, to_fail) = new_trace(), new_trace("00"), new_trace()
    server.client.get("/ping", headers=to_probe)
    server.predict("echo", json={}, headers=to_skip)
    assert server.predict("echo", json={}, headers={"traceparent": "nonsense"}).status_code == 200
    server.predict(Model(server).name, json={"do": "sys_exit"}, headers=to_fail)
    status = receiver.tree(failed)["request"].status
    assert status.code == status.STATUS_CODE_ERROR and status.message
    assert not {probe, unsampled} & {span.trace_id.hex() for span in receiver.spans}


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize(("do", "status", "why"), [("loop", 504, "out of time"), ("sys_exit", 500, "died")])
def test_a_batch_that_is_lost_with_its_worker_has_a_failed_span(server, receiver, isolation, do, status, why):
    model = Model(server, isolation=isolation, responseTimeout=2)
    trace_id, headers = new_trace()
    assert server.predict(model.name, json={"do": do}, headers=headers).status_code == status
    tree = receiver.tree(trace_id)
    assert tree.keys() == {"request", "request > queue", "request > batch"}
    assert attributes(tree["request"])["error.type"] == str(status)  # As OpenTelemetry's conventions have it.
    failure = tree["request > batch"].status
    assert failure.code == failure.STATUS_CODE_ERROR and why in failure.message


def test_spans_go_over_grpc_too_and_the_last_are_sent_at_shutdown():
    receiver, listener = Receiver(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(receiver, listener)
    url = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_SERVICE_NAME": "ours",
    }
    listener.start()
    with contextlib.ExitStack() as stack:
        stack.callback(listener.stop, None)
        with Server(env=QUICK | env | {"OTEL_BSP_SCHEDULE_DELAY": 600_000}) as server:
            server.deploy("echo", ECHO)
            server.predict("echo", json={})
    assert receiver.services == {"ours"} and "batch" in [span.name for span in receiver.spans]


def test_a_collector_that_never_answers_holds_up_neither_requests_nor_shutdown():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": 600,
            "OTEL_BSP_MAX_QUEUE_SIZE": 16,
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 8,
        }
        with Server(env=QUICK | env) as server:
            server.deploy("echo", ECHO)
            server.predict("echo", json={})
            silent.settimeout(60)
            with silent.accept()[0]:
                assert {server.predict("echo", json={}, timeout=10).status_code for _ in range(50)} == {200}
                server.stop()


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"OTEL_SERVICE_NAME": "x"},
        {"OTEL_TRACES_EXPORTER": "none", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"},
        {"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "True"},
        {"OTEL_TRACES_EXPORTER": "no-such-exporter"},
        {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "pigeon"},
    ],
)
def test_it_stays_off_unless_the_variables_ask_for_something_that_works(environ):
    assert open_tracer(environ) is None
