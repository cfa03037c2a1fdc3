"""The protocol itself, on models that need no torch."""

import gzip
import json

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.app.api.support import assert_same, batches_of, client_of, infer, post, tensor, together
from tests.support.faulty import error_of
from tests.support.server import Server, write_mar

SAME = "def predict(batch):\n    return batch"
SUM_AND_SIZE = """
    import numpy as np

    def predict(batch):
        return {"sum": batch.sum(axis=1), "size": np.full(len(batch), len(batch), np.int32)}
"""
READS_JSON = """
    def handle(data, context):
        if data is None:
            return None
        given = data[0]["body"]["inputs"][0]
        return [{"outputs": [{**given, "name": "y", "data": np.ravel(given["data"]).tolist()}]}]

    import numpy as np
"""
RUNNING_TOTAL = """
    totals = {}

    def handle(data, context):
        if data:
            key = context.get_sequence_id(0)
            totals[key] = totals.get(key, 0) + data[0]["data"][0]
            return [totals[key]]
"""
ASYNC_ECHO = """
    class Handler:
        async def handle(self, data, context):
            return [data[0]["body"]]
"""
NUMBERS = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float32",
    "float64",
]


def extremes(dtype):
    if dtype == "bool":
        return np.array([[True, False]] * 3)
    info = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    odd = [np.nan, -np.inf] if dtype.startswith("float") else [2, 3]
    return np.array([[info.min, info.max], [0, 1], odd], dtype)


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
def test_every_datatype_and_shape_comes_back_as_it_went(server, serve, binary):
    model, outputs = serve("same", SAME), [triton.InferRequestedOutput("output_0", binary)]
    others = [np.zeros((0, 3), "float32"), np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1)]
    for array in [*map(extremes, [*NUMBERS, "float16"]), *others]:
        if binary or np.isfinite(array).all():  # This client cannot write NaN as JSON.
            result = infer(server, model, {"x": array}, binary=binary, outputs=outputs)
            assert_same(result.as_numpy("output_0"), array)


def test_nan_and_the_infinities_come_back_as_null_in_json(server, serve):
    body = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [NaN, -Infinity]}]}'
    response = server.client.post(f"/v2/models/{serve('same', SAME)}/infer", content=body)
    assert b'"data":[null,null]' in response.content


def test_bytes_of_any_content_and_number_come_back(server, serve):
    array = np.array([[b"", b"\x00\xff"], ["é".encode(), b"end\x00"]], object)
    assert_same(infer(server, serve("same", SAME), {"x": array}).as_numpy("output_0"), array)


def test_a_plain_function_gets_bf16_widened(server, serve):
    array = np.array([[1.5, -2.25]], ml_dtypes.bfloat16)
    assert_same(
        infer(server, serve("same", SAME), {"x": array}).as_numpy("output_0"), array.astype("float32")
    )


def test_a_reply_names_its_model_and_request_and_has_only_the_outputs_asked_for(server, serve):
    model = serve("sum", SUM_AND_SIZE)
    response = post(server, model, tensor([[1, 2], [3, 4]]), id="r1", outputs=[{"name": "sum"}])
    expected = {
        "id": "r1",
        "model_name": model,
        "model_version": "1.0",
        "outputs": [tensor([3, 7], name="sum")],
    }
    assert response.json() == expected
    assert "it has sum, size" in error_of(post(server, model, tensor([[1]]), outputs=[{"name": "no"}]), 400)


def test_binary_and_json_outputs_can_be_mixed(server, serve):
    outputs = [triton.InferRequestedOutput("size", False), triton.InferRequestedOutput("sum")]
    result = infer(server, serve("sum", SUM_AND_SIZE), {"x": np.ones((2, 3), "float32")}, outputs=outputs)
    assert result.get_output("size")["data"] == [2, 2]
    assert "data" not in result.get_output("sum")
    assert_same(result.as_numpy("sum"), np.array([3, 3], "float32"))


