"""Ending a thread worker harms nobody else, and leaves nothing behind."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty import Model, error_of
from tests.support.server import Server, wait_for
from workers import host

LOOPS = """
    import contextlib, importlib, logging, queue, sys
    import torch

    def predict(batch):
        jobs = queue.Queue()
        while batch[0]["do"] == "logging":
            logging.getLogger(__name__).debug("not converged yet")
        while batch[0]["do"] == "queue":
            jobs.put(1), jobs.get()
        while batch[0]["do"] == "imports":
            with contextlib.suppress(KeyError):  # The overdue thread may pop the module during this import.
                sys.modules.pop("colorsys", None), importlib.import_module("colorsys")
        while batch[0]["do"] == "torch":
            torch.nn.functional.relu(torch.ones(20, 20) @ torch.ones(20, 20))
        return [{}]
"""
NEIGHBOUR = """
    import importlib, logging

    def predict(batch):
        logging.getLogger("neighbour").debug("%s", importlib.import_module("json"))
        return [{}]
"""


@pytest.mark.parametrize("each", [3, pytest.param(250, marks=[pytest.mark.slow, pytest.mark.timeout(600)])])
def test_timeouts_inside_libraries_never_freeze_the_server(each):
    def time_out(do):
        model = Model(server, LOOPS, isolation="thread", responseTimeout=0.05)
        for _ in range(each):
            error_of(model.ask(do), 504)
        return wait_for(lambda: model.ask().is_success)

    with Server({"max_stuck_threads": 20}) as server, ThreadPoolExecutor() as pool:
        neighbour = Model(server, NEIGHBOUR, isolation="thread")
        timing_out = [pool.submit(time_out, do) for do in ("logging", "queue", "imports", "torch")]
        while not all(future.done() for future in timing_out):
            assert neighbour.answer() == {}
        assert all(future.result() for future in timing_out)
        assert neighbour.answer() == {} and server.client.get("/livez").status_code == 200


@pytest.mark.parametrize("holder", ["typing.List[Box]", "atexit.register(predict)", "sys.kept = Box()"])
def test_a_thread_that_ends_lets_go_of_its_model_whoever_still_holds_its_code(deploy, gate, holder):
    source = f"""
        import atexit, os, sys, typing, weakref
        class Weights: pass
        class Box:
            def area(self): return 0
        model = Weights()
        weakref.finalize(model, os.makedirs, {str(gate)!r}, exist_ok=True)
        def predict(batch): sys.exit(1)
        {holder}
    """
    error_of(deploy(source, isolation="thread").ask(), 500)
    assert wait_for(gate.exists, "the model to be freed", timeout=30)


def test_a_pause_blames_nobody_and_times_nobody_out(server, deploy, gate):
    model = deploy(responseTimeout=1.5, clientTimeoutInMills=1500)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(model.ask, "gate", gate=gate)
        wait_for(gate.exists)
        waiting = pool.submit(model.ask)
        model.wait_queued(1)
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(2)  # This is the pause itself.
        server.process.send_signal(signal.SIGCONT)
        assert server.client.get("/livez").status_code == 200
        gate.unlink()
    assert running.result().status_code == waiting.result().status_code == 200
    assert model.describe()["failures"] == [] and model.placements() == [("thread", "READY")]


def test_only_the_thread_that_held_the_gil_is_blamed_for_a_stall(deploy, gate, tmp_path):
    guilty, polling, sleeping = deploy(), deploy(), deploy()
    slow = deploy(isolation="process", responseTimeout=0.2)
    with ThreadPoolExecutor() as pool:
        answers = [
            pool.submit(polling.answer, "gate", gate=gate),
            pool.submit(sleeping.answer, "sleep", seconds=4, seen=tmp_path / "seen"),
        ]
        wait_for(lambda: gate.exists() and (tmp_path / "seen").exists())
        error_of(slow.ask("sleep"), 504)  # So the watchdog has ticked since.
        slow.answer()  # While the loop waits for that new worker's thread, it is not seen to want the GIL.
        guilty.answer("hold_gil", seconds=2)
        gate.unlink()
    assert all(answer.result() for answer in answers)
    assert polling.describe()["failures"] == sleeping.describe()["failures"] == []
    if host.LINUX:  # Elsewhere the three look alike, until it happens again.
        assert guilty.last_failure()["kind"] == "stall"
