"""Submitting, following, cancelling and listing jobs, on a real server."""

import gzip
import http.client
import json
import os
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from relight.testing import Client
from tests.app.workflows.support import write_war
from tests.support.faulty import FAULTY, error_of
from tests.support.jobs import ASYNC, Job, held_at, submit, with_faulty_models
from tests.support.server import ECHO, KEY, Server, free_port, wait_for, write_mar
from tests.support.several import Several
from tests.support.wire import connect, head

STREAMS = """
    from ts.handler_utils.utils import send_intermediate_predict_response as send

    def handle(data, context):
        if data:
            for piece in "one", "two":
                send([piece], context.request_ids, "", 200, context)
            if data[0]["body"] == b"fail":
                raise ValueError
            return ["three"]
"""
HEADERS = """
    def handle(data, context):
        return data and [dict(context.get_all_request_header(0))]
"""
PAGE = """
    def handle(data, context):
        if data:
            context.set_response_content_type(0, "text/html")
            context.set_response_header(0, "x-own", "kept")
            context.set_response_status(int(data[0]["body"]), "", 0)
            return [b"<p>\\x00\\xff</p>"]
"""


def chunks_of(server, path):
    """The sizes of the chunks on the wire, up to the last, empty one if that comes."""
    with connect(server) as sock:
        sock.sendall(head(path, "Connection: close", method="GET"))
        return sock.makefile("rb").read().partition(b"\r\n\r\n")[2].split(b"\r\n")[1::2]


def test_a_server_that_has_had_no_job_has_no_store(server):
    assert server.admin.get("/jobs").json() == {"jobs": []}
    assert "no such job" in error_of(server.client.get(f"/jobs/{'0' * 32}"), 404)
    assert not (server.state / "jobs").exists()


def test_a_job_goes_from_queued_to_its_result(server, deploy, gate):
    model = deploy()
    first = held_at(gate, server, model.name, n=1)
    response = server.predict(
        model.name, json={"n": 2}, headers={"Prefer": "handling=lenient, Respond-Async"}
    )
    second = Job(server.client, response)

    assert second.path == f"/jobs/{second.id}" and response.headers["preference-applied"] == "respond-async"
    assert (first.get()["status"], second.get(wait=0.01)["status"]) == ("running", "queued")
    assert (first.get()["version"], second.get()["version"]) == ("1.0", None)
    assert "still queued" in error_of(server.client.get(f"{second.path}/result"), 409)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.client.get, second.path, headers={"Prefer": "wait=100"})
        gate.unlink()
        done = waiting.result().json()
    assert done["status"] == "succeeded" and done["error"] is None and done["attempts"] == 1
    assert (done["model"], done["version"]) == (model.name, "1.0")
    assert done["request_id"] == response.headers["x-request-id"]
    assert done["created_at"] <= done["started_at"] <= done["finished_at"]
    assert (first.answer()["n"], second.answer()["n"]) == (1, 2)
    assert second.result().headers["x-model-version"] == "1.0"


def test_the_store_is_private(server, deploy):
    submit(server, deploy().name).ended()
    folder = server.state / "jobs"
    modes = {stat.S_IMODE(file.stat().st_mode) for file in folder.glob("jobs.db*")}
    assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})


@pytest.mark.parametrize(("status", "outcome"), [(201, "succeeded"), (418, "failed")])
def test_the_result_has_the_handlers_status_type_and_headers(server, deploy, status, outcome):
    job = Job.submit(server.client, f"/predictions/{deploy(PAGE).name}", content=str(status))
    result = job.result()
    assert (result.status_code, result.content) == (status, b"<p>\x00\xff</p>")
    assert (result.headers["content-type"], result.headers["x-own"]) == ("text/html", "kept")
    assert result.headers["content-security-policy"] == "sandbox"
    assert job.get()["status"] == outcome


