"""Registering, listing and removing workflows, and what a start-up does with them."""

import functools
import http.server
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.archiver import archive_workflow
from tests.app.workflows.support import CHAIN, NODES, deploy, message, register, run, write_war
from tests.conformance import harness
from tests.support.server import Server, wait_for, write_mar

pytestmark = pytest.mark.slow


def listed(server):
    return [each["workflowName"] for each in server.client.get("/workflows").json()["workflows"]]


def test_an_archive_from_the_real_archiver(server, tmp_path):
    (tmp_path / "my flow.yaml").write_text("dag:\n  shout: []\n")
    (tmp_path / "my-steps.py").write_text(
        "def shout(data, context):\n  return data and [data[0]['body'].upper()]"
    )
    archive_workflow(server.store, "real", tmp_path / "my flow.yaml", tmp_path / "my-steps.py")
    response = server.admin.post("/workflows", json={"url": "real.war", "response_timeout": 7})
    assert response.json() == {"status": "Workflow real has been registered and scaled successfully."}
    assert server.client.post("/wfpredict/real", content=b"hi").content == b"HI"
    assert server.describe("real__shout")["responseTimeout"] == 7


def test_the_description_has_each_node_and_only_models_are_listed(server):
    (description,) = server.client.get("/workflows/chain").json()
    assert description["workflowDag"] == "{first=[model], model=[last]}"
    assert [(node["modelName"], node["kind"], node["status"]) for node in description["nodes"]] == [
        ("chain__first", "function", "READY"),
        ("chain__model", "model", "READY"),
        ("chain__last", "function", "READY"),
    ]
    names = [model["modelName"] for model in server.client.get("/models").json()["models"]]
    assert [name for name in names if name.startswith("chain__")] == ["chain__model"]


@pytest.mark.parametrize(
    ("spec", "status", "cause"),
    [
        ("dag: {first: [lats]}", 500, "its function lats (no model has that name)"),
        ("{models: {m: {url: absent.mar}}, dag: {first: [m]}}", 404, "absent.mar is not in the model store"),
        ("{models: {m: {url: broken.mar}}, dag: {first: [m]}}", 500, "ZeroDivisionError: division by zero"),
        ("{models: {m: {url: /etc}}, dag: {first: [m]}}", 404, "allowed_urls does not list it"),
        ("dag: [", 400, "spec.yaml, line 1: not valid YAML"),
        ("dag: {first: [first]}", 400, "spec.yaml: the dag has a cycle"),
    ],
)
def test_a_failed_registration_says_why_and_leaves_nothing(server, spec, status, cause):
    write_mar(server.store / "broken.mar", "1 / 0")
    write_war(server.store / "bad.war", spec)
    before = set(server.tmp.glob("*/*"))
    assert cause in message(register(server, "bad.war"), status)
    assert "bad" not in listed(server)
    assert server.admin.get("/models/bad__first").status_code == 404
    assert set(server.tmp.glob("*/*")) == before


def test_what_is_no_workflow_archive_is_refused(server):
    assert "has no WAR-INF/MANIFEST.json" in message(register(server, "model.mar"), 400)
    assert "not in the workflow store" in message(register(server, "absent.war"), 404)
    assert "cannot be a workflow's name" in message(register(server, "chain.war", workflow_name="a/b"), 400)
    assert "url" in message(server.admin.post("/workflows"), 400)
    assert server.admin.delete("/workflows/absent").json()["type"] == "WorkflowNotFoundException"


def test_changes_need_the_management_key(server):
    assert server.client.post("/workflows", params={"url": "chain.war"}).status_code == 401
    assert server.client.delete("/workflows/chain").status_code == 401


def test_the_model_api_cannot_take_a_node_from_its_workflow(server):
    assert "unregister that instead" in message(server.admin.delete("/models/chain__model"), 409)
    write_mar(server.store / "second.mar", NODES, name="chain__model", version="2.0")
    assert server.register("second.mar").status_code == 409
    assert run(server, "chain").status_code == 200


