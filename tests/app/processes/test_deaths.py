"""A process that dies is replaced and catches up, and the others carry on."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty import Model
from tests.support.server import wait_for
from tests.support.several import Several
from tests.support.wire import read_response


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
