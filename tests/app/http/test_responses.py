"""The types and labels of replies, and the guards before a route."""

import re

import pytest

from tests.support.faulty import error_of
from tests.support.server import ECHO, Server, free_port

TORCHSERVES = r"/(predictions|explanations|invocations|models/|v1/models/|\{)"
REFUSES = """
    from ts.utils.util import PredictionException

    def handle(data, context):
        if data:
            raise PredictionException("no", 422)
"""


@pytest.fixture(scope="module")
def server():
    settings = {
        "authorization": "off",
        "cors_allowed_origin": "http://named.test",
        "metrics_address": f"http://127.0.0.1:{free_port()}",
    }
    with Server(settings) as server:
        server.deploy("refuses", REFUSES)
        server.deploy("enveloped", ECHO, config={"envelope": "kserve"})
        yield server


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/predictions/refuses", "InternalServerException"),  # TorchServe's clients know it so.
        ("/v2/models/refuses/infer", "UnprocessableEntityException"),
        ("/console/predictions/refuses/1.0", "UnprocessableEntityException"),
        ("/predictions/enveloped", "BadRequestException"),
        ("/v1/models/enveloped:predict", "BadRequestException"),
    ],
)
def test_a_4xx_is_typed_as_a_fault_of_the_server_only_where_torchserve_does_that(server, path, kind):
    response = server.client.post(path, json={})
    assert response.is_client_error and response.headers["content-type"] == "application/json"
    assert response.json()["type"].replace("Content", "Entity") == kind  # Python 3.13 renamed the status.


@pytest.mark.parametrize(
    ("origin", "host", "allowed"),
    [
        (None, "rebound.test", False),
        ("http://rebound.test:8000", "rebound.test:8000", False),
        ("http://localhost.rebound.test", "localhost.rebound.test", False),
        ("http://127.0.0.1.rebound.test", "127.0.0.1.rebound.test", False),
        ("http://localhost:3000", "localhost:8000", False),
        ("null", "localhost", False),
        ("http://localhost:8000", "localhost:8000", True),
        ("http://127.0.0.1:8000", "127.0.0.1:8000", True),
        ("http://[::1]:8000", "[::1]:8000", True),
        ("http://named.test", "named.test", True),
    ],
)
def test_without_a_key_loopback_takes_changes_only_from_its_own_pages(server, origin, host, allowed):
    headers = {"host": host} | ({"origin": origin} if origin else {})
    response = server.client.put("/models/refuses/1.0/set-default", headers=headers)
    remedy = "allowed_hosts" if "rebound" in host else "cors_allowed_origin"
    assert response.is_success if allowed else remedy in error_of(response, 403)


def test_with_a_key_a_page_behind_a_proxy_may_change_things():
    with Server({"enable_model_api": False}) as server:
        headers = {"host": "models.test", "origin": "https://models.test"}
        response = server.admin.delete("/models/absent", headers=headers)
        assert error_of(response, 405).startswith("Model API disabled")  # It got past the guard.


def test_the_root_answers_kserves_liveness_call(server):
    assert server.client.get("/").json() == {"status": "alive"}


def test_the_metrics_port_describes_itself(server):
    assert "/metrics" in server.client.options(server.settings["metrics_address"]).json()["paths"]


def test_every_body_that_relight_writes_has_a_content_type(server):
    paths = server.client.get("/openapi.json").json()["paths"]
    for path, operations in paths.items():
        for method in operations.keys() & {"get", "post", "options"}:
            url = re.sub(r"\{\w*version\}", "1.0", path)
            response = server.client.request(method, re.sub(r"\{\w+\}", "refuses", url), json={})
            assert "content-type" in response.headers or not response.content, f"{method} {path}"
            if response.is_client_error and not re.match(TORCHSERVES, path):
                assert "InternalServerException" not in response.text, f"{method} {path}"
