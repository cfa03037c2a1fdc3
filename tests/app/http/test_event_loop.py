"""No request holds the event loop for more than 50 ms of CPU time, however costly its body or its reply."""

import json

import grpc
import pytest

from tests.app.api.grpc.support import NO_PROXY, GrpcServer
from tests.app.api.grpc.wire import field, tensor
from tests.support.server import ROOT

pytestmark = pytest.mark.slow

LIMIT_S = 0.05
SIZE = 6_500_000
CHAT = "/v1/chat/completions"
HELLO = '{"model":"chat","messages":[{"role":"user","content":"hi"}],'
INFER = "/inference.GRPCInferenceService/ModelInfer"
PREDICT = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
ROWS = "def handle(data, context): return data and [0] * len(data)"
TASKS = {
    "chat": ("text-generation", "def predict(*, messages: list) -> str: return 'hi'"),
    "vectors": (
        "embeddings",
        "import numpy as np\n"
        "def predict(*, inputs: list[str]) -> np.ndarray: return np.random.rand(len(inputs), 4096)",
    ),
    "labels": (
        "text-classification",
        "def predict(*, inputs: list): return [dict.fromkeys(map(str, range(100)), 0.5) for _ in inputs]",
    ),
}


def filled(before, item, after):
    return (before + ",".join([item] * (SIZE // (len(item) + 1))) + after).encode()


def keys(before, count):
    return (before + ",".join(f'"{number:x}":0' for number in range(count)) + "}").encode()


def texts(**values):
    return json.dumps(values).encode()


def entries(number, count):
    return b"".join(field(number, field(1, b"%x" % index)) for index in range(count))


# Each has a method and a path, what makes the body, the status, and any content type but JSON's.
HTTP = {
    "tiny values": ("POST /predictions/rows", lambda: filled("[", "[]", "]"), 200),
    "escapes": (
        "POST /predictions/rows",
        lambda: b"a=" + b"%41" * (SIZE // 3),
        200,
        "application/x-www-form-urlencoded",
    ),
    "a charset": ("POST /predictions/same", lambda: b"\x80" * SIZE, 200, "text/plain; charset=cp1252"),
    "unknown keys": (f"POST {CHAT}", lambda: keys(HELLO, 600_000), 400),
    "fewer unknown keys": (f"POST {CHAT}", lambda: keys(HELLO, 40_000), 400),
    "ignored lists": (f"POST {CHAT}", lambda: filled(HELLO + '"metadata":[', "[]", "]}"), 400),
    "huge integers": (f"POST {CHAT}", lambda: filled(HELLO + '"metadata":[', "9" * 4000, "]}"), 400),
    "surrogates": (
        f"POST {CHAT}",
        lambda: (HELLO + '"user":"' + "\ud800a" * (SIZE // 5) + '"}').encode("utf-16", "surrogatepass"),
        400,
    ),
    "long texts": ("POST /v1/embeddings", lambda: texts(model="vectors", input=['[",\\' * 2**17] * 8), 200),
    "embeddings": ("POST /v1/embeddings", lambda: texts(model="vectors", input=["a"] * 2048), 200),
    "base64": (
        "POST /v1/embeddings",
        lambda: texts(model="vectors", input=["a"] * 2048, encoding_format="base64"),
        200,
    ),
    "labels": ("POST /hf/labels", lambda: texts(inputs=["a"] * 2048), 200),
    "keys for /hf": ("POST /hf/labels", lambda: keys("{", 600_000), 400),
    "a registration": ("POST /models", lambda: keys("{", 600_000), 400),
    "a split": ("PUT /traffic/rows", lambda: keys("{", 600_000), 400),
    "a sequence": (
        "POST /v2/models/sequence/infer",
        lambda: filled(
            '{"inputs":[{"name":"x","datatype":"FP32","shape":[-1],"data":[',
            "[]",
            ']}],"parameters":{"sequence_id":1}}',
        ),
        200,
    ),
}
# Each has a method, what makes the message, and words of any refusal.
GRPC = {
    "a map": (PREDICT, lambda: field(1, b"rows") + entries(3, 600_000), "65536 fields"),
    "inputs": (INFER, lambda: field(1, b"same") + field(5, b"") * (SIZE // 2), "65536 fields"),
    "parameters": (INFER, lambda: tensor("FP32", field(6, bytes(4))) + entries(4, 600_000), "65536 fields"),
    "too many integers": (INFER, lambda: tensor("INT64", field(3, bytes(SIZE))), "2097152 integers"),
    "integers": (INFER, lambda: tensor("INT64", field(3, bytes(2_000_000))), ""),
    "floats": (INFER, lambda: tensor("FP32", field(6, bytes(SIZE))), ""),
    "strings": (INFER, lambda: tensor("BYTES", field(8, b"") * 65_000), ""),
    "a long name": ("/grpc.health.v1.Health/Check", lambda: field(1, b"a" * SIZE), "65536 bytes"),
}


@pytest.fixture(scope="module")
def server():
    app = "tests.support.timed_app:app"
    with GrpcServer({"isolation": "thread"}, app=app, env={"PYTHONPATH": ROOT}) as server:
        server.deploy("rows", ROWS)
        server.deploy("sequence", ROWS, config={"sequenceBatching": True})
        server.deploy("same", "def predict(batch): return batch")
        for name, (task, source) in TASKS.items():
            server.deploy(name, source, config={"task": task})
        yield server


def assert_brief(server, send):
    """A full collection of garbage may fall on any request, so the best of three counts."""
    held_s = []
    while len(held_s) < 3 and min(held_s, default=LIMIT_S) >= LIMIT_S:
        server.client.get("/stopwatch")
        send()
        held_s.append(server.client.get("/stopwatch").json())
    assert min(held_s) < LIMIT_S


@pytest.mark.parametrize("name", HTTP)
def test_an_http_request_holds_the_loop_briefly(server, name):
    route, make, status, *other = HTTP[name]
    body, headers = make(), {"content-type": next(iter(other), "application/json")}

    def send():
        response = server.admin.request(*route.split(), content=body, headers=headers)
        assert response.status_code == status, response.text[:500]

    assert_brief(server, send)


@pytest.mark.parametrize("name", GRPC)
def test_a_grpc_call_holds_the_loop_briefly(server, name):
    method, make, refusal = GRPC[name]
    message = make()

    def send():
        with grpc.insecure_channel(
            server.target, [*NO_PROXY, ("grpc.max_receive_message_length", -1)]
        ) as line:
            if refusal:
                with pytest.raises(grpc.RpcError, match=refusal):
                    line.unary_unary(method)(message)
            else:
                assert len(line.unary_unary(method)(message)) > len(message)  # It is echoed, with names.

    assert_brief(server, send)
