"""A typed handler behind KServe, the Open Inference Protocol, gRPC and a task's routes."""

import io

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http as triton
from PIL import Image

from tests.app.api.grpc.support import GrpcServer, failure, prediction
from tests.app.workflows.support import register, write_war
from tests.support.faulty import error_of

WORDS = """
    class In(BaseModel):
        text: str
        times: int = 1

    class Out(BaseModel):
        text: str
        length: int

    def predict(batch: list[In]) -> list[Out]:
        return [Out(text=item.text * item.times, length=len(batch)) for item in batch]
"""


@pytest.fixture(scope="module")
def server():
    with GrpcServer() as running:
        yield running


def tensor(name, datatype, data):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data}


def infer(server, post, *inputs, **more):
    return server.client.post(f"/v2/models/{post.name}/infer", json={"inputs": inputs, **more})


def outputs_of(reply):
    assert reply.status_code == 200, reply.text
    return {each["name"]: each["data"] for each in reply.json()["outputs"]}


def test_each_instance_of_kserves_is_an_item(server, typed):
    url = f"/v1/models/{typed(WORDS).name}:predict"
    reply = server.client.post(url, json={"instances": [{"text": "a"}, "b"], "parameters": {"times": 2}})
    assert reply.json() == {"predictions": [{"text": "aa", "length": 2}, {"text": "bb", "length": 2}]}
    assert error_of(server.client.post(url, json={"instances": ["a", {}]}), 422).startswith(
        "instance 1: text"
    )
    assert server.client.post(url, json={"text": "a"}).json() == {"text": "a", "length": 1}


def test_tensors_are_inputs_by_name_and_a_record_is_outputs_by_name(server, typed, isolation):
    post = typed(WORDS, isolation=isolation)
    reply = infer(server, post, tensor("text", "BYTES", ["a", "b"]), tensor("times", "INT32", [2]))
    assert outputs_of(reply) == {"text": ["aa", "bb"], "length": [2, 2]}
    reply = infer(server, post, tensor("text", "BYTES", ["a"]), parameters={"times": 3})
    assert outputs_of(reply) == {"text": ["aaa"], "length": [1]}
    assert error_of(infer(server, post, tensor("times", "INT32", [2])), 422) == "text: Field required"
    wrong = infer(server, post, tensor("text", "BYTES", ["a"]), tensor("x", "INT32", [2]))
    assert error_of(wrong, 422) == "The model has no input 'x'; it has text, times"
    metadata = server.client.get(f"/v2/models/{post.name}").json()
    ports = [(each["name"], each["datatype"]) for each in metadata["inputs"] + metadata["outputs"]]
    assert ports == [("text", "BYTES"), ("times", "INT64"), ("text", "BYTES"), ("length", "INT64")]


def test_tritons_client_sends_arrays_and_pictures(server, typed):
    post = typed("""
        import numpy as np

        async def predict(x: np.ndarray, image: Image):
            return {"y": x * image.width, "flipped": image.rotate(90, expand=True)}
    """)
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    x, image = triton.InferInput("x", [1, 2], "FP16"), triton.InferInput("image", [1], "BYTES")
    x.set_data_from_numpy(np.ones((1, 2), "f2"))
    image.set_data_from_numpy(np.array([file.getvalue()], object))
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result = client.infer(post.name, [x, image])
    assert (result.as_numpy("y").tolist(), result.as_numpy("y").dtype) == ([[3, 3]], "f2")
    assert Image.open(io.BytesIO(result.as_numpy("flipped")[0])).size == (2, 3)


def test_a_stream_is_joined_where_the_format_cannot_stream(server, typed):
    post = typed("def predict(text: str): yield from text")
    assert outputs_of(infer(server, post, tensor("any", "BYTES", ["abc"]))) == {"output_0": ["abc"]}
    assert "no explanations" in error_of(server.client.post(f"/explanations/{post.name}", json="a"), 501)


def test_grpcs_inputs_are_named_or_are_json_and_a_generator_streams(server, typed, isolation):
    name = typed(
        "def predict(text: str, times: int = 1): yield from [text] * times", isolation=isolation
    ).name
    assert server.ask(name, text="a", times=2) == server.ask(name, data='{"text": "a", "times": 2}') == b"aa"
    pieces = server.inference.StreamPredictions(prediction(name, data="a", times=2))
    assert [piece.prediction for piece in pieces if piece.prediction] == [b"a", b"a"]
    assert failure(server.ask, name, times=2) == ("INVALID_ARGUMENT", "text: Field required")


def test_tensors_come_over_grpc_too(server, typed):
    text = tritonclient.grpc.InferInput("text", [2], "BYTES")
    text.set_data_from_numpy(np.array([b"a", b"b"], object))
    with tritonclient.grpc.InferenceServerClient(server.target) as client:
        result = client.infer(typed(WORDS).name, [text], parameters={"times": 2})
    assert (result.as_numpy("text").tolist(), result.as_numpy("length").tolist()) == ([b"aa", b"bb"], [2, 2])


def test_a_workflows_functions_may_be_typed_and_take_their_parents_by_name(server):
    functions = """
        def loud(text: str): return text.upper()
        def count(text: str): return {"letters": len(text)}
        def report(loud: str, count: dict[str, int]): return [loud, count]
    """
    write_war(server.store / "flow.war", "dag: {loud: [count, report], count: [report]}", functions)
    register(server, "flow.war").raise_for_status()
    assert server.client.post("/wfpredict/flow", json={"text": "ab"}).json() == ["AB", {"letters": 2}]
