"""What a request leaves behind: headers in its reply, a line in the log, and counts."""

import itertools
import json
import uuid

import httpx
import pytest

from app.metrics.catalog import FINE_SECONDS
from tests.app.metrics.exposition import Scrape
from tests.support.server import Server, wait_for

HANDLER = """
    import time
    from ts.handler_utils.utils import send_intermediate_predict_response

    def handle(data, context):
        if data is None:
            return None
        order = data[0]["body"]
        if "header" in order:
            context.set_response_header(0, "X-Model-Version", order["header"])
        if "stream" in order:
            send_intermediate_predict_response(["a"], context.request_ids, "", 200, context)
            context.begin_stage("resting")
            time.sleep(order["stream"])
        if "raise" in order:
            raise ValueError("told to")
        return [context.get_request_id(0)]
"""
_numbers = itertools.count()


@pytest.fixture(scope="module")
def server():
    with Server({"log_format": "json", "access_log": True, "max_request_size": 1000}) as server:
        yield server


@pytest.fixture
def name(server):
    server.deploy(name := f"m{next(_numbers)}", HANDLER, config={"isolation": "thread"})
    return name


def logged(server, **wanted):
    def events():
        return [json.loads(line) for line in server.log.split("\n")[2:-1]]

    return wait_for(lambda: [e for e in events() if "status" in e and wanted.items() <= e.items()])[-1]


def scrape(server):
    return Scrape(server.client.get("/metrics").content)


def statuses(server, name):
    samples = scrape(server).find("relight_requests_total", model_name=name, model_version="1.0")
    return {int(sample.labels["status"]): sample.value for sample in samples if sample.value}


def test_a_clients_id_is_echoed_and_logged_and_the_handler_gets_ours(server, name):
    reply = server.predict(name, json={}, headers={"X-Request-ID": "order-7"})
    assert reply.headers["x-request-id"] == "order-7"
    assert reply.headers["x-relight-request-id"] == reply.text == str(uuid.UUID(reply.text))
    event = logged(server, client_request_id="order-7")
    assert (event["request"], event["status"]) == (reply.text, 200)
    assert (event["model_name"], event["model_version"]) == (name, "1.0")
    assert event["duration_ms"] >= event["handler_ms"] and event["duration_ms"] >= event["queue_ms"] > 0


@pytest.mark.parametrize("given", [b"two words", b"x" * 129, b"", "é".encode(), b'"quoted"'])
def test_an_ill_formed_id_is_replaced(server, given):
    assert uuid.UUID(server.client.get("/ping", headers={"X-Request-ID": given}).headers["x-request-id"])


def test_a_failure_is_found_by_the_clients_id_with_the_access_log_off():
    with Server() as server:
        server.deploy("m", HANDLER)
        server.predict("m", json={}, headers={"X-Request-ID": "fine"})
        reply = server.predict("m", json={"raise": 1}, headers={"X-Request-ID": "broken"})
        server.wait_log("client_request_id=broken")
        assert f"request={reply.headers['x-relight-request-id']} POST /predictions/m 503" in server.log
        assert "client_request_id=fine" not in server.log


def test_replies_and_errors_name_the_version(server, name):
    server.deploy(name, HANDLER, version="β 2", config={"isolation": "thread"})
    assert server.predict(name, json={}).headers["x-model-version"] == "1.0"
    assert server.predict(name, json={"raise": 1}).headers["x-model-version"] == "1.0"
    assert server.predict(f"{name}/β 2", json={}).headers["x-model-version"] == "%CE%B2%202"
    assert server.predict(name, json={"header": "own"}).headers.get_list("x-model-version") == ["own"]
    assert "x-model-version" not in server.predict("absent", json={}).headers


def test_requests_are_counted_by_status_with_refusals(server, name):
    server.predict(name, json={}), server.predict(name, json={"raise": 1})
    server.predict(name, content=b"x" * 2000)
    server.admin.put(f"/models/{name}", params={"min_worker": 0, "synchronous": "true"})
    server.predict(name, json={})
    assert statuses(server, name) == {200: 1, 413: 1, 503: 2}
    assert scrape(server).value("relight_response_seconds_count", model_name=name) == 2


def test_a_stream_is_timed_to_its_first_piece_and_to_its_end(server, name):
    server.predict(name, json={"stream": 0.3})
    found = scrape(server)
    first_s = found.value("relight_first_piece_seconds_sum", model_name=name)
    whole_s = found.value("relight_response_seconds_sum", model_name=name)
    assert first_s < whole_s >= 0.3
    stages = {s.labels["stage"]: s.value for s in found.find("relight_stage_seconds_total", model_name=name)}
    assert list(stages) == ["decode", "predict", "resting", "encode"] and stages["resting"] >= 0.3
    assert logged(server, model_name=name)["duration_ms"] >= 300


def test_a_stream_that_breaks_or_is_left_is_not_counted_as_a_success(server, name):
    with pytest.raises(httpx.RemoteProtocolError):
        server.predict(name, json={"stream": 0, "raise": 1})
    with server.client.stream("POST", f"/predictions/{name}", json={"stream": 1}) as reply:
        assert reply.status_code == 200
    wait_for(lambda: statuses(server, name) == {503: 1, 499: 1}, timeout=20)


def test_a_call_from_another_model_is_counted_under_the_model_called(server, name):
    source = f"import relight\ndef predict(batch):\n    return [relight.model('{name}').predict(a=1)]"
    server.deploy("caller", source, version="1.0")
    assert server.predict("caller", json={}).status_code == 200
    assert statuses(server, name) == statuses(server, "caller") == {200: 1}


def test_no_bucket_is_more_than_a_fifth_wider_than_the_one_before():
    assert all(1 < upper / lower < 1.2001 for lower, upper in itertools.pairwise(FINE_SECONDS))
