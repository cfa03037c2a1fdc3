"""Each extra's typical model, from local files. Only `test_no_network.py` runs this, in its own network."""

import http.server
import io
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from PIL import Image

from tests.app.api.grpc.support import HANDLER, GrpcServer
from tests.app.cli.commands import relight
from tests.support.isolation import require_isolation
from tests.support.server import ECHO, ROOT, Server
from tests.workers.hub import tiny

pytestmark = pytest.mark.timeout(800)

CALLS_OUT = """
    import socket, grpc

    def predict(target: str):
        with grpc.insecure_channel(target) as channel:
            grpc.channel_ready_future(channel).result(60)
        try:
            return socket.getaddrinfo("control.invalid", 80)
        except socket.gaierror:
            return "no such name"
"""


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    require_isolation(monkeypatch)


def answer(response):
    assert response.status_code == 200, response.text
    return response.json()


def picture():
    Image.new("RGB", (40, 40), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_vision_safetensors_explanations_onnx_and_grpc(isolation):
    weights = import_module("tests.workers.compat.vision_models").Classifier().state_dict()
    vision = {
        "model.py": (ROOT / "tests/workers/compat/vision_models.py").read_bytes(),
        "w.safetensors": import_module("safetensors.torch").save(weights),
    }
    source = '<ir_version: 8, opset_import: ["": 17]> net (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }'
    graph = {"m.onnx": import_module("onnx.parser").parse_model(source).SerializeToString()}
    with GrpcServer({"isolation": isolation}) as server:
        parts = {"modelFile": "model.py", "serializedFile": "w.safetensors"}
        server.deploy("vision", vision, handler="image_classifier", config="modelClass: Classifier", **parts)
        server.deploy("onnx", graph, handler="array_handler", serializedFile="m.onnx")
        server.deploy("m", HANDLER)
        assert len(answer(server.predict("vision", content=picture()))) == 5
        assert len(answer(server.client.post("/explanations/vision", content=picture()))) == 3
        assert answer(server.predict("onnx", json=[[1, 2]])) == [[-1, -2]]
        assert server.ask(echo="over gRPC") == b"over gRPC"
        for page in "/docs", "/openapi.json", "/console", "/metrics":
            assert server.admin.get(page, follow_redirects=True).status_code == 200
        if isolation == "thread":
            assert relight("check", "onnx.mar", cwd=server.store).returncode == 0


def test_hub_models(tmp_path):
    tiny.save(tmp_path / "classify", "BertForSequenceClassification")
    tiny.save(tmp_path / "generate", "LlamaForCausalLM", eos_token_id=None)
    modules = import_module("sentence_transformers.sentence_transformer.modules")
    steps = [modules.Transformer(tiny.save(tmp_path / "bert")), modules.Pooling(16)]
    import_module("sentence_transformers").SentenceTransformer(modules=steps).save(
        str(tmp_path / "embed"), create_model_card=False
    )
    timm = import_module("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "timm", safe_serialization=True)
    config = json.loads((tmp_path / "timm/config.json").read_text())
    config.pop("model_args", None)  # They repeat num_classes, which transformers then passes twice.
    (tmp_path / "timm/config.json").write_text(json.dumps(config))
    names = ["classify", "embed", "timm", "generate"]
    models = [{"url": tmp_path / name, "min_workers": 1} for name in names]
    models[-1]["config"] = {"hub": {"dtype": "bfloat16"}}
    with Server({"models": models, "default_startup_timeout": 600}) as server:
        for name in names:
            assert server.admin.put(f"/models/{name}?synchronous=true", timeout=600).is_success, server.log
        assert "LABEL_0" in str(answer(server.predict("classify", json={"inputs": "a"})))
        embedded = answer(server.client.post("/v1/embeddings", json={"model": "embed", "input": "a"}))
        assert len(embedded["data"][0]["embedding"]) == 16
        assert len(answer(server.predict("timm", content=picture()))) == 5
        request = {"model": "generate", "prompt": "a", "max_tokens": 3}
        assert answer(server.client.post("/v1/completions", json=request))["usage"]["completion_tokens"] == 3


def test_an_install_of_requirements_that_are_met():
    with Server({"install_py_dep_per_model": True}) as server:
        server.deploy("m", {"handler.py": ECHO, "r.txt": "numpy"}, requirementsFile="r.txt")
        assert answer(server.predict("m", json=[1])) == [1]


def test_tracing_to_receivers_on_loopback():
    received = set()

    class OverHttp(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            received.add("http/protobuf")
            self.send_response(200)
            self.end_headers()

    class OverGrpc(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.add("grpc")
            return otlp.ExportTraceServiceResponse()

    listener = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(OverGrpc(), listener)
    with http.server.HTTPServer(("127.0.0.1", 0), OverHttp) as web:
        ports = {"http/protobuf": web.server_port, "grpc": listener.add_insecure_port("127.0.0.1:0")}
        threading.Thread(target=web.serve_forever, daemon=True).start()
        listener.start()
        for protocol, port in ports.items():
            env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://localhost:{port}"}
            with Server(env=env | {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol}) as server:
                server.deploy("m", ECHO)
                assert answer(server.predict("m", json=[1])) == [1]
        web.shutdown()
        listener.stop(None)
    assert received == ports.keys()


def test_control():
    """The address is one that is kept for documentation. Here it is our own, and we listen on it."""
    subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    listener = grpc.server(ThreadPoolExecutor(1))
    listener.add_insecure_port("192.0.2.1:50051")
    listener.start()
    with Server() as server:
        server.deploy("m", CALLS_OUT, config={"isolation": "process"})
        assert server.predict("m", json={"target": "ipv4:192.0.2.1:50051"}).text == "no such name"
    listener.stop(None)
