"""The header X-Priority on real servers."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice

import pytest

from tests.app.workflows.support import deploy as deploy_workflow
from tests.support.faulty import Model, error_of
from tests.support.server import wait_for
from tests.support.several import Several
from tests.support.wire import read_response

LOW = {"X-Priority": "low"}


def metric(server, name, model):
    lines = server.admin.get("/metrics", params={"name[]": name}).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if f'model_name="{model}"' in line)


def test_beside_150_bulk_clients_every_interactive_request_is_answered_first(server, deploy, gate, tmp_path):
    model, seen = deploy(), tmp_path / "seen"

    def ask(name, headers=None, **job):
        return server.predict(model.name, json={"n": name, "seen": str(seen), **job}, headers=headers)

    with ThreadPoolExecutor(156) as clients:
        try:
            bulk = [clients.submit(ask, "bulk", LOW, do="gate", gate=str(gate))]
            wait_for(gate.exists, "the worker to be busy")
            bulk += [clients.submit(ask, "bulk", LOW) for _ in range(149)]
            for refused in islice(as_completed(bulk, 60), 49):
                assert "The low-priority queue" in error_of(refused.result(), 503)
            assert metric(server, "relight_low_priority_queue_depth", model.name) == 100
            interactive = [clients.submit(ask, "online") for _ in range(6)]
            model.wait_queued(6)
        finally:
            gate.unlink(missing_ok=True)
    assert [each.result().status_code for each in interactive] == [200] * 6
    assert seen.read_text().split() == ["bulk", *["online"] * 6, *["bulk"] * 100]


@pytest.mark.parametrize(("value", "low"), [("LOW", 1), ("high", 0), ("lowest", 0), ("u=7", 0), ("", 0)])
def test_only_the_value_low_has_an_effect(server, deploy, value, low):
    model = deploy()
    assert server.predict(model.name, json={}, headers={"x-PRIORITY": value}).status_code == 200
    assert metric(server, "relight_low_priority_requests_total", model.name) == low


def test_several_processes_keep_the_classes_apart(gate, tmp_path):
    with Several(job_queue_size=3) as server, server.lines() as lines, ThreadPoolExecutor(13) as clients:
        model, seen = Model(server), tmp_path / "seen"

        def ask_low(**job):
            return server.predict(model.name, json={"n": "bulk", "seen": str(seen), **job}, headers=LOW)

        try:
            clients.submit(ask_low, do="gate", gate=str(gate))
            wait_for(gate.exists, "the worker to be busy")
            for refused in islice(as_completed([clients.submit(ask_low) for _ in range(12)], 60), 9):
                assert "The low-priority queue" in error_of(refused.result(), 503)
            for line in lines:
                line.send("POST", f"/predictions/{model.name}", {"n": "online", "seen": str(seen)})
            model.wait_queued(3)
        finally:
            gate.unlink(missing_ok=True)
        assert [json.loads(read_response(line.sock).body)["n"] for line in lines] == ["online"] * 3
        wait_for(lambda: seen.read_text().split() == ["bulk", *["online"] * 3, *["bulk"] * 3], "this order")

        deploy_workflow(server, "flow", "{dag: {first: [last]}}")
        for line in lines:
            assert line.call("POST", "/wfpredict/flow", {}, headers=LOW).status == 200
        assert metric(server, "relight_low_priority_requests_total", "flow__last") == 3
