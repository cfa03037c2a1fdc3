"""The Open Inference Protocol, through the stock tritonclient."""

import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.app.api.grpc.support import NO_PROXY, failure
from tests.support.server import TIMEOUT_S, write_mar

SAME = "def predict(batch): return batch"

# Its rows are TorchServe's for kservev2: a dict for each input. Each input's name is an order.
ROWS = """
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    totals = {}

    def handle(data, context):
        return data and [answer(row["name"], row["data"], index, context) for index, row in enumerate(data)]

    def answer(order, value, index, context):
        if order == "pieces":
            for piece in value.split():
                send_intermediate_predict_response([piece], context.request_ids, "", 200, context)
        if order == "refuse":
            raise PredictionException(value, 400)
        if order == "status":
            context.set_response_status(int(value), "", index)
        if order == "header":
            return context.get_request_header(index, value)
        if order == "add":
            sequence = context.get_sequence_id(index)
            totals[sequence] = totals.get(sequence, 0) + int(value)
            return f"{sequence}={totals[sequence]}"
        return "done"
"""


@pytest.fixture(scope="module")
def client(server):
    server.deploy("same", SAME, config={"batchSize": 8, "maxBatchDelay": 5})
    server.deploy("rows", ROWS, config={"envelope": "kservev2"})
    with triton.InferenceServerClient(server.target, channel_args=NO_PROXY) as client:
        yield client


@pytest.fixture
def stream(client):
    """What arrives on the client's stream: a result, or an error."""
    arrived = queue.SimpleQueue()
    client.start_stream(lambda result, error: arrived.put(error or result), stream_timeout=TIMEOUT_S)
    yield lambda: arrived.get(timeout=TIMEOUT_S)
    client.stop_stream(cancel_requests=True)


def inputs(**arrays):
    found = {name: np.array([x.encode()], object) if isinstance(x, str) else x for name, x in arrays.items()}
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in found.items()
    ]


def text(result):
    (output,) = result.get_response().outputs
    return result.as_numpy(output.name).item().decode()


def refusal(call, *args, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*args, **options)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def infer(server, **fields):
    """As a generated client does it, with no help from tritonclient."""
    request = service_pb2.ModelInferRequest(model_name="same", **fields)
    return service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelInfer(request, timeout=TIMEOUT_S)