@pytest.mark.parametrize("do", ["fail", "refuse", "segfault", "sleep"])
def test_a_failure_is_the_one_that_a_client_would_have_had(server, deploy, tmp_path, do):
    model = deploy(isolation="process", responseTimeout=1 if do == "sleep" else 100, splitFailedBatches=True)
    online = model.ask(do)
    job = submit(server, model.name, do, seen=tmp_path / "seen", n=1)
    found, result = job.ended(), job.result()

    expected = json.loads(online.text.replace(online.headers["x-request-id"], found["request_id"]))
    assert (result.status_code, result.json()) == (online.status_code, expected)
    assert (found["status"], found["error"]) == ("failed", expected)
    assert (tmp_path / "seen").read_text() == "1\n" * (3 if do == "segfault" else 1)


@pytest.mark.parametrize(("repeatable", "outcome"), [(False, "failed"), (True, "succeeded")])
def test_a_job_whose_worker_is_killed_runs_again_only_if_it_may(server, deploy, gate, repeatable, outcome):
    model = deploy(isolation="process", splitFailedBatches=repeatable)
    job = held_at(gate, server, model.name)
    os.kill(model.describe()["workers"][0]["pid"], signal.SIGKILL)
    gate.unlink()
    if repeatable:
        wait_for(gate.exists, "the job to run again")
        gate.unlink()
    assert (job.ended()["status"], job.get()["attempts"]) == (outcome, 1 + repeatable)


def test_a_job_stays_queued_while_its_model_wakes_or_has_an_online_request(server, deploy, gate):
    gate.touch()
    model = deploy(lazy=True, handler={"loading_while": str(gate)})
    job = submit(server, model.name)
    wait_for(lambda: "is loading" in job.get().get("waiting_because", ""), "the model to wake")
    gate.unlink()
    assert job.answer()

    with model.queued(gate, []):
        job = submit(server, model.name)
        assert job.get(wait=0.2)["status"] == "queued"
    assert job.answer()


@pytest.mark.slow
def test_a_job_is_not_starved_by_online_clients(server, deploy):
    model, done = deploy(), threading.Event()

    def keep_busy():
        while not done.is_set():
            model.answer("sleep", seconds=0.05)

    with ThreadPoolExecutor() as pool:
        try:
            clients = [pool.submit(keep_busy) for _ in range(4)]
            wait_for(lambda: model.describe()["jobQueueStatus"]["pendingRequests"], "a backlog")
            assert submit(server, model.name, n=1).answer()["n"] == 1
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 4


def test_a_streams_pieces_are_kept_and_one_that_broke_off_never_looks_whole(server, deploy):
    path = f"/predictions/{deploy(STREAMS).name}"
    whole, broken = (Job.submit(server.client, path, content=body) for body in ("", "fail"))

    assert (whole.ended()["status"], broken.ended()["status"]) == ("succeeded", "failed")
    assert broken.get()["error"]["code"] == 503
    assert chunks_of(server, f"{whole.path}/result") == [b"one", b"two", b"three", b""]
    assert chunks_of(server, f"{broken.path}/result") == [b"one", b"two"]
    with pytest.raises(httpx.RemoteProtocolError):
        broken.result()


def test_the_request_is_kept_whole(server, deploy):
    typed = deploy("def predict(text: str, times: int = 1): return text * times").name
    path, zipped = f"/predictions/{typed}?times=2", {"Content-Encoding": "gzip", "Content-Type": "text/plain"}
    assert Job.submit(server.client, path, zipped, content=gzip.compress("é".encode())).result().text == "éé"
    assert Job.submit(server.client, path, files={"text": ("a.txt", b"a")}).result().text == "aa"

    sent = {"X-Own": b"caf\xe9", "X-Leak": KEY}
    seen = Job.submit(server.admin, f"/predictions/{deploy(HEADERS).name}", sent).answer()
    assert seen["X-Own"] == "café" and "prefer" not in str(seen).lower() and KEY not in str(seen)


def test_the_servers_key_is_never_stored(server, deploy):
    model = deploy()
    server.admin.put(f"/models/{model.name}", params={"min_worker": 0, "synchronous": True})
    job = Job.submit(server.admin, f"/predictions/{model.name}", json={"n": "stored-marker"})
    stored = b"".join(file.read_bytes() for file in (server.state / "jobs").iterdir())
    assert b"stored-marker" in stored and KEY.encode() not in stored

    assert "zero workers" in job.get()["waiting_because"]
    server.admin.put(f"/models/{model.name}", params={"min_worker": 1})
    assert job.answer()["n"] == "stored-marker"