def test_unregistering_lets_a_request_finish_the_nodes_still_ahead_of_it(server, gate, tmp_path):
    deploy(server, "leaving", "{models: {timeout-ms: 100000}, dag: {first: [last]}}")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, server, "leaving", first={"log": tmp_path / "log", "gate": gate})
        wait_for((tmp_path / "log").exists, "the request to start")
        removal = pool.submit(server.admin.delete, "/workflows/leaving")
        wait_for(lambda: "leaving" not in listed(server), "the name to go")
        assert "being registered or unregistered" in message(register(server, "leaving.war"), 409)
        gate.touch()
        assert running.result().json()["path"] == ["first", "last"]
        assert removal.result().json() == {"status": 'Workflow "leaving" unregistered'}
    assert register(server, "leaving.war").status_code == 200


def test_start_up_loads_workflows_while_the_api_is_off_and_reports_a_bad_one():
    server = Server({"enable_model_api": False, "load_models": [], "load_workflows": ["other=a.war", "all"]})
    server.settings["workflow_store"] = store = server.home
    write_mar(server.store / "model.mar", NODES)
    for name, spec in {"a": CHAIN, "b": CHAIN, "c": "dag:"}.items():
        write_war(store / f"{name}.war", spec)
    with server:
        assert run(server, "other").json()["path"] == ["first", "model", "last"]
        page = server.client.get("/workflows", params={"limit": 1}).json()
        assert (page["workflows"], page["nextPageToken"]) == (
            [{"workflowName": "b", "workflowUrl": "b.war"}],
            "1",
        )
        assert "management key" in page["startupErrors"]["c"]
        assert "it needs a dag" in server.admin.get("/workflows").json()["startupErrors"]["c"]
        assert "could not be opened" in message(run(server, "c"), 503)
        assert "c (workflow) could not be opened" in server.client.get("/readyz").text
        assert register(server, "a.war").status_code == server.admin.delete("/workflows/b").status_code == 405


def test_a_fetched_workflow_survives_a_kill_and_a_start_without_its_model(tmp_path):
    write_war(tmp_path / "far.war", CHAIN)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with Server({"load_models": [], "allowed_urls": [r"http://127\.0\.0\.1:.*"]}) as server:
        model = write_mar(server.store / "model.mar", NODES)
        with http.server.HTTPServer(("127.0.0.1", 0), handler) as origin:
            threading.Thread(target=origin.serve_forever, daemon=True).start()
            url = f"http://127.0.0.1:{origin.server_port}/far.war?signature=secret"
            response = register(server, url, workflow_name="kept", startup_timeout=77)
            origin.shutdown()
        assert response.status_code == 200, response.text
        assert "secret" not in server.admin.get("/workflows").text + server.log

        server.stop(signal.SIGKILL)
        model.rename(tmp_path / "away")
        server.start()
        assert (
            "model.mar is not in the model store"
            in server.admin.get("/workflows").json()["startupErrors"]["kept"]
        )

        server.stop()
        (tmp_path / "away").rename(model)
        server.start()
        assert run(server, "kept").json()["path"] == ["first", "model", "last"]
        assert server.describe("kept__model")["startupTimeout"] == 77

        assert server.admin.delete("/workflows/kept").status_code == 200
        assert [path.name for path in server.store.iterdir()] == ["model.mar"]
        server.stop(signal.SIGKILL)
        server.start()
        assert server.client.get("/workflows").json() == {"workflows": []}
        assert server.client.get("/models").json() == {"models": []}


def test_the_torchserve_command_restores_a_workflow_and_not_its_nodes_as_models():
    with harness.Server(snapshots=True) as server:
        write_mar(server.store / "model.mar", NODES)
        write_war(server.store / "chain.war", CHAIN)
        assert server.management.post("/workflows", params={"url": "chain.war"}).status_code == 200
        server.stop()
        server.start(ts_config=False)
        assert server.inference.post("/wfpredict/chain", json={}).json()["path"] == ["first", "model", "last"]
        assert server.management.get("/workflows/chain").json()[0]["nodes"][1]["status"] == "READY"
        assert "startupErrors" not in server.management.get("/models").json()