def test_requests_of_one_layout_share_a_call_and_others_run_beside_them(server, serve):
    model = serve("sum_of_four", SUM_AND_SIZE, batches_of(4))
    inputs = [tensor([[1, 2]]), tensor([[3, 4], [5, 6]]), tensor([[1, 1, 1]]), tensor([[1]], shape=[9])]
    *good, bad = together(lambda each: post(server, model, each), inputs)
    found = [[output["data"] for output in response.json()["outputs"]] for response in good]
    assert found == [[[3], [3]], [[7, 11], [3, 3]], [[3], [1]]]
    assert bad.status_code == 400


def test_a_model_that_folds_its_batch_never_mixes_requests(server, serve):
    config = {"splitFailedBatches": True, **batches_of(2)}
    model = serve("total", "def predict(batch):\n    return batch.sum(axis=0, keepdims=True)", config)
    responses = together(lambda n: post(server, model, tensor([[n], [n]])), [1, 10])
    assert [response.json()["outputs"][0]["data"] for response in responses] == [[2], [20]]


def test_a_handler_that_reads_the_protocol_itself_gets_binary_requests_as_json(server, serve):
    array = np.arange(4, dtype="int32").reshape(2, 2)
    assert_same(infer(server, serve("reads", READS_JSON), {"x": array}).as_numpy("y"), array)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([], 'needs "inputs"'),
        ([5], 'an object with a "name"'),
        ([tensor([1])] * 2, "the same name"),
        ([tensor([1], name=str(n)) for n in range(1001)], "at most 1000"),
        ([tensor([1], "FLOAT")], "not one of BOOL"),
        ([tensor([1, 2], shape=[3])], "2 values, which do not fit the shape [3]"),
        ([tensor([1], shape=[1] * 33)], "at most 32"),
        ([tensor([], shape=[2**40, 0])], "it is empty"),
        ([tensor([1], shape=[-2])], "none negative"),
        ([tensor([1]) | {"data": [[1], [2, 3]]}], "uneven"),
        ([tensor([1]) | {"data": None}], 'needs "data"'),
        ([tensor([300], "UINT8")], "not UINT8"),
        ([tensor([1.5], "INT32")], "not INT32"),
        ([tensor(["a"])], "not FP32"),
        ([tensor([2], "BOOL")], "not BOOL"),
        ([tensor(["\ud800"], "BYTES")], "not BYTES"),
        ([tensor([1], parameters={"binary_data_size": 4})], "0 bytes of raw data are left"),
        ([tensor([1], parameters={"shared_memory_region": "r"})], "shared memory is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_tensor_is_a_400_that_names_the_fault(server, serve, inputs, cause):
    response = server.client.post(
        f"/v2/models/{serve('same', SAME)}/infer", content=json.dumps({"inputs": inputs})
    )
    assert cause in error_of(response, 400)
    assert cause in response.json()["error"]


@pytest.mark.parametrize(
    ("length", "raw", "cause"),
    [
        ("ten", 4, "must be a number"),
        ("9999", 4, "must be a number"),
        (None, 3, "3 bytes"),
        (None, 6, "2 bytes follow"),
    ],
)
def test_raw_data_of_the_wrong_length_is_a_400(server, serve, length, raw, cause):
    header = json.dumps({"inputs": [tensor([1], parameters={"binary_data_size": 4})]}).encode()
    response = server.client.post(
        f"/v2/models/{serve('same', SAME)}/infer",
        content=header + bytes(raw),
        headers={"Inference-Header-Content-Length": length or str(len(header))},
    )
    assert cause in error_of(response, 400)


@pytest.fixture(scope="module")
def same(server):
    server.deploy("same", SAME)
    return "same"


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_bodies_may_be_compressed_both_ways(server, same, coding):
    array = np.arange(1000).reshape(10, 100)
    options = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    assert_same(infer(server, same, {"x": array}, **options).as_numpy("output_0"), array)
    path, body = f"/v2/models/{same}/infer", {"inputs": [tensor([1])]}
    assert (
        server.client.post(path, json=body, headers={"accept-encoding": coding}).headers["content-encoding"]
        == coding
    )
    assert "content-encoding" not in server.client.post(path, json=body).headers


@pytest.mark.parametrize(
    ("coding", "body", "status"),
    [
        ("gzip", gzip.compress(bytes(10**7)), 413),
        ("gzip", gzip.compress(b"{}")[:-3], 400),
        ("deflate", b"{}", 400),
        ("br", b"{}", 415),
    ],
    ids=["too large", "cut short", "not compressed", "unknown"],
)
def test_a_compressed_body_is_held_to_the_limits(server, same, coding, body, status):
    response = server.client.post(
        f"/v2/models/{same}/infer", content=body, headers={"content-encoding": coding}
    )
    error_of(response, status)


def test_the_stock_client_reads_health_metadata_and_errors(server, same):
    server.deploy("same", SAME, {"initial_workers": 0}, version="2.0")
    with client_of(server) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        ready = [
            client.is_model_ready(*model) for model in [(same,), (same, "1.0"), (same, "2.0"), ("absent",)]
        ]
        assert ready == [True, True, False, False]
        expected = {
            "name": same,
            "versions": ["1.0", "2.0"],
            "platform": "python",
            "inputs": [],
            "outputs": [],
        }
        assert client.get_model_metadata(same, "1.0") == expected
    with pytest.raises(InferenceServerException, match="Model not found: absent"):
        infer(server, "absent", {"x": np.ones(1)})


def test_a_declared_signature_is_shown_and_enforced(server):
    ports = {
        "inputs": [{"name": "rows", "datatype": "FP32", "shape": [-1, 2]}],
        "outputs": [{"name": "same", "datatype": "FP32", "shape": [-1, 2]}],
    }
    server.deploy("declared", SAME, config={"tensorSignature": ports})
    assert server.client.get("/v2/models/declared").json().items() >= ports.items()
    assert post(server, "declared", tensor([[1, 2]])).json()["outputs"] == [
        tensor([[1, 2]], name="same") | {"data": [1, 2]}
    ]
    assert "must be FP32, not INT8" in error_of(post(server, "declared", tensor([[1, 2]], "INT8")), 400)
    assert "[-1, 2], not [1, 3]" in error_of(post(server, "declared", tensor([[1, 2, 3]])), 400)


def test_tritons_sequence_parameters_keep_state_and_end_the_sequence(server):
    server.deploy("running", RUNNING_TOTAL, config={"sequenceBatching": True, "envelope": "kservev2"})
    assert server.client.get("/v2/models/running").status_code == 200
    steps = [(7, True, False), (7, False, True), ("next", True, False)]  # There is room for one sequence.
    results = [
        infer(
            server, "running", {"x": np.array([5])}, sequence_id=key, sequence_start=start, sequence_end=end
        )
        for key, start, end in steps
    ]
    assert [result.as_numpy("x").item() for result in results] == [5, 10, 5]


def test_an_async_handler_gets_the_body_as_it_came(server):
    server.deploy("overlaps", ASYNC_ECHO, config={"asyncCommunication": True})
    for path in "/v1/models/overlaps:predict", "/v2/models/overlaps/infer":
        assert server.client.post(path, json={"any": 1}).json() == {"any": 1}
    assert server.client.get("/v2/models/overlaps").json()["inputs"] == []


@pytest.mark.parametrize("split", [True, False])
def test_a_joined_call_that_fails_is_repeated_only_if_batches_may_be_split(server, split):
    source = "def predict(batch):\n    assert len(batch) == 1\n    return batch"
    server.deploy(f"lone{split}", source, config={"splitFailedBatches": split, **batches_of(2)})
    for response in together(lambda n: post(server, f"lone{split}", tensor([[n]])), [1, 2]):
        assert response.status_code == 200 if split else "AssertionError" in error_of(response, 503)


def test_a_malformed_signature_fails_the_load_and_says_why(server):
    write_mar(server.store / "unclear.mar", SAME, config={"tensorSignature": {"inputs": [{"name": "x"}]}})
    assert "tensorSignature in model-config.yaml" in server.register("unclear.mar", initial_workers=1).text


def test_the_server_is_not_ready_while_a_start_up_model_has_failed():
    server = Server({"models": [{"url": "broken.mar"}]})
    write_mar(server.store / "broken.mar", "raise OSError('no weights')")
    with server, client_of(server) as client:
        assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("broken")) == (
            True,
            False,
            False,
        )
