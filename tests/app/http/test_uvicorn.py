"""uvicorn's own options, and what we do inside its protocol."""

import http.client
import json
import ssl
import sys
from pathlib import Path

import pytest

from tests.support import wire
from tests.support.faulty import Model
from tests.support.server import ECHO, Server

pytestmark = pytest.mark.slow


def test_several_uvicorn_processes_are_refused_with_the_remedy():
    server = Server(args=["--workers", "2"])
    server._has_started = lambda: server.process.poll() is not None
    with server:
        server.wait_log("Pass --workers 1")
        assert "Traceback" not in server.log and not server.state.exists()
        assert server.process.returncode != 0


@pytest.mark.parametrize(
    "settings", [{"inference_address": "https://localhost"}, {"certificate_file": "a.pem"}]
)
def test_tls_that_uvicorn_would_not_serve_stops_the_start(settings):
    with pytest.raises(RuntimeError, match="Give it --ssl-certfile"), Server(settings):
        pass


def test_the_pure_python_parser_and_loop_serve_threads_and_children():
    with Server(args=["--http", "h11", "--loop", "asyncio"]) as server:
        for isolation in "thread", "process":
            assert Model(server, isolation=isolation).answer(n=1)["n"] == 1


def test_children_start_under_uvicorns_reloader_and_unpacking_does_not_restart_it():
    with Server(args=["--reload"]) as server:
        assert Model(server, isolation="process").answer(n=1)["n"] == 1
        assert list(server.home.rglob("*.py")) == [] and "Reloading" not in server.log


@pytest.fixture(scope="module", params=["httptools", "h11"])
def either(request):
    """Our shortcuts apply only with httptools, and clients must not be able to tell."""
    with Server({"cors_allowed_origin": "*"}, args=["--http", request.param]) as server:
        server.deploy("echo", ECHO)
        yield server


@pytest.mark.parametrize("text", ["", "a\r\n\r\nb", "x" * 100_000], ids=["empty", "small", "large"])
def test_a_reply_of_any_size_has_every_header_once_and_ends_as_asked(either, text):
    headers = ["Content-Type: text/plain", f"Content-Length: {len(text)}"]
    with wire.connect(either) as client:
        for last in ([], ["Connection: close"]):
            client.sendall(wire.head("/predictions/echo", *headers, *last) + text.encode())
            response = wire.read_response(client)
            assert response.body == text
            for name in ("x-request-id", "server-timing", "cache-control", "access-control-allow-origin"):
                assert len(response.headers.get_all(name)) == 1
        assert wire.is_closed(client)


def test_pipelined_requests_are_answered_in_order(either):
    request = wire.head("/predictions/echo", "Content-Type: text/plain", "Content-Length: 3")
    with wire.connect(either) as client:
        client.sendall(request + b"one" + request + b"two" + wire.head("/ping", "Connection: close"))
        responses = client.makefile("rb").read().split(b"HTTP/1.1 ")
    assert [response.partition(b"\r\n\r\n")[2] for response in responses[1:3]] == [b"one", b"two"]


def test_the_keep_alive_timeout_ends_an_idle_connection_but_no_slow_request():
    source = "import time\ndef predict(seconds: float):\n    time.sleep(seconds)\n    return 'done'"
    with Server(args=["--timeout-keep-alive", "1"]) as server, wire.connect(server) as client:
        server.deploy("slow", source)
        for seconds in 0, 1.5, 0:
            client.sendall(wire.head(f"/predictions/slow?seconds={seconds}"))
            assert wire.read_response(client).body == "done"
        assert wire.is_closed(client)


@pytest.mark.parametrize("padding", [0, 1_000_000])
def test_a_client_that_leaves_the_queue_is_noticed_whatever_it_sent(either, gate, padding):
    model, body = Model(either), json.dumps({"padding": "x" * padding}).encode()
    with model.queued(gate, []):
        with wire.connect(either) as client:
            client.sendall(wire.head(f"/predictions/{model.name}", f"Content-Length: {len(body)}") + body)
            model.wait_queued(1)
        model.wait_queued(0)
    assert model.describe()["failures"] == []


def test_a_client_that_leaves_pipelined_requests_is_noticed_without_a_fault(server, gate):
    model = Model(server)
    with model.queued(gate, []):
        with wire.connect(server) as client:
            client.sendall((wire.head(f"/predictions/{model.name}", "Content-Length: 2") + b"{}") * 2)
            model.wait_queued(1)
        model.wait_queued(0)
    assert model.answer(n=1)["n"] == 1
    assert "Exception in ASGI application" not in server.log and "without starting" not in server.log


def test_a_connection_with_too_many_pipelined_requests_is_refused(server, gate):
    model = Model(server)
    with model.queued(gate, []), wire.connect(server) as client:
        client.sendall(wire.head(f"/predictions/{model.name}") + wire.head("/ping") * 1001)
        response = wire.read_response(client)
        assert "At most 1000 pipelined requests" in response.body and wire.is_closed(client)
    assert model.answer(n=1)["n"] == 1 and "Exception in ASGI application" not in server.log


def test_an_idle_tls_connection_does_not_hold_up_a_shutdown():
    server = Server()
    server.settings["inference_address"] = server.client.base_url = f"https://127.0.0.1:{server.port}"
    server.command = [Path(sys.executable).with_name("relight"), "serve"]
    with server:
        idle = http.client.HTTPSConnection("127.0.0.1", server.port, context=ssl._create_unverified_context())
        idle.request("GET", "/ping")
        assert idle.getresponse().read()
        assert server.stop() == 0
        assert "shutdown_timeout" not in server.log
