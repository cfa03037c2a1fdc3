"""Bodies made to be costly, sent to a server that may take only the stated multiple of their size."""

import gzip
import json
import re
import struct
from pathlib import Path

import grpc
import psutil
import pytest

from app.api.grpc import schema
from tests.app.api.grpc.support import GrpcServer

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux can cap another process")

SIZE = 2**20
RESIDENT = 100 * SIZE + 32 * 2**20
RESERVED = 512 * SIZE  # The cap counts address space, of which orjson reserves far more than it touches.
JSON = {"content-type": "application/json"}
FORM = {"content-type": "application/x-www-form-urlencoded"}
ROWS = "def handle(data, context): return data and [0] * len(data)"
TYPED = """
    from pydantic import BaseModel

    class Row(BaseModel):
        a: float; b: float; c: float; d: float; e: float; f: float; g: float; h: float

    class Other(BaseModel):
        rows: list[Row]

    class Loose(BaseModel):
        notes: list

    def predict(
        *, rows: list[Row] = [], either: Row | Other | None = None, named: dict[str, Row] = {},
        scalar: int | float | str | bool | list[int] = 0, loose: Row | Loose | None = None,
    ) -> Other:
        return {"rows": [{}] * int(rows[0].a) if rows else []}
"""


def filled(item, before="[", after="]", size=SIZE):
    return (before + ",".join([item] * (size // (len(item) + 1))) + after).encode()


def keys(before, after, size):
    return (before + ",".join(f'"{number:x}":0' for number in range(size // 10)) + after).encode()


def v2(model, datatype, shape, *, raw=None, inputs=1, item=None):
    """The inputs share `raw` equally. Without it, one input is filled with `item`, or all are empty."""
    entries = [{"name": f"x{n}", "datatype": datatype, "shape": shape, "data": []} for n in range(inputs)]
    if raw:
        entries = [entry | {"parameters": {"binary_data_size": len(raw) // inputs}} for entry in entries]
    header = json.dumps({"inputs": entries}).encode()
    header = header.replace(b"[]", filled(item)) if item else header
    length = {"inference-header-content-length": str(len(header))} if raw else JSON
    return f"/v2/models/{model}/infer", header + (raw or b""), length


# Each gives a path, a body and headers.
ACCEPTED = {
    "escapes": lambda: ("/predictions/rows", b"a=" + b"%" * SIZE, FORM),
    "wide characters": lambda: ("/predictions/rows", "a=\N{CAT}".encode() + b"b" * SIZE, FORM),
    "empty objects": lambda: ("/predictions/rows", filled("{}"), JSON),
    "nested lists": lambda: ("/predictions/rows", filled("[" * 200 + "]" * 200), JSON),
    "gzip": lambda: (
        "/predictions/instances",
        gzip.compress(filled("[]", '{"instances":[', "]}")),
        {"content-encoding": "gzip"},
    ),
    "instances": lambda: ("/predictions/instances", filled("0", '{"instances":[', "]}"), JSON),
    "a union's later member": lambda: (
        "/predictions/typed",
        filled("{}", '{"loose":{"notes":[', "]}}"),
        JSON,
    ),
    "a raw column": lambda: v2("tensors", "UINT8", [-1, 1], raw=bytes(SIZE)),
    "a JSON column": lambda: v2("tensors", "FP64", [-1, 1], item="0"),
    "raw floats as JSON": lambda: v2("rows", "FP16", [-1], raw=b"\x01\x00" * (SIZE // 2)),
    "empty strings": lambda: v2("tensors", "BYTES", [-1], item='""'),
    "raw strings": lambda: v2("plain", "BYTES", [-1], raw=struct.pack("<I", 0) * (SIZE // 4)),
    "two columns": lambda: v2("plain", "FP32", [-1], raw=bytes(SIZE), inputs=2),
}
REFUSED = {
    "empty rows of a function": lambda: v2("plain", "FP32", [65536, 0], inputs=1000),
    "empty rows of a handler": lambda: v2("tensors", "FP32", [65536, 0], inputs=1000),
    "empty rows of strings": lambda: v2("plain", "BYTES", [1, 65536, 0], inputs=1000),
    "many dimensions": lambda: v2("tensors", "UINT8", [-1] + [1] * 31, raw=bytes(SIZE)),
    "many dimensions of strings": lambda: v2("plain", "BYTES", [-1] + [1] * 31, item='""'),
    "rows of one byte": lambda: v2("plain", "UINT8", [-1, 1], raw=bytes(SIZE), inputs=2),
}
# Each gives a path, a body of about that size, and the status.
INVALID = {
    "rows": lambda size: ("/predictions/typed", filled("{}", '{"rows":[', "]}", size), 422),
    "rows in a union": lambda size: (
        "/predictions/typed",
        filled("{}", '{"either":{"rows":[', "]}}", size),
        422,
    ),
    "missing fields beside a list": lambda size: (
        "/predictions/typed",
        filled("{}", '{"rows":[{"z":[', "]}]}", size),
        422,
    ),
    "nested lists": lambda size: (
        "/predictions/typed",
        filled("[" * 100 + "]" * 100, '{"rows":[{"a":[', "]}]}", size),
        422,
    ),
    "a list for a union": lambda size: ("/predictions/typed", filled("{}", '{"scalar":[', "]}", size), 422),
    "keys in a union": lambda size: ("/predictions/typed", keys('{"either":{', "}}", size), 422),
    "keys below a long key": lambda size: (
        "/predictions/typed",
        keys('{"named":{"%s":{' % ("k" * (size // 2)), "}}}", size // 2),
        422,
    ),
    "keys of a row": lambda size: ("/predictions/typed", keys('{"rows":[{', "}]}", size), 422),
    "keys of a chat": lambda size: ("/v1/chat/completions", keys("{", "}", size), 400),
    "messages": lambda size: ("/v1/chat/completions", filled("{}", '{"messages":[', "]}", size), 400),
    "tools": lambda size: ("/v1/chat/completions", filled("{}", '{"tools":[', "]}", size), 400),
    "token ids": lambda size: ("/v1/completions", filled("-1", '{"prompt":[', "]}", size), 400),
    "biases": lambda size: ("/v1/completions", keys('{"prompt":"a","logit_bias":{', "}}", size), 400),
    "texts": lambda size: ("/embed", filled("{}", '{"inputs":[', "]}", size), 400),
    "keys of a registration": lambda size: ("/models", keys("{", "}", size), 400),
}


@pytest.fixture(scope="module")
def server():
    with GrpcServer({"isolation": "thread"}) as server:
        server.deploy("rows", ROWS)
        server.deploy("instances", ROWS, config={"envelope": "json"})
        server.deploy("tensors", ROWS, config={"envelope": "kservev2"})
        server.deploy("plain", "def predict(batch): return [0]")
        server.deploy("typed", TYPED)
        server.deploy("chat", "def predict(prompt: str): return prompt", config={"task": "text-generation"})
        # These start the threads and the imports, which are not a request's own cost.
        assert send(server, *v2("tensors", "FP32", [0])).is_success
        assert send(server, "/predictions/rows", b"a=" + b"b" * 2**17, FORM).is_success
        server.ask("rows")
        yield server


@pytest.fixture(autouse=True)
def capped(server):
    """The cap is set for each test, since every worker's thread keeps some of what it has freed."""
    process = psutil.Process(server.process.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + RESERVED, psutil.RLIM_INFINITY))


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


def reset_peak(server):
    """Start the peak again from what the server holds now, and return that."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    return peak_bytes(server)


def send(server, path, body, headers):
    return server.client.post(path, content=body, headers=headers)


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_costly_body_is_served_within_the_cap(server, name):
    before = reset_peak(server)
    response = send(server, *ACCEPTED[name]())
    assert response.status_code == 200, response.text
    assert peak_bytes(server) - before < RESIDENT


@pytest.mark.parametrize("name", REFUSED)
def test_a_shape_that_would_pass_the_cap_is_refused_by_name(server, name):
    response = send(server, *REFUSED[name]())
    assert response.status_code == 400 and "fewer rows or dimensions" in response.text


def growth_and_response(server, path, body):
    before = reset_peak(server)
    response = server.admin.post(path, content=body, headers=JSON)
    return peak_bytes(server) - before, response


@pytest.mark.parametrize("size", [200_000, pytest.param(2_000_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", INVALID)
def test_a_refusal_is_short_and_stays_within_the_cap(server, name, size):
    path, body, status = INVALID[name](size)
    growth, response = growth_and_response(server, path, body)
    assert response.status_code == status and len(response.content) < 8000, response.text[:500]
    assert growth < 100 * len(body) + 32 * 2**20


def test_a_result_with_many_mistakes_costs_no_more_than_one_with_few(server):
    row = dict.fromkeys("abcdefgh", 100_000)
    growth, response = growth_and_response(server, "/predictions/typed", json.dumps({"rows": [row]}))
    assert response.status_code >= 500 and growth < 32 * 2**20
    server.wait_log("does not fit the return annotation's Other (rows.0.a: missing)")


def test_grpc_has_the_same_limit_on_shapes(server):
    inputs = [{"name": f"x{n}", "datatype": "FP32", "shape": [65536, 0]} for n in range(1000)]
    request = schema.message_class("inference.ModelInferRequest")(model_name="plain", inputs=inputs)
    with pytest.raises(grpc.RpcError, match="fewer rows or dimensions"):
        server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(request.SerializeToString())
