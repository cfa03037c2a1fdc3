import httpx
import pytest

from tests.support.faulty import error_of
from tests.support.server import KEY, Server, free_port, write_mar

WHO = """
    def handle(data, context):
        version = context.manifest["model"]["modelVersion"]
        explain = context.get_request_header(0, "explain")
        return data and [[context.model_name, version, explain, sorted(row)] for row in data]
"""
DOUBLE = "def predict(batch):\n    return [item * 2 for item in batch]"


@pytest.fixture(scope="module")
def server():
    server = Server({"models": [{"url": "m.mar", "batch_size": 3, "max_batch_delay_ms": 0}]})
    write_mar(server.store / "m.mar", WHO)
    with server:
        server.deploy("m", WHO, version="2.0", params={"initial_workers": 1})
        server.deploy("other", WHO)
        yield server


@pytest.mark.parametrize(
    ("path", "name", "version", "explain"),
    [
        ("/invocations", "m", "1.0", "False"),
        ("/invocations?model_name=other", "other", "1.0", "False"),
        ("/models/other/invoke", "other", "1.0", "False"),
        ("/m/predict", "m", "1.0", "False"),
        ("/m/2.0/predict", "m", "2.0", "False"),
        ("/explanations/m", "m", "1.0", "True"),
        ("/explanations/m/2.0", "m", "2.0", "True"),
        ("/v1/models/m:predict", "m", "1.0", "False"),
        ("/v1/models/m:explain", "m", "1.0", "True"),
        ("/v2/models/m/infer", "m", "1.0", "False"),
        ("/v2/models/m/versions/2.0/infer", "m", "2.0", "False"),
        ("/v2/models/m/versions/2.0/explain", "m", "2.0", "True"),
    ],
)
@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_each_route_reaches_its_model(server, method, path, name, version, explain):
    assert server.client.request(method, path, json=[1]).json()[:3] == [name, version, explain]


@pytest.mark.parametrize(
    "path", ["/absent/predict", "/m/9/predict", "/v1/models/absent:predict", "/v2/models/m/versions/9/infer"]
)
def test_an_unknown_model_is_a_404(server, path):
    assert server.client.post(path).json()["type"].startswith("Model")
    error_of(server.client.post(path), 404)


def test_the_legacy_routes_hide_no_other(server):
    server.deploy("predict", WHO)
    try:
        assert server.client.get("/models/predict").json()[0]["modelName"] == "predict"
        assert server.client.post("/predictions/predict").json()[0] == "predict"
    finally:
        server.admin.delete("/models/predict")


def test_query_parameters_join_the_row(server):
    assert server.client.post("/invocations?top=3", json=[1]).json()[3] == ["body", "top"]


def test_sagemaker_is_told_how_much_fits(server):
    expected = {"MaxConcurrentTransforms": 5, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 6}
    assert server.client.get("/execution-parameters").json() == expected


def test_kserve_lists_models_and_calls_one_ready_only_with_a_worker(server):
    assert server.client.get("/v1/models").json()["models"] == ["m", "other"]
    server.deploy("idle", WHO, {"initial_workers": 0})
    try:
        assert server.client.get("/v1/models/idle").json() == {"name": "idle", "ready": False}
        assert server.client.get("/v1/models/other").json() == {"name": "other", "ready": True}
    finally:
        server.admin.delete("/models/idle")


def test_kserve_v1_needs_no_envelope_for_a_model_with_no_code_for_requests(server):
    server.deploy("double", DOUBLE)
    try:
        response = server.client.post("/v1/models/double:predict", json={"instances": [1, 2]})
        assert response.json() == {"predictions": [2, 4]}
    finally:
        server.admin.delete("/models/double")


def test_on_its_own_port_inference_takes_its_own_key_and_needs_a_name_among_several_models():
    management = f"http://127.0.0.1:{free_port()}"
    settings = {"management_address": management, "inference_key": "to-predict"}
    server = Server(settings | {"models": [{"url": "a.mar"}, {"url": "b.mar"}]})
    for name in "ab":
        write_mar(server.store / f"{name}.mar", WHO)
    with server:
        for path in "/invocations", "/a/predict", "/v1/models/a:predict", "/v2/models/a/infer":
            assert server.client.post(path).status_code == 401
        assert server.client.get("/v2/health/live").status_code == 200
        server.client.headers["authorization"] = "Bearer to-predict"
        assert "model_name" in error_of(server.client.post("/invocations"), 400)
        assert server.client.post("/invocations", data={"model_name": "b"}).json()[0] == "b"
        assert server.client.get("/v1/models/b").json() == {"name": "b", "ready": True}
        with httpx.Client(
            base_url=management, headers={"authorization": f"Bearer {KEY}"}, trust_env=False
        ) as admin:
            assert admin.get("/v1/models/b", timeout=60).json()["ready"] is True
            assert admin.post("/v2/models/b/infer", timeout=60).status_code == 404
