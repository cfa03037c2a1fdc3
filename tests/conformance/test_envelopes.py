"""What hosting platforms rely on: request envelopes, their routes, per-model requirements.

`service_envelope` applies to a whole server, so each class starts its own.
"""

import base64
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.harness import Server, write_mar

# Answers each row with the row itself, so the response shows what the envelope passed on.
MIRROR = """
    def show(value):
        if isinstance(value, (bytes, bytearray)):
            return "bytes:" + value.decode()
        return {k: show(v) for k, v in value.items()} if isinstance(value, dict) else value

    def handle(data, context):
        return data and [show(row) for row in data]
"""

EXPLAINER = """
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def initialize(self, context):
            pass

        def preprocess(self, rows):
            return [row.get("data") or row.get("body") for row in rows]

        def inference(self, inputs):
            return [{"saw": item} for item in inputs]

        def postprocess(self, outputs):
            return outputs

        def get_insights(self, preprocessed, raw, target):
            return [{"why": item, "target": target} for item in preprocessed]
"""

DOUBLER = """
    def double(value):
        return [double(item) for item in value] if isinstance(value, list) else value * 2

    def handle(data, context):
        return data and [double(tensor["data"]) for tensor in data]
"""


def single_port_server(properties=None, **options):
    """Inference and management on one port, as in the SageMaker and KServe images."""
    server = Server(properties, **options)
    server.properties["management_address"] = server.url("inference")
    server.management.base_url = server.url("inference")
    return server


def serving(server, handler):
    """Yield `server` with `handler` loaded at startup as the model "m"."""
    write_mar(server.store / "m.mar", {"handler.py": handler})
    server.args += ["--models", "m.mar"]
    with server:
        server.wait_ready("m")
        yield server


class TestNoEnvelope:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        yield from serving(single_port_server(), EXPLAINER)

    def test_invocations_goes_to_the_only_startup_model(self, server):
        assert server.inference.post("/invocations", json=[1, 2]).json() == {"saw": [1, 2]}

    def test_multi_model_routes_name_the_model(self, server):
        for path in ("/models/{}/invoke", "/invocations?model_name={}"):
            assert server.inference.post(path.format("m"), json=[3]).json() == {"saw": [3]}
            assert server.inference.post(path.format("absent"), json=[3]).status_code == 404

    def test_explanations_calls_get_insights(self, server):
        assert server.inference.post("/explanations/m", json=[4]).json() == {"why": [4], "target": 0}
        assert server.predict("m", json=[4]).json() == {"saw": [4]}

    def test_kserve_routes_pass_the_body_through(self, server):
        body = {"instances": [1], "inputs": []}
        for path in ("/v1/models/m:predict", "/v2/models/m/infer"):
            assert server.inference.post(path, json=body).json() == {"saw": body}


class TestBodyEnvelope:
    def test_rows_are_the_bare_payloads(self):
        with Server({"service_envelope": "body"}) as server:
            server.deploy("m", MIRROR)
            assert server.predict("m", json={"a": 1}).json() == {"a": 1}
            assert server.predict("m", content=b"raw").text == "bytes:raw"
            assert server.predict("m", data={"data": "field"}).text == "bytes:field"