def test_health_and_server_metadata(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata(as_json=True) == server.client.get("/v2").json()


def test_a_model_is_ready_only_with_a_worker(server, client):
    write_mar(server.store / "idle.mar", SAME)
    server.register("idle.mar", initial_workers=0).raise_for_status()
    asked = [("same", ""), ("same", "1.0"), ("same", "9"), ("idle", ""), ("absent", "")]
    assert [client.is_model_ready(*each) for each in asked] == [True, True, False, False, False]


def test_model_metadata_gives_the_declared_tensors_and_they_are_enforced(server, client):
    ports = {key: [{"name": key[0], "datatype": "FP32", "shape": [-1, 2]}] for key in ("inputs", "outputs")}
    server.deploy("declared", SAME, config={"tensorSignature": ports})
    found = client.get_model_metadata("declared")
    assert (found.name, found.versions) == ("declared", ["1.0"])
    assert [(port.name, port.datatype, port.shape) for port in (*found.inputs, *found.outputs)] == [
        ("i", "FP32", [-1, 2]),
        ("o", "FP32", [-1, 2]),
    ]
    code, message = refusal(client.infer, "declared", inputs(i=np.ones((1, 2), "int8")))
    assert code == "INVALID_ARGUMENT" and "must be FP32" in message
    assert refusal(client.get_model_metadata, "absent")[0] == "NOT_FOUND"


@pytest.mark.parametrize("dtype", ["bool", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_every_datatype_keeps_its_shape_and_bits(client, dtype):
    array = (np.arange(12).reshape(2, 3, 2) / 3).astype(dtype)
    back = client.infer("same", inputs(x=array)).as_numpy("output_0")
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_bytes_need_not_be_text(client):
    array = np.array([[b"\xff\x00", b""], ["é".encode(), b"x" * 70_000]], object)
    assert client.infer("same", inputs(x=array)).as_numpy("output_0").tolist() == array.tolist()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_torch_model_gives_the_array_that_calling_it_gives(server, client, tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).eval()
    x = torch.rand(5, 4)
    torch.jit.trace(model, x).save(tmp_path / "model.pt")
    files = {"model.pt": (tmp_path / "model.pt").read_bytes()}
    server.deploy("linear", files, handler="base_handler", serializedFile="model.pt")
    back = client.infer("linear", inputs(x=x.numpy())).as_numpy("output_0")
    assert back.dtype == np.float32
    np.testing.assert_allclose(back, model(x).detach().numpy(), atol=1e-6)
    code, message = refusal(client.infer, "linear", inputs(x=np.ones((1, 7), "f4")))
    assert code == "INVALID_ARGUMENT" and "do not fit the model" in message


def test_outputs_are_chosen_by_name_and_the_reply_says_whose_it_is(server, client):
    server.deploy("two", "def predict(batch): return [{'up': x + 1, 'down': x - 1} for x in batch]")
    x = inputs(x=np.zeros((2, 2), "int32"))
    result = client.infer("two", x, outputs=[triton.InferRequestedOutput("down")], request_id="r1")
    response = result.get_response()
    assert (response.id, response.model_name, response.model_version) == ("r1", "two", "1.0")
    assert [output.name for output in response.outputs] == ["down"]
    assert result.as_numpy("down").tolist() == [[-1, -1], [-1, -1]]
    code, message = refusal(client.infer, "two", x, outputs=[triton.InferRequestedOutput("left")])
    assert code == "INVALID_ARGUMENT" and "up, down" in message


def test_requests_that_share_a_batch_get_their_own_rows(client, stream):
    for number in range(40):
        array = np.full((1 + number % 3, 2), number)
        client.async_stream_infer("same", inputs(x=array), request_id=str(number))
    found = {int(each.get_response().id): each.as_numpy("output_0") for each in (stream() for _ in range(40))}
    assert [found[n].tolist() for n in range(40)] == [[[n, n]] * (1 + n % 3) for n in range(40)]


def test_parameters_and_metadata_reach_the_handler(client):
    given = {"on": True, "count": -3, "rate": 0.5, "mode": "é"}
    assert (
        given.items()
        <= json.loads(text(client.infer("rows", inputs(header="parameters"), parameters=given))).items()
    )
    assert text(client.infer("rows", inputs(header="X-Tenant"), headers={"x-tenant": "north"})) == "north"


def test_a_compressed_request_is_limited_by_its_full_size(client):
    small, large = (inputs(x=np.zeros((1, size), "uint8")) for size in (1000, 6_000_000))
    assert client.infer("same", small, compression_algorithm="gzip").as_numpy("output_0").shape == (1, 1000)
    assert refusal(client.infer, "same", large, compression_algorithm="gzip")[0] == "RESOURCE_EXHAUSTED"


def test_a_status_set_by_the_handler_fails_the_call(client):
    assert refusal(client.infer, "rows", inputs(status="403"))[0] == "PERMISSION_DENIED"


def test_a_streaming_handler_needs_the_streaming_call(client, stream):
    code, message = refusal(client.infer, "rows", inputs(pieces="a b"))
    assert code == "INVALID_ARGUMENT" and "ModelStreamInfer" in message
    client.async_stream_infer("rows", inputs(pieces="a b"), request_id="r")
    results = [stream() for _ in range(3)]
    assert [text(result) for result in results] == ["a", "b", "done"]
    responses = [result.get_response() for result in results]
    assert [each.parameters["triton_final_response"].bool_param for each in responses] == [False, False, True]
    assert {each.id for each in responses} == {"r"}


def test_a_failed_request_leaves_the_stream_open(client, stream):
    client.async_stream_infer("rows", inputs(refuse="not today"))
    assert stream().message() == "not today"
    client.async_stream_infer("rows", inputs(other="x"))
    assert text(stream()) == "done"


def test_sequences_on_one_stream_keep_their_order_and_state(server, client, stream):
    config = {"sequenceBatching": True, "maxNumSequence": 2, "sequenceMaxIdleMSec": 600_000}
    server.deploy("adder", ROWS, {"initial_workers": 2}, config={"envelope": "kservev2", **config})
    for step in range(5):
        for sequence, amount in (7, "1"), ("tens", "10"):
            flags = {"sequence_start": step == 0, "sequence_end": step == 4}
            client.async_stream_infer("adder", inputs(add=amount), sequence_id=sequence, **flags)
    answers = sorted((text(stream()) for _ in range(10)), key=lambda answer: answer.partition("=")[0])
    assert answers == [f"7={n}" for n in range(1, 6)] + [f"tens={n}0" for n in range(1, 6)]
    assert (
        text(client.infer("adder", inputs(add="3"), sequence_id="in a freed place")) == "in a freed place=3"
    )


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"outputs": [{"name": "y", "datatype": "INT8", "shape": [2], "data": inputs[0]["data"]}]}', [1, 2]),
        ('"no outputs"', [b"no outputs"]),
        ("b'{\"outputs\": 3}'", [b'{"outputs": 3}']),
    ],
)
def test_a_handler_that_reads_the_json_itself_works(server, client, reply, expected):
    source = f"""
        def handle(data, context):
            inputs = data and data[0]["body"]["inputs"]
            return data and [{reply}]
    """
    server.deploy("own", source)
    result = client.infer("own", inputs(x=np.array([1, 2])))
    server.admin.delete("/models/own")
    assert result.as_numpy(result.get_response().outputs[0].name).tolist() == expected


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("FP32", "fp32_contents", [0.5, float("inf")]),
        ("BYTES", "bytes_contents", [b"\xff", b""]),
    ],
)
def test_typed_contents_are_answered_with_typed_contents(server, client, datatype, field, values):
    tensor = {"name": "x", "datatype": datatype, "shape": [2], "contents": {field: values}}
    response = infer(server, inputs=[tensor])
    (output,) = response.outputs
    assert (output.datatype, output.shape, getattr(output.contents, field)) == (datatype, [2], values)
    assert not response.raw_output_contents


