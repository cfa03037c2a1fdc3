"""Real models of each kind, with no envelope: the stock client must get what calling the model gives."""

import io
import json
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import yaml

from tests.app.api.support import assert_same, batches_of, infer, post, tensor, together
from tests.support.faulty import error_of
from tests.support.server import ROOT

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)

EAGER = """
    import torch

    class Net(torch.nn.Module):
        def forward(self, a, b, scale=None):
            return {"difference": a - b, "more": (a.argmax(1), a * (1 if scale is None else scale))}
"""
OWN_STEPS = """
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def preprocess(self, rows):
            return super().preprocess([row["body"]["row"] for row in rows])

        def inference(self, data):
            parameters = self.context.get_request_header(0, "parameters") or {}
            return super().inference(data) * parameters.get("times", 1)

        def get_insights(self, data, raw, target):
            return data + target
"""


ONE_STEP = """
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def {step}(self, *given):
            return super().{step}(*given)
"""
SIGNATURE = {"tensorSignature": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]}}


@pytest.fixture(scope="module")
def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 4).requires_grad_(False)


@pytest.fixture(scope="module")
def files(linear):
    script, exported = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(linear), script)
        shapes = [{0: torch.export.Dim("batch")}]
        torch.export.save(torch.export.export(linear, (torch.tensor(X),), dynamic_shapes=shapes), exported)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[N, 3] x) => (float[N, 3] negative, int64[N] best) {
            negative = Neg(x)
            best = ArgMax<axis = 1, keepdims = 0>(x)
        }
    """)
    return {"m.pt": script.getvalue(), "m.pt2": exported.getvalue(), "m.onnx": model.SerializeToString()}


@pytest.fixture(scope="module")
def serve_file(serve, files):
    def serve_file(file, handler="base_handler", config=None, name=""):
        contents = {file: files[file], **({"handler.py": OWN_STEPS} if handler == "handler.py" else {})}
        return serve(
            f"{file}_{handler}{name}".replace(".", "_"),
            contents,
            SIGNATURE if handler == "handler.py" else config,
            handler=handler,
            serializedFile=file,
        )

    return serve_file


def close_to(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), expected)


@pytest.mark.parametrize(
    ("file", "handler"), [("m.pt", "base_handler"), ("m.pt", "handler.py"), ("m.pt2", "array_handler")]
)
def test_the_stock_client_gets_the_models_own_array(server, serve_file, linear, file, handler):
    result = infer(server, serve_file(file, handler), {"INPUT__0": X})
    assert_same(result.as_numpy("output_0"), linear(torch.tensor(X)).numpy())


def test_batched_requests_get_their_own_rows(server, serve_file, linear):
    model, arrays = serve_file("m.pt", config=batches_of(2), name="_pair"), [X, X[:1] + 5]
    responses = together(lambda array: post(server, model, tensor(array.tolist())), arrays)
    for array, response in zip(arrays, responses, strict=True):
        (output,) = response.json()["outputs"]
        close_to(np.array(output["data"], "float32").reshape(output["shape"]), linear(torch.tensor(array)))


def test_onnx_keeps_its_names_and_datatypes(server, serve_file):
    model = serve_file("m.onnx")
    result = infer(server, model, {"x": X})
    assert_same(result.as_numpy("negative"), -X)
    assert_same(result.as_numpy("best"), X.argmax(1))
    found = server.client.get(f"/v2/models/{model}").json()
    assert (found["platform"], found["inputs"]) == (
        "onnx_onnxv1",
        [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}],
    )
    assert found["outputs"][1] == {"name": "best", "datatype": "INT64", "shape": [-1]}


def test_an_exported_program_tells_its_shapes(server, serve_file):
    found = server.client.get(f"/v2/models/{serve_file('m.pt2', 'array_handler')}").json()
    assert found["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 3]}]
    assert found["outputs"] == [{"name": "output_0", "datatype": "FP32", "shape": [-1, 4]}]


def test_inputs_go_by_name_and_outputs_take_the_models_keys(server, serve):
    model = serve("eager", {"model.py": EAGER}, handler="base_handler", modelFile="model.py")
    result = infer(server, model, {"scale": np.array(2, "float32"), "b": X * 3, "a": X})
    assert_same(result.as_numpy("difference"), X - X * 3)
    assert_same(result.as_numpy("more_0"), X.argmax(1))
    assert_same(result.as_numpy("more_1"), X * 2)
    half = X.astype(ml_dtypes.bfloat16)
    assert_same(infer(server, model, {"a": half, "b": half}).as_numpy("more_1"), half)
    assert "inputs are a, b, scale" in error_of(post(server, model, tensor([[1]], name="a")), 400)


@pytest.mark.parametrize("wrong", [tensor([[1, 2]]), tensor([[1, 2, 3]], "FP64"), tensor(["a"], "BYTES")])
@pytest.mark.parametrize(("file", "handler"), [("m.pt", "base_handler"), ("m.pt2", "array_handler")])
def test_a_tensor_that_does_not_fit_is_the_clients_mistake(server, serve_file, file, handler, wrong):
    model = serve_file(file, handler)
    assert ".py" not in error_of(post(server, model, wrong), 400)
    assert server.describe(model)["failures"] == []


def test_a_handlers_own_format_parameters_and_explanations_work_on_the_same_routes(
    server, serve_file, linear
):
    model, expected = serve_file("m.pt", "handler.py"), linear(torch.tensor(X))
    close_to(server.client.post(f"/v2/models/{model}/infer", json={"row": X[0].tolist()}).json(), expected[0])
    close_to(infer(server, model, {"x": X}, parameters={"times": 2}).as_numpy("output_0"), expected * 2)
    response = post(server, model, tensor([[1, 2, 3]]), route="explain", parameters={"target": 10})
    assert response.json()["outputs"][0]["data"] == [11, 12, 13]


@pytest.mark.parametrize("step", ["preprocess", "postprocess", "handle"])
def test_raw_tensors_skip_no_step_unless_a_signature_is_declared(server, serve, files, step):
    model = serve(
        step, {"handler.py": ONE_STEP.format(step=step), "m.pt": files["m.pt"]}, serializedFile="m.pt"
    )
    for route in "infer", "explain":
        message = error_of(post(server, model, tensor(X.tolist()), route=route), 400)
        assert f"own {step}." in message and "declare tensorSignature" in message


def test_files_sent_as_bytes_go_through_the_whole_handler(server, serve):
    example = ROOT / "app/example"
    contents = {name: (example / name).read_bytes() for name in ("handler.py", "model.py", "weights.pt")}
    config = yaml.safe_load((example / "model-config.yaml").read_text())
    model = serve("digits", contents, config, serializedFile="weights.pt", modelFile="model.py")
    image = (ROOT / "examples/digit.png").read_bytes()
    answers = infer(server, model, {"image": np.array([image] * 2, object)}).as_numpy("output_0")
    digit = server.predict(model, content=image).json()["digit"]
    assert [json.loads(answer)["digit"] for answer in answers] == [digit] * 2
    blank = np.zeros((2, 1, 28, 28), "float32")  # The bundled model declares its tensors.
    assert infer(server, model, {"x": blank}).as_numpy("output_0").shape == (2, 10)
    assert "'second'" in error_of(server.predict(model, files={"data": image, "second": image}), 400)
