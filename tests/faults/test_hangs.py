import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.faulty import FAULTY, Model, error_of, line_of
from tests.support.server import Server, wait_for


def test_a_hung_request_gets_a_504_and_a_fresh_worker_serves_those_behind_it(server, deploy, isolation, gate):
    model, bystander = deploy(isolation=isolation, responseTimeout=2), deploy()
    before, bystander_before = model.answer(), bystander.answer()

    with model.queued(gate, [{"do": "sleep"}, {"n": 1}, {"n": 2}]) as (hung, *behind):
        pass

    message = error_of(hung.result(), 504)
    assert "responseTimeout (2 s)" in message and hung.result().headers["x-request-id"] in message
    after = [future.result().json() for future in behind]
    assert [answer["n"] for answer in after] == [1, 2]
    assert after[0]["import"] != before["import"] and after[0]["instance"] != before["instance"]
    assert bystander.answer() == bystander_before
    line = line_of(FAULTY, "3600")
    assert (model.last_failure()["kind"], model.last_failure()["line"]) == ("timeout", line)
    server.wait_log(f"handler.py:{line})")
    assert model.describe()["restarts"] == 1


def hang_ten_times(model, hang):
    instances = set()
    for _ in range(10):
        error_of(model.ask(hang), 504)
        instances.add(model.answer()["instance"])
    assert len(instances) == 10


@pytest.mark.parametrize("isolation", ["auto", "process"])
def test_a_model_comes_back_from_ten_hangs_running_that_a_thread_cannot_stop(deploy, isolation):
    hangs = ["sleep", "lock", "swallow"]
    models = [deploy(isolation=isolation, responseTimeout=0.4) for _ in hangs]
    with ThreadPoolExecutor() as pool:
        list(pool.map(hang_ten_times, models, hangs))
    if isolation == "auto":
        assert all("would not stop" in model.wait_placed("process") for model in models)


def test_a_model_comes_back_from_ten_endless_loops_running_and_leaves_no_thread_stuck(server, deploy):
    models = [deploy(isolation=isolation, responseTimeout=0.4) for isolation in ("thread", "process")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(hang_ten_times, models, ["loop"] * 2))
    assert server.client.get("/livez").status_code == 200


def test_threads_serve_until_the_child_that_replaces_them_is_ready(deploy, gate):
    source = FAULTY.replace('"loading_while" in settings', "threading.current_thread().name == 'MainThread'")
    gate.touch()
    model = deploy(source, responseTimeout=0.4, handler={"loading_while": str(gate)})
    for _ in range(3):
        error_of(model.ask("sleep"), 504)
    wait_for(lambda: sorted(model.placements()) == [("process", "LOADING"), ("thread", "READY")])
    assert model.answer()["pid"] == model.server.process.pid
    gate.unlink()
    model.wait_placed("process")
    assert model.answer()["pid"] != model.server.process.pid


def test_a_late_result_reaches_nobody(deploy, gate):
    source = (
        FAULTY.replace('getattr(self, job.get("do", "nothing"))(job)', "self.stubborn(job)")
        + """
        def stubborn(self, job):
            try:
                getattr(self, job["do"])(job)
            except BaseException:
                self.gate(job)
    """
    )
    model = deploy(source, isolation="thread", responseTimeout=0.4)
    error_of(model.ask("gate", gate=gate, n=1), 504)
    fresh = model.answer(n=2)
    gate.unlink()
    assert [model.answer(n=n) for n in (3, 4)] == [{**fresh, "n": 3}, {**fresh, "n": 4}]


def test_a_child_that_holds_the_gil_is_cut_short(deploy):
    model = deploy(isolation="process", responseTimeout=0.5)
    error_of(model.ask("hold_gil", seconds=3600), 504)
    assert model.last_failure()["line"] == line_of(FAULTY, "PyDLL")
    assert model.answer(n=1)["n"] == 1


def test_a_thread_that_stalls_the_server_moves_to_a_process_and_bystanders_are_not_timed_out(deploy, gate):
    model, bystander = deploy(), deploy(isolation="process", responseTimeout=3)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(bystander.ask, "gate", gate=gate)
        wait_for(gate.exists)
        model.answer("hold_gil", seconds=4)
        assert model.last_failure()["kind"] == "stall"
        gate.unlink()
    assert waiting.result().status_code == 200
    assert "stalled the server" in model.wait_placed("process")


def test_an_explicit_thread_never_moves_fails_livez_at_the_cap_and_ctrl_c_still_exits():
    with Server({"max_stuck_threads": 2}) as server:
        model = Model(server, isolation="thread", responseTimeout=0.4)
        error_of(model.ask("lock"), 504)
        assert server.client.get("/livez").status_code == 200
        error_of(model.ask("swallow"), 504)
        wait_for(lambda: "2 stuck threads" in server.client.get("/livez").text)
        assert server.client.get("/livez").status_code == 500
        assert model.answer()["pid"] == server.process.pid
        assert server.stop(signal.SIGINT) == 0
        assert list(server.tmp.iterdir()) == []


def test_a_thread_stuck_inside_torch_readies_the_fork_server_and_does_not_spoil_the_exit():
    source = """
        import torch

        def handle(data, context):
            while data:
                try:
                    while True:
                        torch.ones(200, 200).matrix_power(2**20)
                except:
                    pass
    """
    with Server({"start_method": "forkserver"}) as server:
        model, process = Model(server, source, responseTimeout=0.4), psutil.Process(server.process.pid)

        def has_fork_server():
            return any("forkserver" in " ".join(child.cmdline()) for child in process.children())

        assert not has_fork_server()
        error_of(model.ask(), 504)
        wait_for(has_fork_server, "the fork server")
        model.wait_placed("thread")
        assert server.stop(signal.SIGINT) == 0
        assert list(server.tmp.iterdir()) == []


def test_ctrl_c_exits_past_a_stuck_thread_of_a_handlers_executor():
    source = """
        import asyncio, time

        async def handle(data, context):
            if data:
                await asyncio.to_thread(time.sleep, 3600)
    """
    with Server() as server:
        model = Model(server, source, asyncCommunication=True, isolation="thread", responseTimeout=0.4)
        error_of(model.ask(), 504)
        assert server.stop(signal.SIGINT) == 0
