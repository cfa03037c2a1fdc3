"""The five files of a `torchserve --foreground`, read with the patterns that log shippers use."""

import re

import grpc
import pytest

from tests.conformance.harness import Server, wait_for
from tests.support.server import at_noon

HANDLER = """
    def handle(data, context):
        if data:
            print("from the handler", flush=True)
            context.metrics.add_time("DecodeTime", 5, None, "ms")
            return [1 / int(data[0]["body"])]
"""
TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{3}"
HOST = r"\|#hostname:[^,]+,"


@pytest.fixture(scope="module")
def server():
    with Server({"disable_system_metrics": False}, env=at_noon()) as server:
        server.deploy("m", HANDLER)
        assert server.predict("m", content=b"1", params={"signature": "secret"}).is_success
        assert server.predict("m", content=b"0").status_code == 503
        with grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc_inference']}") as channel:
            channel.unary_unary("/org.pytorch.serve.grpc.inference.InferenceAPIsService/Ping")(b"")
        yield server


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("access_log", r'- /127\.0\.0\.1:\d+ "POST /predictions/m HTTP/1\.1" 200 \d+'),
        ("access_log", r'- /127\.0\.0\.1:\d+ "gRPC \S+/Ping HTTP/2\.0" 200 \d+'),
        ("ts_log", r"\[INFO \] W-9000-m_1\.0-stdout MODEL_LOG - from the handler"),
        ("ts_log", r"\[ERROR\] W-9000-m_1\.0 \S+ - Prediction failed: ZeroDivisionError.*"),
        ("model_log", r"\[INFO \] W-9000-m_1\.0-stdout MODEL_LOG - from the handler"),
        ("model_log", r"\[ERROR\] W-9000-m_1\.0 MODEL_LOG - .*\n    Traceback.*"),
        ("ts_metrics", rf"- Requests2XX\.Count:1\.0\|#Level:Host{HOST}timestamp:\d+"),
        ("ts_metrics", rf"- CPUUtilization\.Percent:[\d.]+\|#Level:Host{HOST}timestamp:\d+"),
        ("ts_metrics", r"- ts_inference_requests_total\.Count:1\.0\|#model_name:m,model_version:default\|.*"),
        (
            "model_metrics",
            rf"- DecodeTime\.Milliseconds:5\.0\|#ModelName:m,Level:Model{HOST}requestID:\S+,timestamp:\d+",
        ),
        ("model_metrics", r"- PredictionTime\.ms:[\d.]+\|#ModelName:m,Level:Model\|.*"),
    ],
)
def test_each_file_has_torchserves_lines(server, file, line):
    path, pattern = server.home / f"logs/{file}.log", re.compile(f"^{TIME} {line}$", re.MULTILINE)
    wait_for(lambda: path.exists() and pattern.search(path.read_text()), f"{line} in {path}", 20)
    assert "secret" not in path.read_text()


def test_an_archive_is_unpacked_where_torchserves_users_look(server):
    assert list(server.tmp.glob("models/*/handler.py"))