class TestJsonEnvelope:
    """The shape Vertex AI sends and expects."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        yield from serving(Server({"service_envelope": "json"}), MIRROR)

    def test_instances_become_rows_and_rows_become_predictions(self, server):
        response = server.predict("m", json={"instances": [[1, 2], [3]], "parameters": {"k": 1}})
        assert response.json() == {"predictions": [[1, 2], [3]]}

    def test_b64_objects_reach_the_handler_as_bytes(self, server):
        blob = {"b64": base64.b64encode(b"png").decode()}
        response = server.predict("m", json={"instances": [blob, {"data": blob, "n": 1}]})
        assert response.json() == {"predictions": ["bytes:png", {"data": "bytes:png", "n": 1}]}

    def test_a_batch_is_split_back_by_request(self, server):
        server.deploy("pair", MIRROR, config={"batchSize": 2, "maxBatchDelay": 10_000})
        bodies = [{"instances": [1, 2, 3]}, {"instances": [4]}]
        with ThreadPoolExecutor(2) as pool:
            answers = list(pool.map(lambda body: server.predict("pair", json=body).json(), bodies))
        assert answers == [{"predictions": [1, 2, 3]}, {"predictions": [4]}]


class TestKServeV1:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        """KServe picks the envelope with an environment variable."""
        options = {"env": {"TS_SERVICE_ENVELOPE": "kserve"}}
        yield from serving(single_port_server({"enable_envvars_config": True}, **options), EXPLAINER)

    def test_predict(self, server):
        assert server.inference.get("/v1/models/m").json() == {"name": "m", "ready": True}
        expected = {"predictions": [{"saw": "a"}, {"saw": "b"}]}
        body = {"instances": [{"data": "a"}, {"data": "b"}]}
        assert server.inference.post("/v1/models/m:predict", json=body).json() == expected
        untyped = b'{"instances": [{"data": "a"}, {"data": "b"}]}'
        assert server.predict("m", content=untyped).json() == expected

    def test_explain(self, server):
        for path in ("/v1/models/m:explain", "/explanations/m"):
            response = server.inference.post(path, json={"instances": [{"data": "a", "target": 7}]})
            assert response.json() == {"explanations": [{"why": "a", "target": 7}]}


class TestKServeV2:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        properties = {"service_envelope": "kservev2", "ts_open_inference_protocol": True}
        yield from serving(Server(properties), DOUBLER)

    def test_infer_returns_one_tensor_per_input(self, server):
        inputs = [
            {"name": "a", "datatype": "INT64", "shape": [3], "data": [1, 2, 3]},
            {"name": "b", "datatype": "BYTES", "shape": [1], "data": ["hi"]},
        ]
        response = server.inference.post("/v2/models/m/infer", json={"id": "r1", "inputs": inputs})
        answer = response.json()
        assert (answer["id"], answer["model_name"], answer["model_version"]) == ("r1", "m", "1.0")
        assert answer["outputs"] == [
            {"name": "a", "datatype": "INT64", "shape": [3], "data": [2, 4, 6]},
            {"name": "b", "datatype": "BYTES", "shape": [1], "data": ["hihi"]},
        ]

    def test_handler_gets_data_nested_to_its_shape(self, server):
        server.deploy("rows", "def handle(data, context): return data and [repr(data[0]['data'])]")
        inputs = [{"name": "a", "datatype": "FP32", "shape": [2, 2], "data": [0.5, 1.5, 2.5, 3.5]}]
        answer = server.inference.post("/v2/models/rows/infer", json={"inputs": inputs}).json()
        assert answer["outputs"][0]["data"] == ["[[0.5, 1.5], [2.5, 3.5]]"]

    def test_health_and_server_metadata(self, server):
        assert server.inference.get("/v2/health/live").json()["live"] is True
        assert server.inference.get("/v2/health/ready").json()["ready"] is True
        assert {"name", "version"} <= server.inference.get("/v2").json().keys()


def wheel(name: str) -> bytes:
    """A one-module wheel, so that installing it needs no package index."""
    info = f"{name}-1.0.dist-info"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(f"{name}.py", "WORD = 'installed'\n")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return buffer.getvalue()


class TestRequirements:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        offline = {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "UV_OFFLINE": "1"}
        with Server({"install_py_dep_per_model": True}, env=offline) as server:
            yield server

    @pytest.mark.parametrize("name", ["plain", "venv"])
    def test_a_model_gets_its_own_requirements_and_no_others(self, server, name):
        files = {
            f"dep_{name}-1.0-py3-none-any.whl": wheel(f"dep_{name}"),
            "requirements.txt": f"./dep_{name}-1.0-py3-none-any.whl\n",
            "handler.py": """
                from importlib.util import find_spec

                def handle(data, context):
                    return data and [[n for n in ("dep_plain", "dep_venv") if find_spec(n)]]
            """,
        }
        config = {"useVenv": name == "venv"}
        server.deploy(name, files, config=config, requirementsFile="requirements.txt")
        assert server.predict(name).json() == [f"dep_{name}"]
