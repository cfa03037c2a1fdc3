"""Requests through a workflow on a real server."""

import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.workflows.support import CHAIN, NODES, deploy, message, run
from tests.support.server import wait_for, write_mar


@pytest.fixture(scope="module")
def fork(server):
    deploy(server, "fork", "{models: {timeout-ms: 100000}, dag: {first: [left, right]}}")
    return "fork"


def test_each_node_is_timed_and_counted_and_a_function_needs_no_process(server):
    response = run(server, "chain")
    assert response.json()["path"] == ["first", "model", "last"]
    timed = [part.partition(";")[0] for part in response.headers["server-timing"].split(", ")]
    assert timed == ["first", "model", "last"]
    assert 'ts_inference_requests_total{model_name="chain__last"' in server.client.get("/metrics").text
    assert server.describe("chain__first")["workers"][0]["pid"] == server.process.pid


def test_a_failure_names_its_node_and_cause_but_not_the_exceptions_text(server, tmp_path):
    deploy(server, "twice", CHAIN.replace("model.mar", "model.mar, retry-attempts: 1"))
    response = run(server, "twice", model={"raise": 1, "log": tmp_path / "log"})
    request_id = response.headers["x-request-id"]
    assert message(response, 500) == (
        "Error executing model after 2 attempts: "
        f"Prediction failed: the handler raised KeyError (request {request_id}-2)"
    )
    assert (tmp_path / "log").read_text().split() == [request_id, f"{request_id}-2"]
    assert server.describe("twice__model")["failures"][-1]["message"] == "'a secret'"


def test_a_node_is_tried_once_unless_its_spec_says_otherwise(server, tmp_path):
    response = run(server, "chain", model={"raise": 1, "log": tmp_path / "log"})
    assert message(response, 500).startswith("Error executing model: Prediction failed")
    assert (tmp_path / "log").read_text().split() == [response.headers["x-request-id"]]


@pytest.mark.parametrize(
    ("orders", "cause"),
    [
        ({"refuse": 422}, "no such customer"),
        ({"status": 422, "say": "too dark"}, "It answered 422: too dark"),
        (
            {"stream": ["a"], "late_status": 422, "say": "dark"},
            "The handler ended its stream with status 422: dark",
        ),
    ],
)
def test_a_deliberate_refusal_keeps_its_status_and_is_not_retried(server, tmp_path, orders, cause):
    log = tmp_path / "log"
    response = run(server, "chain", model={**orders, "log": log}, last={"log": log})
    assert message(response, 422) == f"Error executing model: {cause}"
    assert len(log.read_text().split()) == 1


def test_a_timeout_is_a_504_that_names_the_limit_and_tells_the_handler(server, gate):
    deploy(server, "hasty", "{models: {timeout-ms: 1000, retry-attempts: 0}, dag: {first: []}}")
    response = run(server, "hasty", first={"gate": gate})
    assert "Error executing first: No answer within timeout-ms (1000)" in message(response, 504)
    wait_for(lambda: os.path.exists(f"{gate}.left"), "the handler to be told")


def test_a_node_without_workers_is_a_503(server):
    deploy(server, "idle", "dag: {first: []}")
    server.admin.put("/models/idle__first", params={"min_worker": 0, "synchronous": True})
    response = run(server, "idle")
    assert "Error executing first: Model idle__first/1.0 has zero workers" in message(response, 503)
    assert int(response.headers["retry-after"]) > 0
    metrics = server.client.get("/metrics").text
    assert re.search(r'^relight_requests_total\{.*"idle__first".*status="503".*\} 1', metrics, re.MULTILINE)


def test_a_stateful_model_is_never_asked_twice(server, tmp_path):
    config = {"sequenceBatching": True, "sequenceMaxIdleMSec": 1000, "maxNumSequence": 5}
    write_mar(server.store / "stateful.mar", NODES, config=config)
    deploy(server, "once", "{models: {retry-attempts: 3, model: {url: stateful.mar}}, dag: {model: []}}")
    assert run(server, "once", model={"raise": 1, "log": tmp_path / "log"}).status_code == 500
    assert len((tmp_path / "log").read_text().split()) == 1


def test_branches_run_side_by_side(server, fork, gate):
    answer = run(server, fork, left={"gate": gate}, right={"touch": gate}).json()
    assert (answer["left"]["path"], answer["right"]["path"]) == (["first", "left"], ["first", "right"])


def test_one_branch_failing_answers_without_waiting_for_the_other(server, fork, gate):
    response = run(server, fork, left={"gate": gate}, right={"refuse": 400})
    assert message(response, 400).startswith("Error executing right")
    assert run(server, fork).status_code == 200


def test_a_client_that_leaves_stops_its_workflow(server, gate, tmp_path):
    started, finished = tmp_path / "started", tmp_path / "finished"
    body = json.dumps({"model": {"log": str(started), "gate": str(gate)}, "last": {"log": str(finished)}})
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(
            f"POST /wfpredict/chain HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(started.exists, "the model to start")
    wait_for(lambda: os.path.exists(f"{gate}.left"), "the handler to be told")
    assert run(server, "chain").status_code == 200
    assert not finished.exists()
    assert len(started.read_text().split()) == 1


@pytest.mark.parametrize(
    ("orders", "expected"),
    [
        ({"say": [1, 2]}, [1, 2]),
        ({"say": 7}, 7),
        ({"say": "7"}, "7"),
        ({"say": '{"a": 1}'}, {"a": 1}),
        ({"say": "[unknown]"}, "[unknown]"),
        ({"say": "é" * 40_000}, "é" * 40_000),
        ({"hex": "ff00"}, {"b64": "/wA="}),
        ({"stream": ["a", "b"], "say": "c"}, "abc"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_leaf_among_several_may_give_anything(server, fork, orders, expected):
    assert run(server, fork, left=orders).json()["left"] == expected


def test_a_single_leaf_keeps_its_bytes_and_its_content_type(server):
    response = run(server, "chain", last={"hex": "89504e47", "type": "image/png"})
    assert (response.content, response.headers["content-type"]) == (b"\x89PNG", "image/png")
    assert run(server, "chain", last={"say": "{}"}).headers["content-type"] == "application/json"


def test_workflow_requests_share_batches_with_direct_ones(server):
    spec = "{models: {batch-size: 2, max-batch-delay: 100000, timeout-ms: 100000, model: {url: model.mar}}"
    deploy(server, "batched", spec + ", dag: {model: []}}")
    with ThreadPoolExecutor() as pool:
        through = pool.submit(run, server, "batched")
        assert server.predict("batched__model", json={}).json()["batch"] == 2
        assert through.result().json()["batch"] == 2
