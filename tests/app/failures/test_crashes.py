"""The server's own crashes are stored, whether or not another server starts."""

import os
import signal

import httpx
import pytest

from app.failures.crashes import open_store
from app.failures.store import NotFound
from tests.faults.test_supervisor import Supervised
from tests.support.faulty import FAULTY, Model, line_of
from tests.support.server import Server, wait_for
from tests.support.several import Several


def crash(server, model, do):
    headers = {"X-Request-ID": "the-clients-id", "Authorization": "Bearer hush-hush-hush"}
    with pytest.raises(httpx.TransportError):
        server.predict(model.name, json={"do": do, "note": "quokka"}, headers=headers)


def on_disk(server):
    return b"".join(file.read_bytes() for file in server.state.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("do", "keep", "kind", "type_", "line"),
    [
        ("segfault", True, "crash", "SIGSEGV", "string_at"),
        ("segfault", False, "crash", "SIGSEGV", "string_at"),
        ("os_exit", True, "crash", "Killed", None),
        pytest.param("backtrack", True, "freeze", "Frozen", "re.match", marks=pytest.mark.slow),
    ],
)
def test_a_thread_that_ends_the_server_is_listed_with_no_server_running(do, keep, kind, type_, line):
    with Server({"keep_failed_requests": keep}) as server:
        model = Model(server, responseTimeout=2)
        model.answer(note="wombat")
        crash(server, model, do)
        server.process.wait()
        store = open_store(server.state)
        (failure,) = store.search().failures
        assert (failure.label, failure.kind, failure.type) == (f"{model.name}/1.0", kind, type_)
        assert store.get("the-clients-id") == open_store(server.state).get(failure.request_ids[0]) == failure
        assert line is None or failure.location.endswith(f"handler.py:{line_of(FAULTY, line)}")
        assert failure.origin.source == f"{model.name}.mar" and {"python", "torch"} <= failure.versions.keys()
        assert [word in on_disk(server) for word in (b"quokka", b"wombat", b"hush")] == [keep, False, False]
        if keep:
            assert [b"quokka" in each.fields[0].data for each in store.kept(failure.id).requests] == [True]
        else:
            with pytest.raises(NotFound, match="keep_failed_requests is off"):
                store.kept(failure.id)


def test_a_kill_that_nothing_survives_is_listed_too():
    with Server() as server:
        assert open_store(server.state).search().failures == []
        server.stop(signal.SIGKILL)
        (failure,) = open_store(server.state).search().failures
        assert (failure.model, failure.kind, failure.type) == ("", "crash", "Killed")


def test_the_next_server_says_why_it_started_and_a_repeated_crash_is_grouped():
    with Supervised() as server:
        model = Model(server, isolation="thread")
        for count in 1, 2:
            server.wait_ready(model.name)
            crash(server, model, "segfault")
            listing = server.admin.get("/failures").json()
            (failure,) = listing["failures"]
            assert (failure["modelName"], failure["count"]) == (model.name, count)
            assert listing["server"]["lastEnd"] == {
                "time": failure["time"],
                "how": "crash",
                "failure": failure["id"],
            }
        server.wait_log(f"failure={failure['id']}")


@pytest.mark.slow
def test_several_processes_share_one_store():
    with Several(isolation="process") as server:
        model = Model(server, params={"initial_workers": 3})
        with server.lines() as lines:
            for line in lines * 5:
                line.call("POST", f"/predictions/{model.name}", {"do": "fail"})

        def counts():
            return {each["type"]: each["count"] for each in server.admin.get("/failures").json()["failures"]}

        wait_for(lambda: counts() == {"ValueError": 15}, "every repeat")
        os.kill(server.pids()[2], signal.SIGKILL)
        server.wait_log("starts again")
        assert counts() == {"SIGKILL": 1, "ValueError": 15}
        wait_for(lambda: len(list(server.state.glob("failures/running/*"))) == 3, "the process to come back")
        assert server.stop() == 0
        assert [end.how for end in open_store(server.state).ends()] == ["stop", "crash"]
