"""Management calls under load, shutdown, and our own background tasks."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.faulty import FAULTY, Model, error_of
from tests.support.server import ROOT, Server, is_gone, wait_for, write_mar


@contextlib.contextmanager
def under_load(model):
    """Yields the answers so far, and a function that waits for more. Every request must succeed."""
    answers, stop = [], threading.Event()

    def client():
        while not stop.is_set():
            answers.append(model.answer("sleep", seconds=0.005))

    def wait_for_more():
        count = len(answers)
        wait_for(lambda: len(answers) > count + 12 or any(future.done() for future in futures))

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(client) for _ in range(4)]
        try:
            wait_for_more()
            yield answers, wait_for_more
            wait_for_more()
        finally:
            stop.set()
    for future in futures:
        future.result()


def test_a_new_version_takes_over_under_load_without_a_failed_request_or_mixed_code(
    server, deploy, isolation
):
    def code(version):
        source = FAULTY.replace('"version": version', '"version": version, "code": late()')
        late = "\n    def late():\n        import model\n        return model.VERSION\n"
        return {"handler.py": source + late, "model.py": f"VERSION = {version!r}"}

    model = deploy(code("1.0"), isolation=isolation)
    with under_load(model) as (answers, wait_for_more):
        write_mar(server.store / "bad.mar", "raise OSError", name=model.name, version="2.0")
        assert server.register("bad.mar", initial_workers=1).status_code == 500
        server.deploy(model.name, code("2.0"), version="2.0", config={"isolation": isolation})
        wait_for_more()
        assert {answer["version"] for answer in answers} == {"1.0"}
        assert server.admin.put(f"/models/{model.name}/2.0/set-default").status_code == 200
        assert server.admin.delete(f"/models/{model.name}/1.0").status_code == 200
    assert {(answer["version"], answer["code"]) for answer in answers} == {("1.0", "1.0"), ("2.0", "2.0")}


def test_scaling_under_load_fails_no_request(server, deploy, isolation):
    model = deploy(isolation=isolation)
    with under_load(model) as (_, wait_for_more):
        for workers in (3, 1, 2, 1):
            params = {"min_worker": workers, "synchronous": True}
            assert server.admin.put(f"/models/{model.name}", params=params).status_code == 200
            assert model.placements() == [(isolation, "READY")] * workers
            wait_for_more()


@pytest.mark.parametrize("call", ["unregister", "scale to zero"])
def test_a_model_that_is_going_first_answers_what_it_accepted(server, deploy, isolation, gate, call):
    model = deploy(isolation=isolation)
    method, query = ("DELETE", "") if call == "unregister" else ("PUT", "?min_worker=0&synchronous=true")
    path = f"/models/{model.name}"
    with ThreadPoolExecutor() as pool, model.queued(gate, [{"n": 1}, {"n": 2}]) as futures:
        going = pool.submit(server.admin.request, method, path + query)
        wait_for(lambda: '"READY",\n    "defaultVersion' not in server.admin.get(path).text)
        assert model.ask().status_code == (404 if call == "unregister" else 503)
    assert [future.result().json()["n"] for future in futures] == [1, 2]
    assert going.result().status_code == 200


def test_a_model_that_is_going_still_answers_those_queued_behind_a_death(server, deploy, isolation, gate):
    model = deploy(isolation=isolation)
    with ThreadPoolExecutor() as pool, model.queued(gate, [{"do": "sys_exit"}, {"n": 1}]) as (_, behind):
        going = pool.submit(server.admin.delete, f"/models/{model.name}")
        wait_for(lambda: server.admin.get(f"/models/{model.name}").status_code == 404)
    assert (behind.result().json().get("n"), going.result().status_code) == (1, 200)


def test_sigterm_turns_unready_finishes_the_requests_in_hand_and_leaves_nothing(isolation, gate):
    with Server(args=["--timeout-lame-duck", "2"]) as server:
        model = Model(server, isolation=isolation)
        family = psutil.Process(server.process.pid).children(recursive=True)
        with model.queued(gate, [{"n": 1}, {"n": 2}]) as futures:
            server.process.terminate()
            wait_for(lambda: "shutting down" in server.client.get("/readyz").text)
        assert [future.result().json()["n"] for future in futures] == [1, 2]
        server.process.wait(60)
        wait_for(lambda: all(map(is_gone, family)), "the children to go")
        assert list(server.tmp.iterdir()) == []
        assert "Traceback" not in server.log


def test_sigterm_leaves_nothing_of_the_fork_server():
    with Server({"start_method": "forkserver"}) as server:
        Model(server, isolation="process")
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.stop()
        assert list(server.tmp.iterdir()) == []
        wait_for(lambda: all(map(is_gone, family)), "the children to go")


def test_a_child_that_is_let_go_releases_its_semaphores():
    source = "import multiprocessing; lock = multiprocessing.RLock()\ndef handle(data, context): pass"
    with Server() as server:
        Model(server, source, isolation="process")
        server.process.terminate()
        server._reader.join(60)  # Python's resource tracker has the last word.
        assert "Finished server process" in server.log and "leaked semaphore" not in server.log


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_has_a_limit_and_still_answers_everyone(isolation, gate, signum):
    with Server({"shutdown_timeout": 0.5}) as server:
        model = Model(server, isolation=isolation)
        with model.queued(gate, [{"n": 1}]) as (waiting,):
            assert server.stop(signum) in (0, -signal.SIGTERM)  # uvicorn raises SIGTERM again.
        assert "shutdown_timeout (0.5 s)" in error_of(waiting.result(), 503)
        assert list(server.tmp.iterdir()) == []


def test_a_second_ctrl_c_exits_without_waiting_and_takes_the_children(gate):
    with Server({"shutdown_timeout": 3600}) as server, ThreadPoolExecutor() as pool:
        for isolation in "thread", "process":
            pool.submit(Model(server, isolation=isolation).ask, "gate", gate=gate.with_name(isolation))
            wait_for(gate.with_name(isolation).exists)
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal.SIGINT)
        server.wait_log("Waiting for connections")
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
        wait_for(lambda: all(map(is_gone, family)), "the children to go")


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("app.registry.registry.Registry.load_at_startup", "start-up has died"),
        ("workers.pools.watchdog.Watchdog._check_threads", "the watchdog failed"),
    ],
)
def test_a_background_task_that_dies_fails_livez(target, reason):
    server = Server(app="sabotaged:app", env={"PYTHONPATH": ROOT})
    write_mar(server.store / "m.mar", FAULTY)
    (server.home / "sabotaged.py").write_text(
        "from unittest.mock import patch\nfrom app.main import app\n"
        f"patch({target!r}, side_effect=ZeroDivisionError).start()\n"
    )
    server._has_started = lambda: "startup complete" in server.log
    with server:
        server.wait_log("ZeroDivisionError")
        server.wait_log("running on")
        wait_for(lambda: reason in server.client.get("/livez").text)
        assert server.client.get("/livez").status_code == 500


@pytest.mark.parametrize("old", [{}, {"asyncCommunication": True}], ids=["plain", "async"])
def test_workers_keep_their_own_batch_size_while_a_reload_brings_another(old):
    source = FAULTY.replace('[row["body"] for row in data]', '[data[0]["body"]]')
    with Server({"reload": True}) as server:
        model = Model(server, source, **old)
        write_mar(server.tmp / "new.mar", "def handle(", name=model.name, config={"batchSize": 4})
        (server.tmp / "new.mar").replace(server.store / f"{model.name}.mar")
        server.wait_log("the previous code keeps serving")
        server.client.timeout = 20
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda n: model.answer(n=n)["n"], range(16))) == list(range(16))
