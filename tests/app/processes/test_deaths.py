"""A process that dies is replaced and catches up, and the others carry on."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from app.supervision.folders import sweep
from app.supervision.supervisor import FROZEN_AFTER_S
from tests.support.faulty import Model
from tests.support.server import wait_for
from tests.support.several import Several
from tests.support.wire import read_response

pytestmark = pytest.mark.slow

# A server process does not start while the file `no-start` lies beside this module.
SLOW_START = """
import pathlib, sys, time

while "app.cli.supervised" in sys.orig_argv and pathlib.Path(__file__).with_name("no-start").exists():
    time.sleep(0.01)
"""


@pytest.mark.parametrize("index", [1, 0], ids=["a follower", "the owner"])
def test_only_the_requests_in_its_hands_are_lost(server, deploy, gate, index):
    spread, singles = deploy(params={"initial_workers": 3}), [deploy() for _ in range(3)]
    victim = server.pids()[index]
    (lost,) = [model for model in singles if model.answer()["pid"] == victim]
    with server.lines() as lines:
        survivor = lines[2]
        survivor.send("POST", f"/predictions/{lost.name}", {"do": "gate", "gate": str(gate)})
        wait_for(gate.exists)
        os.kill(victim, signal.SIGKILL)
        response = read_response(survivor.sock)
        assert response.status == 500 and "has died" in response.body
        # Those whose worker has gone wait for the next one, and so does management.
        assert all(survivor.answer(model, n=1)["n"] == 1 for model in (spread, *singles))
        assert survivor.json("GET", f"/models/{spread.name}")[0]["minWorkers"] == 3
    assert f"Server process {index} was ended by signal 9" in server.log
    wait_for(lambda: {w["pid"] for w in server.wait_ready(spread.name, 3)["workers"]} != {victim})
    with server.lines() as lines:
        assert all(line.answer(model, n=2)["n"] == 2 for line in lines for model in (spread, *singles))


@pytest.mark.parametrize("index", [1, 0], ids=["follower", "owner"])
def test_a_frozen_process_is_replaced_and_the_requests_that_it_was_given_end(server, deploy, index):
    singles, victim = [deploy() for _ in range(3)], server.pids()[index]
    (lost,) = [model for model in singles if model.answer()["pid"] == victim]
    with server.lines() as lines:
        os.kill(victim, signal.SIGSTOP)
        response = lines[2].call("POST", f"/predictions/{lost.name}", {})
        assert response.status == 500 and "has died" in response.body
        assert lines[2].answer(lost)["pid"] != victim
    assert f"Server process {index} has stood still for {FROZEN_AFTER_S} s while the others ran" in server.log


@pytest.mark.parametrize("with_supervisor", [False, True])
def test_a_pause_of_every_process_replaces_none(server, deploy, with_supervisor):
    model, pids = deploy(params={"initial_workers": 3}), server.pids()
    paused = [*pids, server.process.pid] if with_supervisor else pids
    for signum, seconds in (signal.SIGSTOP, FROZEN_AFTER_S + 2), (signal.SIGCONT, 2):
        for pid in paused:
            os.kill(pid, signum)
        time.sleep(seconds)
    assert model.answer(n=1)["n"] == 1 and server.pids() == pids


def test_a_dead_owners_files_stay_for_as_long_as_a_worker_uses_them(tmp_path, gate):
    (tmp_path / "sitecustomize.py").write_text(SLOW_START)
    with Several(env={"PYTHONPATH": tmp_path}) as server, server.lines() as (owner, *survivors):
        loads = {"loading_while": str(gate)}
        model = Model(server, params={"initial_workers": 3}, isolation="process", handler=loads)
        folder = Path(psutil.Process(owner.answer(model)["pid"]).cwd()).parent

        # There is no owner yet when another server on the machine sweeps, and the other workers die.
        (no_start := tmp_path / "no-start").touch()
        os.kill(server.pids()[0], signal.SIGKILL)
        server.wait_log("starts again")
        sweep([folder])
        for line in survivors:
            assert line.call("POST", f"/predictions/{model.name}", {"do": "sys_exit"}).status == 500
        assert all(line.answer(model, n=1)["n"] == 1 for line in survivors)
        wait_for(lambda: len(model.logged("Ready in")) == 5, "both to have a worker again")

        # The new owner's workers cannot finish loading, so the old ones go on opening files in their folder.
        gate.touch()
        no_start.unlink()
        server.wait_log(f"Registered {model.name}/", 2)
        wait_for(lambda: model.placements().count(("process", "LOADING")) == 3, "the replacements")
        old_workers = {line.answer(model, seen="seen.txt")["pid"] for line in survivors}

        gate.unlink()
        wait_for(lambda: not folder.exists(), "the old files to be removed")
        assert model.answer(seen="seen.txt")["pid"] not in old_workers
        assert "Failed to load" not in server.log


def test_tokens_are_shared_and_a_shutdown_finishes_requests_that_another_process_runs(gate):
    with Several(authorization="tokens") as server, server.lines() as lines, ThreadPoolExecutor() as pool:
        models = [Model(server) for _ in range(3)]
        old = json.loads((server.state / "key_file.json").read_text())
        assert lines[1].call("GET", "/token?type=inference", key=old["API"]["key"]).status == 200
        key = json.loads((server.state / "key_file.json").read_text())["inference"]["key"]
        for line in lines:
            assert line.call("POST", "/predictions/shout", "a", key=key).body == "A"
            assert line.call("POST", "/predictions/shout", "a", key=old["inference"]["key"]).status == 400

        (far,) = [model for model in models if model.describe()["workers"][0]["pid"] == server.pids()[1]]
        lines[2].send("POST", f"/predictions/{far.name}", {"do": "gate", "gate": str(gate)}, key=key)
        wait_for(gate.exists)
        stopping = pool.submit(server.stop)
        server.wait_log("Waiting for application shutdown", 2)
        gate.unlink()
        assert read_response(lines[2].sock).status == 200
        assert stopping.result() == 0 and "Traceback" not in server.log
        assert list(server.tmp.iterdir()) == []