def test_what_is_wrong_from_the_start_is_refused_at_once(server, deploy):
    assert "not found" in error_of(server.predict("nobody", headers=ASYNC), 404)
    assert "no version" in error_of(server.predict(f"{deploy().name}/7", headers=ASYNC), 404)
    stateful = deploy(sequenceBatching=True).name
    assert "sequenceBatching, which cannot go with jobs" in error_of(
        server.predict(stateful, headers=ASYNC), 400
    )
    hook = ASYNC | {"X-Webhook-URL": server.url}
    assert "webhook_urls" in error_of(server.predict(deploy().name, headers=hook), 403)
    assert server.client.get("/ping", headers=ASYNC).status_code == 200
    assert server.client.post("/v1/embeddings", headers=ASYNC, content="{").json()["error"]["message"]


def test_a_job_that_names_no_version_gets_the_one_that_is_the_default_when_it_starts(server, gate):
    for version in "1", "2":
        server.deploy("versions", FAULTY, version=version)
    held_at(gate, server, "versions")
    pinned, unpinned = submit(server, "versions/1"), submit(server, "versions")
    server.admin.put("/models/versions/2/set-default")

    assert (unpinned.answer()["version"], unpinned.get()["version"]) == ("2", "2")
    assert pinned.get()["status"] == "queued"
    gate.unlink()
    assert pinned.answer()["version"] == "1"


def test_jobs_are_batched_and_one_models_backlog_holds_up_no_other(server, deploy, gate):
    busy, other = deploy(batchSize=4, maxBatchDelay=100_000, strictBatchDelay=True), deploy()
    with ThreadPoolExecutor() as pool:
        first = [
            pool.submit(held_at, gate, server, busy.name),
            *(submit(server, busy.name) for _ in range(3)),
        ]
        first[0].result()
    waiting = [submit(server, busy.name, n=n) for n in range(8)]

    assert submit(server, other.name, n="other").answer()["n"] == "other"
    assert {job.get()["status"] for job in waiting} == {"queued"}
    gate.unlink()
    assert [(each["n"], each["batch"]) for each in map(Job.answer, waiting)] == [(n, 4) for n in range(8)]


def test_delete_cancels_a_job_and_then_removes_it(server, deploy, gate, tmp_path):
    model, seen = deploy(), tmp_path / "seen"
    running, queued = held_at(gate, server, model.name), submit(server, model.name, seen=seen, n="cancelled")

    for job in queued, running:
        answer = server.client.delete(job.path).json()
        assert (answer["status"], answer["removed"]) == ("cancelled", False)
    gate.unlink()
    submit(server, model.name, seen=seen, n="next").ended()

    assert seen.read_text() == "next\n" and running.get()["status"] == "cancelled"
    assert "cancelled" in error_of(running.result(), 410)
    assert server.client.delete(running.path).json()["removed"] is True
    assert (
        server.client.get(running.path).status_code == server.client.delete(running.path).status_code == 404
    )


def test_an_idempotency_key_makes_retries_one_job(server, deploy, tmp_path):
    model, seen, key = deploy(), tmp_path / "seen", {"Idempotency-Key": "order 1"}
    with ThreadPoolExecutor(8) as pool:
        tries = list(pool.map(lambda _: submit(server, model.name, headers=key, seen=seen, n=1), range(8)))
    tries[0].ended()
    server.admin.delete(f"/models/{model.name}")
    tries.append(submit(server, model.name, headers=key, seen=seen, n=1))
    assert len({job.id for job in tries}) == 1 and seen.read_text() == "1\n"

    path = f"/predictions/{deploy(ECHO).name}"
    assert "different request" in error_of(server.client.post(path, headers=ASYNC | key), 422)
    assert "characters" in error_of(server.client.post(path, headers=ASYNC | {"Idempotency-Key": ""}), 400)
    form, key = {"files": {"body": b"x"}}, {"Idempotency-Key": "order 2"}
    ours = {Job.submit(server.client, path, key, **form).id for _ in range(2)}
    theirs = {Job.submit(server.client, path, key | {"Authorization": "Basic other"}, **form).id}
    assert len(ours) == 1 and ours != theirs != {Job.submit(server.admin, path, key, **form).id}


