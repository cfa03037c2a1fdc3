"""An engine that fails comes back and says why, and one that is only slow is left alone."""

import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.server import Server, wait_for
from tests.workers.handling.engine.support import (
    CHAT,
    chat,
    declared,
    engine_of,
    stream,
    wait_failure,
    wait_gone,
)
from workers.handling.engine import health


@pytest.fixture(scope="module")
def server():
    models = [
        declared("crashes", "--fork", split_failed_batches=True),
        declared("unframed", "--unframed"),
        declared("stops", "--fork"),
        *(declared(name, response_timeout=1) for name in ("sicken", "deafen", "slow")),
        declared("stuck", response_timeout=0.5),
        declared("broken", "--fail"),
        declared("late", "--listen-after", "never", startup_timeout=2),
        declared("robbed", "--listen-after", "robbed", on_port=True),
        declared("large", "--fork", "--clean-up", "--hold-mb", 100),
    ]
    with Server({"models": models, "lazy": True}) as running:
        yield running


def test_a_crash_fails_the_requests_in_hand_once_and_says_why(server):
    key = chat(server, "crashes").json()["env"]["VLLM_API_KEY"]
    engine = engine_of(server, "crashes")
    family = [engine, *engine.children()]
    with ThreadPoolExecutor() as clients:
        beside = clients.submit(chat, server, "crashes", do="hang", tag="beside")
        server.wait_log("got beside")
        response = chat(server, "crashes", do="crash", tag="poison")
    for each in response, beside.result():
        assert each.status_code == 500 and "the engine exited with code 3" in each.text
        assert "assertion" not in each.text  # The output may quote other clients.
    failure = wait_failure(server, "crashes", "Exit")
    assert failure["message"].endswith("its last output was 'assertion failed, with the key {key}'")
    assert "got poison" in failure["traceback"]
    assert engine_of(server, "crashes") != engine
    wait_gone(family)
    logged = re.findall(r"worker=\d+ got (poison|beside)$", server.log, re.MULTILINE)
    assert sorted(logged) == ["beside", "poison"] and key not in server.log


def test_an_idle_engine_that_is_killed_is_replaced_unasked(server):
    (engine := engine_of(server, "crashes")).kill()
    assert "the engine was killed by SIGKILL" in wait_failure(server, "crashes", "SIGKILL")["message"]
    assert server.wait_ready("crashes")["workers"][0]["pid"] != engine.pid


@pytest.mark.parametrize("model", ["crashes", "unframed"])
def test_a_stream_that_a_crash_cuts_does_not_look_whole(server, model):
    events = []
    engine = engine_of(server, model)
    with pytest.raises(httpx.RemoteProtocolError), stream(server, model, do="hang") as response:
        for line in filter(None, response.iter_lines()):
            events.append(json.loads(line.removeprefix("data: ")))
            if len(events) == 1:
                engine.send_signal(signal.SIGTERM)
    assert "the engine was killed by SIGTERM" in events[-1]["error"]["message"]


def test_a_stopped_engine_is_replaced_while_it_has_a_request(server):
    engine = engine_of(server, "stops")
    engine.suspend()
    response = chat(server, "stops")
    assert response.status_code == 504 and "the engine froze" in response.text
    assert "a signal has stopped" in wait_failure(server, "stops", "Frozen")["message"]
    wait_gone([engine])
    assert engine_of(server, "stops") != engine


def test_an_idle_engine_that_freezes_or_fails_its_health_check_is_replaced(server):
    with ThreadPoolExecutor() as clients:
        engines = list(clients.map(lambda name: engine_of(server, name), ["stops", "sicken", "deafen"]))
    engines[0].children()[0].suspend()  # Its own health check goes on passing.
    for name in "sicken", "deafen":
        assert chat(server, name, do=name, tag=name).status_code == 200
    for name, cause in ("sicken", "GET /health gave status 503"), ("deafen", "it does not answer"):
        failure = wait_failure(server, name, "Frozen")
        assert cause in failure["message"] and f"got {name}" in failure["traceback"]
    wait_gone(engines)
    assert [chat(server, name).status_code for name in ("stops", "sicken", "deafen")] == [200] * 3


def test_an_engine_that_is_healthy_and_answers_nobody_is_replaced(server):
    engine = engine_of(server, "stuck")

    def is_replaced():
        with pytest.raises(httpx.HTTPError):  # These clients leave before they could time out.
            server.client.post(CHAT, json={"model": "stuck", "do": "hang"}, timeout=0.3).raise_for_status()
        return server.describe("stuck")["restarts"]

    wait_for(is_replaced)
    assert "answered none" in wait_failure(server, "stuck", "Frozen")["message"]
    wait_gone([engine])


def test_a_long_generation_is_no_freeze(server, gate):
    engine = engine_of(server, "slow")
    assert chat(server, "slow", do="hang", tag="overdue").status_code == 504
    server.wait_log("dropped overdue")
    with stream(server, "slow", do="wait", gate=str(gate)) as response:
        # From here on, only the stream shows that the engine is alive.
        assert chat(server, "slow", do="deafen").status_code == 200
        end = time.monotonic() + 1 + 3 * health.ROUND_S
        for line in filter(None, response.iter_lines()):  # noqa: B007
            if time.monotonic() > end:
                gate.touch()
    assert line == "data: [DONE]" and engine_of(server, "slow") == engine


@pytest.mark.parametrize(
    ("model", "kind", "output"),
    [("broken", "Exit", "cannot read the weights"), ("late", "Timeout", "Starting")],
)
def test_a_failed_start_comes_with_the_output(server, model, kind, output):
    assert chat(server, model).status_code == 503
    failure = wait_failure(server, model, kind)
    assert failure["kind"] == "load" and output in failure["traceback"]
    server.admin.delete(f"/models/{model}")


def test_a_stranger_who_takes_the_port_first_hears_nothing(server):
    with ThreadPoolExecutor() as clients:
        waiting = clients.submit(chat, server, "robbed")
        port = wait_for(lambda: re.search(r"starting on (\d+)", server.log))[1]
        with socket.create_server(("127.0.0.1", int(port))) as stranger:
            stranger.settimeout(3 * health.MAX_START_POLL_S)
            with pytest.raises(TimeoutError):
                stranger.accept()
            (server.root / "robbed").touch()
            assert waiting.result().status_code == 503
    assert "Address already in use" in wait_failure(server, "robbed", "Exit")["message"]
    wait_for(lambda: chat(server, "robbed").status_code == 200, "an engine on another port")


def test_its_memory_counts_and_goes_when_it_sleeps(server):
    engine = engine_of(server, "large")
    family = [engine, *engine.children()]
    assert 100 * 2**20 < server.describe("large")["memoryBytes"] < 200 * 2**20  # The fork shares its pages.
    server.admin.put("/models/large", params={"idle_timeout": 0.05})
    wait_gone(family)
    wait_for(lambda: server.describe("large")["memoryBytes"] == 0)
    assert server.describe("large")["failures"] == []
    server.wait_log("cleaned up")  # It got SIGTERM first.
