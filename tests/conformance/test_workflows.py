"""Workflows: a .war archive that wires models and plain functions into a graph."""

import json
import textwrap
import zipfile

import pytest

from tests.conformance.harness import Server, wait_for, write_mar

# Doubles n. A request can make it stall, or fail its first attempts, which a file counts.
MODEL = """
    import json, time

    def handle(data, context):
        if data is None:
            return None
        job = json.loads(data[0]["body"])
        if "log" in job:
            with open(job["log"], "a") as log:
                log.write("x")
                attempt = log.tell()
            time.sleep(job.get("stall", 0))
            if attempt <= job.get("failures", 0):
                raise RuntimeError("not this time")
        return [{"n": job["n"] * 2, "user": context.get_request_header(0, "x-user")}]
"""

FUNCTIONS = """
    import json

    def prepare(data, context):
        if data is None:
            return None
        job = data[0].get("body") or json.loads(data[0]["data"])
        return [{**job, "n": job["n"] + 1}]

    def merge(data, context):
        return data and [{parent: json.loads(output) for parent, output in data[0].items()}]

    def left(data, context):
        return data and [{"side": "left"}]

    def right(data, context):
        return data and [{"side": "right"}]
"""

DIAMOND = """
    models:
      retry-attempts: 1
      timeout-ms: 2000
      double:
        url: double.mar
    dag:
      prepare: [double, merge]
      double: [merge]
"""


def write_war(server, name, spec):
    manifest = {
        "createdOn": "01/01/2024 00:00:00",
        "archiverVersion": "0.2.15",
        "workflow": {"workflowName": name, "specFile": "spec.yaml", "handler": "steps.py"},
    }
    with zipfile.ZipFile(server.store / f"{name}.war", "w") as archive:
        archive.writestr("WAR-INF/MANIFEST.json", json.dumps(manifest))
        archive.writestr("spec.yaml", textwrap.dedent(spec))
        archive.writestr("steps.py", textwrap.dedent(FUNCTIONS))


def register(server, url, **params):
    return server.management.post("/workflows", params={"url": url, **params})


def workflow_names(server):
    return [item["workflowName"] for item in server.management.get("/workflows").json()["workflows"]]


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        write_mar(server.store / "double.mar", {"handler.py": MODEL})
        write_war(server, "diamond", DIAMOND)
        response = register(server, "diamond.war")
        assert response.status_code == 200, response.text
        yield server


def run(server, **request):
    return server.inference.post("/wfpredict/diamond", **request)


def test_a_join_gets_each_parent_by_name_and_every_node_gets_the_headers(server):
    expected = {"prepare": {"n": 4}, "double": {"n": 8, "user": "ada"}}
    assert run(server, json={"n": 3}, headers={"x-user": "ada"}).json() == expected
    assert run(server, data={"data": '{"n": 3}'}, headers={"x-user": "ada"}).json() == expected


def test_list_and_describe(server):
    assert "diamond" in workflow_names(server)
    (description,) = server.management.get("/workflows/diamond").json()
    assert (description["workflowName"], description["workflowUrl"]) == ("diamond", "diamond.war")
    assert server.describe("diamond__double")["modelUrl"] == "double.mar"


def test_a_failing_node_is_retried_as_often_as_configured(server, tmp_path):
    once, always = tmp_path / "once", tmp_path / "always"
    assert run(server, json={"n": 0, "log": str(once), "failures": 1}).json()["double"]["n"] == 2
    assert run(server, json={"n": 0, "log": str(always), "failures": 9}).is_server_error
    assert once.read_text() == always.read_text() == "xx"


def test_bad_requests_are_refused(server):
    write_war(server, "cycle", "{models: {}, dag: {prepare: [left], left: [right], right: [left]}}")
    assert register(server, "cycle.war").status_code == 400
    assert register(server, "diamond.war").status_code == 409
    assert register(server, "absent.war").status_code == 404
    assert server.inference.post("/wfpredict/absent", json={}).status_code == 404
    assert "cycle" not in workflow_names(server)


def test_several_leaves_are_keyed_by_name_and_unregistering_removes_the_nodes(server):
    write_war(server, "fork", "{models: {double: {url: double.mar}}, dag: {prepare: [double, left]}}")
    assert register(server, "fork.war", workflow_name="renamed").status_code == 200
    answer = server.inference.post("/wfpredict/renamed", json={"n": 1}, headers={"x-user": "bo"})
    assert answer.json() == {"double": {"n": 4, "user": "bo"}, "left": {"side": "left"}}

    assert server.management.delete("/workflows/renamed").status_code == 200
    assert "renamed" not in workflow_names(server)
    assert server.management.get("/models/renamed__double").status_code == 404
    assert server.inference.post("/wfpredict/renamed", json={"n": 1}).status_code == 404
    assert run(server, json={"n": 1}).status_code == 200


def test_a_node_slower_than_its_timeout_fails_the_request(server, tmp_path):
    assert run(server, json={"n": 0, "log": str(tmp_path / "log"), "stall": 3}).is_server_error
    wait_for(lambda: run(server, json={"n": 0}).is_success, "the node to work again")