def test_the_list_comes_newest_first_in_pages(server, deploy):
    name = deploy().name
    ids = [submit(server, name, do).ended()["id"] for do in ("nothing", "fail", "nothing")]

    def page(**params):
        found = server.admin.get("/jobs", params={"model": name, **params}).json()
        return [job["id"] for job in found["jobs"]], found.get("next_page_token")

    newest, token = page(limit=2)
    assert (newest, page(next_page_token=token)) == (ids[:0:-1], (ids[:1], None))
    assert page(status="failed")[0] == ids[1:2] and page(model="' OR 1 --\0")[0] == []
    assert "status" in error_of(server.admin.get("/jobs", params={"status": "done"}), 400)
    line = f'relight_jobs{{model_name="{name}",status="succeeded"}} 2'
    wait_for(lambda: line in server.admin.get("/metrics").text, "the metric")


def test_with_no_key_a_job_is_for_whoever_has_its_id(server, deploy):
    name = deploy().name
    anonymous, managements = submit(server, name), Job.submit(server.admin, f"/predictions/{name}", json={})

    assert "needs the management key" in error_of(server.client.get("/jobs"), 401)
    assert server.admin.get(anonymous.path).status_code == 200
    for method, end in ("GET", ""), ("GET", "/result"), ("DELETE", ""):
        assert server.client.request(method, managements.path + end).status_code == 404


def test_a_job_is_visible_only_to_its_key_and_to_management():
    with with_faulty_models({"inference_key": "for-inference"}) as server:
        assert server.predict("once", headers=ASYNC).status_code == 401
        server.client.headers["Authorization"] = "Bearer for-inference"
        own, other = submit(server, "once"), Job.submit(server.admin, "/predictions/once", json={})

        def listed(client):
            return [job["id"] for job in client.get("/jobs").json()["jobs"]]

        assert (listed(server.client), listed(server.admin)) == ([own.id], [other.id, own.id])
        assert own.answer() and server.client.get(other.path).status_code == 404
        assert server.client.get(own.path, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_with_several_processes_and_no_keys_only_the_management_port_lists_jobs():
    address = f"http://127.0.0.1:{free_port()}"
    with Several(authorization="off", management_address=address) as server, server.lines() as lines:
        server.admin.base_url = address
        server.deploy("streams", STREAMS)
        paths = [
            line.call("POST", "/predictions/streams", {}, headers=ASYNC).headers["location"] for line in lines
        ]
        for line, path in zip(lines, reversed(paths), strict=True):
            assert line.call("GET", f"{path}/result?wait=100").body == "onetwothree"
            assert line.call("GET", "/jobs").status == 403
        assert len(server.admin.get("/jobs").json()["jobs"]) == 3

        broken = Job.submit(server.client, "/predictions/streams", content="fail")
        for line in lines:
            with pytest.raises(http.client.IncompleteRead):
                line.call("GET", f"{broken.path}/result?wait=100")


def test_a_workflow_runs_as_a_job():
    server = Server({"load_models": []}, args=["--root-path", "/behind"])
    server.settings["workflow_store"] = server.store
    write_mar(server.store / "echo.mar", ECHO)
    write_war(server.store / "flow.war", json.dumps({"models": {"a": {"url": "echo.mar"}}, "dag": {"a": []}}))
    with server:
        assert server.admin.post("/workflows", params={"url": "flow.war"}).status_code == 200
        job = Job.submit(server.client, "/wfpredict/flow", content="through")
        assert job.path == f"/behind/jobs/{job.id}"
        job.path = job.path.removeprefix("/behind")
        assert (job.result().text, job.get()["workflow"]) == ("through", "flow")


def test_a_handlers_unit_test_can_submit_a_job(tmp_path):
    (handler := tmp_path / "shout.py").write_text("def predict(text: str): return text.upper()")
    with Client(handler) as client:
        assert Job(client, client.post(json={"text": "a"}, headers=ASYNC)).result().text == "A"
