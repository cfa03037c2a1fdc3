"""What a running server stores of its models' failures, and who may read it."""

import platform
import sqlite3
import stat
import textwrap
from contextlib import closing

import jsonschema
import psutil
import pytest

from app.failures.crashes import open_store
from app.failures.store import NotFound
from tests.support.faulty import FAULTY, Model, error_of, line_of
from tests.support.server import KEY, Server, wait_for, write_mar
from workers import host

QUOTING = """
    def handle(data, context):
        if data:
            raise ValueError(f"cannot read {data} from {context.get_all_request_header(0)}")
"""


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


def failures(server, **query):
    response = server.admin.get("/failures", params=query)
    assert response.status_code == 200, response.text
    return response.json()["failures"]


def on_disk(server):
    return b"".join(file.read_bytes() for file in server.state.rglob("*") if file.is_file())


def bodies(server, name):
    if server.process:
        failures(server)  # It answers once it has written.
    return [request.fields[0].data for request in open_store(server.state).kept(name).requests]


@pytest.mark.parametrize(
    ("do", "isolation", "kind", "type_", "line"),
    [
        ("fail", "thread", "handler", "ValueError", "raise ValueError"),
        ("lock", "thread", "timeout", "Timeout", None),
        ("sleep", "process", "timeout", "Timeout", 'time.sleep(job.get("seconds"'),
        ("segfault", "process", "death", "SIGSEGV", "string_at"),
    ],
)
def test_each_failure_is_stored_with_its_cause_and_its_request(server, do, isolation, kind, type_, line):
    timeout_s = 0.3 if kind == "timeout" else 60
    model = Model(server, isolation=isolation, responseTimeout=timeout_s, keepFailedRequests=True)
    request_id = model.ask(do).headers["x-request-id"]
    described = model.last_failure()
    (failure,) = failures(server, model=model.name)
    assert (failure["kind"], failure["type"], failure["modelVersion"]) == (kind, type_, "1.0")
    assert (failure["id"], failure["requestId"], failure["keptRequests"]) == (described["id"], request_id, 1)
    assert f"in {do}" in failure["traceback"] and failure["file"].endswith("handler.py")
    assert line is None or failure["line"] == line_of(FAULTY, line)
    assert failure["versions"]["python"] == platform.python_version() and "torch" in failure["versions"]
    assert f"failure={failure['id']}" in model.wait_logged("ERROR")
    assert bodies(server, request_id) == [b'{"do":"%s"}' % do.encode()]


def test_a_failed_load_is_stored_with_what_it_takes_to_load_it_again(server):
    write_mar(server.store / "broken.mar", "import not_installed")
    assert server.register("broken.mar", initial_workers=1, batch_size=3).status_code == 500
    (failure,) = failures(server, model="broken", kind="load")
    assert (failure["missingPackage"], failure["notKept"]) == ("not_installed", "No request was in hand")
    origin = open_store(server.state).get(failure["id"]).origin
    assert origin.settings.items() >= {"url": "broken.mar", "batch_size": 3, "version": "1.0"}.items()
    assert origin.server["model_store"] == str(server.store) and len(origin.digest) == 64


def test_the_versions_are_those_that_the_worker_imported(server):
    files = {
        "handler.py": "import xgboost\n" + textwrap.dedent(FAULTY),
        "xgboost.py": "__version__ = '0.own'",
    }
    model = Model(server, files, isolation="process")
    for do in "fail", "os_exit":
        model.ask(do)
    assert [each["versions"]["xgboost"] for each in failures(server, model=model.name)] == ["0.own"] * 2


def test_by_default_no_body_or_header_reaches_the_disk_even_where_the_message_quotes_it(server):
    model = Model(server, QUOTING)
    for number in range(3):
        headers = {"X-Patient": f"Zebulon{number}", "X-Request-ID": f"order/{number}"}
        error_of(server.predict(model.name, json={"note": f"quokka{number} Żółw"}, headers=headers), 503)
    (failure,) = failures(server, model=model.name)
    assert failure["count"] == 3 and failure["firstTime"] <= failure["time"]
    assert failure["message"].startswith("cannot read [{'body': {'[input]': '[input]'}}] from")
    assert "keep_failed_requests is off" in failure["notKept"]
    assert not any(word.encode() in on_disk(server) for word in ("quokka", "Zebulon", "Żółw"))
    assert "quokka2" in model.last_failure()["message"]  # That one is only in memory.
    assert server.admin.get("/failures/order/0").json() == failure
    with pytest.raises(NotFound, match="keep_failed_requests is off"):
        bodies(server, failure["id"])


def test_credentials_are_not_kept_with_a_request(server):
    model = Model(server, QUOTING, keepFailedRequests=True)
    names = "Authorization", "Proxy-Authorization", "Cookie", "X-API-Key", "X-Auth-Token"
    headers = {name: f"kind=hush-{name}" for name in names} | {"X-Colour": "mauve", "Api-Key": "hush"}
    headers["Referer"] = "https://ann:hush-login@example.com/a?sig=hush-query"
    query = {"access_token": "hush-parameter", "max_tokens": 5}
    server.predict(model.name, content=f"with {KEY}", params=query, headers=headers)
    (failure,) = failures(server, model=model.name)
    kept = open_store(server.state).kept(failure["id"])
    assert [field[:2] for field in kept.requests[0].fields] == [
        ("body", b"with [removed]"),
        ("max_tokens", b"5"),
    ]
    assert (b"x-colour", b"mauve") in kept.requests[0].headers and "mauve" in failure["message"]
    assert {"header cookie", "header referer", "field access_token", "field body"} <= set(kept.removed)
    assert b"hush" not in on_disk(server) and KEY.encode() not in on_disk(server)


