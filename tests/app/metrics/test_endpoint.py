import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.metrics.exposition import Scrape
from tests.support.server import Server, wait_for

HANDLER = """
    import time
    from pathlib import Path

    def handle(data, context):
        if data is None:
            context.metrics.add_counter("Loads", 1)
            return None
        order = data[0]["body"]
        context.metrics.add_counter("Seen", len(data))
        if "raise" in order:
            raise ValueError("told to")
        while "until" in order and not Path(order["until"]).exists():
            time.sleep(0.01)
        return ["ok"] * len(data)
"""


def scrape(server):
    return Scrape(server.client.get("/metrics").content)


def expect(server, name, value, **labels):
    wait_for(lambda: [sample.value for sample in scrape(server).find(name, **labels)] == [value])


def test_the_endpoint_is_on_by_default_with_system_metrics(server):
    response = server.client.get("/metrics", params={"name[]": ["MemoryUsed", "Requests5XX"]})
    assert response.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert Scrape(response.content).types == {"Requests5XX": "counter", "MemoryUsed": "gauge"}


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_handlers_metrics_arrive_from_either_kind_of_worker(server, isolation):
    server.deploy(isolation, HANDLER, config={"isolation": isolation})
    for _ in range(3):
        server.predict(isolation, json={})
    expect(server, "Seen", 3, ModelName=isolation, Level="Model")
    expect(server, "Loads", 1, ModelName=isolation)
    expect(server, "relight_batch_size_count", 3, model_name=isolation)
    [worker] = server.describe(isolation)["workers"]
    assert worker["placement"] == isolation
    assert scrape(server).value("WorkerLoadTime", WorkerName=f"W-{worker['id']}-{isolation}_1.0") > 0


def test_queue_depth_and_busy_workers_are_live(server, tmp_path):
    server.deploy("busy", HANDLER, config={"minWorkers": 1, "jobQueueSize": 7})
    gate = tmp_path / "gate"
    with ThreadPoolExecutor(3) as clients:
        try:
            for _ in range(3):
                clients.submit(server.predict, "busy", json={"until": str(gate)})
            expect(server, "relight_queue_depth", 2, model_name="busy")
            expect(server, "relight_busy_workers", 1, model_name="busy")
        finally:
            gate.touch()
    expect(server, "relight_busy_workers", 0, model_name="busy")
    expect(server, "relight_ready_workers", 1, model_name="busy")
    expect(server, "relight_queue_capacity", 7, model_name="busy")


def test_an_overload_shows_as_waiting_and_as_refusals(server, tmp_path):
    server.deploy("full", HANDLER, config={"minWorkers": 1, "jobQueueSize": 1})
    gate = tmp_path / "gate"
    with ThreadPoolExecutor(1) as clients:
        try:
            clients.submit(server.predict, "full", json={"until": str(gate)})
            expect(server, "relight_busy_workers", 1, model_name="full")
            with socket.create_connection(("127.0.0.1", server.port)) as impatient:
                impatient.sendall(b"GET /predictions/full HTTP/1.1\r\nHost: localhost\r\n\r\n")
                expect(server, "relight_queue_depth", 1, model_name="full")
                assert server.predict("full", json={}).status_code == 503
            expect(server, "relight_queue_depth", 0, model_name="full")
            expect(server, "relight_requests_total", 1, model_name="full", status="503")
            expect(server, "relight_queue_wait_seconds_count", 1, model_name="full")
            assert scrape(server).value("relight_queue_wait_seconds_sum", model_name="full") > 0
        finally:
            gate.touch()


def test_failures_timeouts_and_restarts_are_counted(server, tmp_path):
    server.deploy("bad", HANDLER, config={"minWorkers": 1, "responseTimeout": 1})
    assert server.predict("bad", json={"raise": True}).status_code == 503
    assert server.predict("bad", json={"until": str(tmp_path / "never")}).status_code == 504
    expect(server, "relight_failures_total", 1, model_name="bad", kind="handler")
    expect(server, "relight_failures_total", 1, model_name="bad", kind="timeout")
    expect(server, "relight_restarts_total", 1, model_name="bad")
    expect(server, "ts_inference_requests_total", 2, model_name="bad", model_version="default")


def test_an_unregistered_model_leaves_no_series(server):
    server.deploy("ephemeral", HANDLER, version='1"\\')
    server.predict("ephemeral", json={})
    expect(server, "relight_response_seconds_count", 1, model_version='1"\\')
    server.admin.delete("/models/ephemeral").raise_for_status()
    assert "ephemeral" not in scrape(server).text


def test_requests_for_unknown_models_make_no_series(server):
    assert server.predict("nobody", json={}).status_code == 404
    assert "nobody" not in scrape(server).text


def test_the_endpoint_can_be_turned_off():
    with Server({"enable_metrics_api": False, "serve_example": False}) as server:
        assert server.client.get("/metrics").status_code == 404
