"""relight under its user's middleware, and inside its user's app."""

import httpx
import pytest

from tests.support import wire
from tests.support.faulty import Model
from tests.support.server import ECHO, Server, wait_for

HOSTS = """
import threading

import uvicorn
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount

from app.main import create_app

async def stamp(request, call_next):
    if "x-break" in request.headers:
        raise ValueError("a fault in the middleware")
    response = await call_next(request)
    response.headers["x-saw"] = str(response.status_code)
    return response

models = create_app()
models.add_middleware(GZipMiddleware)
models.add_middleware(BaseHTTPMiddleware, dispatch=stamp)
models.add_middleware(CORSMiddleware, allow_origins=["https://ours.example"], allow_methods=["POST"])
mounts = [Mount("/ml", models), Mount("/never-started", create_app()), Mount("", models)]
app = Starlette(routes=mounts, lifespan=models.lifespan)

def serve_in_a_thread(port):
    thread = threading.Thread(target=uvicorn.run, args=[app], kwargs={"port": port})
    thread.start()
    thread.join()
"""


@pytest.fixture(scope="module")
def host():
    server = Server()
    (server.home / "hosts.py").write_text(HOSTS)
    server.command[1:] = ["-c", f"import hosts; hosts.serve_in_a_thread({server.port})"]
    with server:
        server.deploy("echo", ECHO)
        yield server


@pytest.mark.parametrize("prefix", ["", "/ml"])
def test_a_prediction_passes_through_middleware_that_changes_its_body(host, prefix):
    response = host.client.post(f"{prefix}/predictions/echo", json=["x" * 1000])
    assert response.json() == ["x" * 1000]
    assert (response.headers["content-encoding"], response.headers["x-saw"]) == ("gzip", "200")
    assert len(response.headers.get_list("x-request-id")) == 1


def test_a_stream_that_fails_does_not_look_complete_behind_middleware(host):
    host.deploy(
        "breaks", "def predict(fail: bool):\n    yield 'half'\n    if fail:\n        raise ValueError"
    )
    assert host.client.post("/ml/predictions/breaks?fail=false").text == "half"
    with pytest.raises(httpx.RemoteProtocolError):
        host.client.post("/ml/predictions/breaks?fail=true")


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "pipelined"])
def test_a_client_that_leaves_the_queue_is_noticed_behind_middleware(host, gate, count):
    model = Model(host)
    with model.queued(gate, []):
        with wire.connect(host) as client:
            client.sendall((wire.head(f"/ml/predictions/{model.name}", "Content-Length: 2") + b"{}") * count)
            model.wait_queued(1)
        model.wait_queued(0)


def test_a_change_runs_to_its_end_when_its_client_has_left(host, gate):
    model = Model(host, handler={"loading_while": str(gate)})
    gate.touch()
    with wire.connect(host) as client:
        path, key = (
            f"/ml/models/{model.name}?min_worker=2&synchronous=true",
            f"Authorization: {host.admin.headers['authorization']}",
        )
        client.sendall(wire.head(path, key, method="PUT"))
        wait_for(lambda: len(model.placements()) == 2, "the second worker to start")
    gate.unlink()
    wait_for(lambda: [state for _, state in model.placements()] == ["READY"] * 2, "both to be ready")


def test_middleware_sees_an_error_as_a_response(host):
    response = host.client.post("/ml/v2/models/missing/infer", json={})
    assert response.headers["x-saw"] == "404"
    assert "missing" in response.json()["error"]


def test_middleware_may_answer_a_preflight_itself(host):
    headers = {"Origin": "https://ours.example", "Access-Control-Request-Method": "POST"}
    response = host.client.options("/ml/predictions/echo", headers=headers)
    assert response.headers["access-control-allow-origin"] == "https://ours.example"


def test_a_fault_in_middleware_is_a_logged_500_with_a_request_id(host):
    response = host.client.get("/ml/ping", headers={"x-break": "1"})
    assert response.status_code == 500 and response.headers["x-request-id"]
    host.wait_log("a fault in the middleware")


def test_an_app_whose_lifespan_never_ran_says_what_to_do(host):
    response = host.client.get("/never-started/ping")
    assert response.status_code == 500
    assert "lifespan=relight_app.lifespan" in response.json()["message"]


def test_the_limit_on_heads_reaches_a_uvicorn_in_another_thread(host):
    with wire.connect(host) as client:
        client.sendall(b"GET /ml/ping HTTP/1.1\r\nX-Long: " + b"x" * 70_000)
        assert wire.read_response(client).status == 431