@pytest.mark.parametrize(
    ("changes", "raw", "cause"),
    [
        ({}, [b"abc"], "3 values"),
        ({}, [b"ab", b"cd"], "one entry for each input"),
        ({"contents": {"int_contents": [1, 2]}}, [b"ab"], "no input any contents"),
        ({"contents": {"int_contents": [1, 200]}}, [], "not INT8"),
        ({"contents": {"fp32_contents": [1, 2]}}, [], "belong in int_contents"),
        ({"datatype": "FP16"}, [], "raw_input_contents"),
        ({"datatype": "FLOAT"}, [b"ab"], "FLOAT"),
        ({"datatype": "BYTES"}, [b"\xff\xff\xff\xff"], "shorter than its length"),
        ({"shape": [2**62, 2**62]}, [b"ab"], "do not fit the shape"),
        ({"parameters": {"shared_memory_region": {"string_param": "r"}}}, [], "Shared memory"),
    ],
)
def test_a_malformed_tensor_is_named(server, client, changes, raw, cause):
    tensor = {"name": "x", "datatype": "INT8", "shape": [2], **changes}
    code, details = failure(infer, server, inputs=[tensor], raw_input_contents=raw)
    assert code == "INVALID_ARGUMENT" and cause in details


def test_a_request_needs_an_input(server, client):
    assert failure(infer, server)[0] == "INVALID_ARGUMENT"


def test_the_service_also_answers_under_torchserves_package_name(server):
    method = server.channel.unary_unary(
        "/org.pytorch.serve.grpc.openinference.GRPCInferenceService/ServerLive"
    )
    assert service_pb2.ServerLiveResponse.FromString(method(b"", timeout=TIMEOUT_S)).live