@pytest.mark.parametrize("split", [True, False])
def test_the_guilty_request_is_kept_or_else_its_whole_batch(server, tmp_path, split):
    model = Model(server, batchSize=3, maxBatchDelay=0, splitFailedBatches=split, keepFailedRequests=True)
    with model.queued(tmp_path / "gate", [{"n": 0}, {"do": "fail"}, {"n": 2}]) as futures:
        pass
    kept = bodies(server, futures[1].result().headers["x-request-id"])
    assert [b"fail" in body for body in kept] == ([True] if split else [False, True, False])


def test_a_step_of_a_sequence_says_so(server):
    model = Model(server, sequenceBatching=True)
    server.predict(model.name, json={"do": "fail"}, headers={"ts_request_sequence_id": "a"})
    assert [failure["role"] for failure in failures(server, model=model.name)] == ["sequence"]


def test_the_text_and_a_search_in_it_need_the_management_key(server):
    model = Model(server)
    request_id = model.ask("fail").headers["x-request-id"]
    (failure,) = failures(server, model=model.name, q="BAD INPUT at /secret")
    assert failures(server, model=model.name, q="bad%input") == failures(server, since="2999-01-01") == []
    (public,) = server.client.get("/failures", params={"request_id": request_id}).json()["failures"]
    assert public == server.client.get(f"/failures/{failure['id']}").json()
    assert public.items() <= failure.items()
    assert failure.keys() - public.keys() >= {"message", "traceback", "file", "source", "clientRequestIds"}
    refusals = {error_of(server.client.get("/failures", params={"q": q}), 401) for q in ("bad", "absent")}
    assert len(refusals) == 1
    assert "kind" in error_of(server.admin.get("/failures?kind=other"), 400)
    assert "No failure" in error_of(server.admin.get("/failures/%00%ff"), 404)
    components = server.client.get("/openapi.json").json()["components"]
    schema = components["schemas"]["StoredFailure"]
    jsonschema.validate(failure, schema | {"components": components, "additionalProperties": False})


def test_only_its_owner_can_read_the_store(server):
    Model(server).ask("fail")
    assert failures(server)
    folder = server.state / "failures"
    modes = {(each.is_dir(), stat.S_IMODE(each.stat().st_mode)) for each in (folder, *folder.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_store_that_does_not_answer_holds_up_no_request_and_loses_no_failure(server):
    model = Model(server)
    model.ask("fail")
    assert failures(server, model=model.name)
    with closing(sqlite3.connect(server.state / "failures/failures.db", timeout=60)) as other:
        other.execute("BEGIN EXCLUSIVE")
        ids = [model.ask("fail").headers["x-request-id"] for _ in range(30)]
        assert model.answer(n=1)["n"] == 1
    assert {server.admin.get(f"/failures/{each}").json()["count"] for each in (ids[0], ids[-1])} == {31}


@pytest.mark.skipif(not host.LINUX, reason="only Linux limits the files of a running process")
def test_on_a_full_disk_a_failure_is_stored_without_its_request_or_once_there_is_room():
    with Server({"keep_failed_requests": True}) as server:
        model, process = Model(server), psutil.Process(server.process.pid)
        for room, count in (200_000, 1), (0, 1), (psutil.RLIM_INFINITY, 3):
            process.rlimit(psutil.RLIMIT_FSIZE, (room, psutil.RLIM_INFINITY))
            error_of(model.ask("fail", padding="x" * 10**6), 503)
            listing = server.admin.get("/failures").json()
            (failure,) = listing["failures"]
            assert (failure["count"], "warning" in listing) == (count, room == 0)
            assert ("the disk was full" in failure.get("notKept", "")) == (count == 1)
        server.stop()
        assert server.log.count("Cannot use") == 1


def test_a_damaged_store_is_set_aside_and_that_is_said_once(server):
    model = Model(server)
    model.ask("fail")
    assert failures(server)
    (server.state / "failures/failures.db").write_bytes(b"not a database" * 1000)
    for count in 1, 2:
        error_of(model.ask("fail"), 503)
        assert [failure["count"] for failure in failures(server)] == [count]
    server.wait_log("is damaged")
    assert server.log.count("is damaged") == 1 and (server.state / "failures/damaged.db").exists()


def test_failures_outlast_a_restart_and_kept_requests_expire_while_nothing_fails():
    with Server({"reload": True, "models": [{"name": "absent", "url": "absent.mar"}]}) as server:
        assert server.admin.get("/failures").json()["server"]["restarted"] is False
        model = Model(server, QUOTING)
        server.predict(model.name, content=b"quokka")
        server.stop()
        assert bodies(server, open_store(server.state).search(kind="handler").failures[0].id) == [b"quokka"]
        server.settings["failed_request_retention"] = 1
        server.start()
        server.predict(model.name, content=b"quokka again")
        listing = server.admin.get("/failures").json()
        assert [(each["type"], each["count"]) for each in listing["failures"]] == [
            ("ValueError", 2),
            ("CannotOpen", 2),
        ]
        assert listing["server"]["restarted"] and listing["server"]["lastEnd"]["how"] == "stop"
        wait_for(lambda: b"quokka" not in (server.state / "failures/failures.db").read_bytes(), "its removal")
        assert "failed_request_retention" in failures(server)[0]["notKept"]


def test_a_state_folder_that_cannot_be_written_costs_no_answer_and_is_said_once(tmp_path):
    (tmp_path / "file").touch()
    with Server({"state_dir": tmp_path / "file/state", "snapshots": False}) as server:
        model = Model(server)
        for _ in range(3):
            error_of(model.ask("fail"), 503)
            assert "Not a directory" in server.admin.get("/failures").json()["warning"]
        assert str(tmp_path) not in server.client.get("/failures").text
        server.stop()
        assert server.log.count("Failures are not being stored") == 1
