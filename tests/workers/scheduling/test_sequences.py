import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wire
from tests.support.faulty import FAULTY, error_of
from tests.support.server import wait_for

SEQUENCES = {"sequenceBatching": True, "maxNumSequence": 8, "maxSequenceJobQueueSize": 2}


def step(model, sequence, do="nothing", *, flag=None, **job):
    headers = {"TS_Request_Sequence_Id": sequence} | ({f"ts_request_sequence_{flag}": "true"} if flag else {})
    return model.server.predict(model.name, json={"do": do, **job}, headers=headers)


def worker_of(model, sequence):
    return step(model, sequence).json()["instance"]


@pytest.mark.parametrize(("do", "status"), [("sys_exit", 500), ("sleep", 504)])
def test_a_sequence_fails_clearly_once_its_worker_is_rebuilt(deploy, isolation, do, status):
    model = deploy(isolation=isolation, responseTimeout=1, **SEQUENCES)
    old = worker_of(model, "idle")
    error_of(step(model, "guilty", do), status)
    for sequence in ("idle", "guilty", "idle"):
        assert "state is gone" in error_of(step(model, sequence), 409)
    assert worker_of(model, "fresh") != old
    assert step(model, "idle", flag="start").status_code == 200
    assert step(model, "idle").status_code == 200


def test_a_request_queued_behind_the_rebuild_does_not_run_on_empty_state(deploy, gate):
    model = deploy(responseTimeout=2, **SEQUENCES)
    with ThreadPoolExecutor() as pool:
        hung = pool.submit(step, model, "s", "gate", gate=str(gate))
        wait_for(gate.exists)
        assert step(model, "s").status_code == 409
    assert hung.result().status_code == 504


def test_a_failed_batch_is_never_run_again(deploy, gate, tmp_path):
    model, seen = deploy(batchSize=2, maxBatchDelay=10_000, **SEQUENCES), tmp_path / "seen"
    with ThreadPoolExecutor() as pool:
        innocent = pool.submit(step, model, "a", n=1, seen=str(seen))
        model.wait_queued(1)
        assert step(model, "b", "fail", n=2, seen=str(seen)).status_code == 503
    assert innocent.result().status_code == 503
    assert seen.read_text().split() == ["1", "2"]


def test_sequences_are_shared_out_and_each_stays_put(deploy):
    model = deploy(FAULTY, {"initial_workers": 2}, **SEQUENCES)
    homes = {name: worker_of(model, name) for name in "abcd"}
    assert sorted(list(homes.values()).count(home) for home in set(homes.values())) == [2, 2]
    assert {name: worker_of(model, name) for name in "dcba"} == homes


def test_a_retired_worker_finishes_its_sequences_and_takes_no_new_one(server, deploy):
    model = deploy(FAULTY, {"initial_workers": 2}, **SEQUENCES)
    homes = {name: worker_of(model, name) for name in "ab"}
    server.admin.put(f"/models/{model.name}", params={"min_worker": 1, "max_worker": 1})
    assert len({worker_of(model, name) for name in "cde"}) == 1
    assert {name: step(model, name, flag="end").json()["instance"] for name in "ab"} == homes
    server.wait_ready(model.name, workers=1)


def test_an_async_sequence_runs_one_call_at_a_time_even_after_a_client_has_left(
    server, deploy, isolation, gate
):
    source = f"""
        import asyncio, pathlib

        gate = pathlib.Path({str(gate)!r})

        async def handle(data, context):
            if data and context.get_request_header(0, "hold"):
                gate.touch()
                while not context.client_disconnected(0):
                    await asyncio.sleep(0.02)
                gate.write_text("left")
                while gate.exists():
                    await asyncio.sleep(0.02)
            return [gate.exists()]
    """
    model = deploy(source, isolation=isolation, asyncCommunication=True, **SEQUENCES)
    with wire.connect(server) as client:
        client.sendall(wire.head(f"/predictions/{model.name}", "ts_request_sequence_id: s", "Hold: 1"))
        wait_for(gate.exists)
    wait_for(gate.read_text)
    with ThreadPoolExecutor() as pool:
        following = pool.submit(step, model, "s")
        wait_for(lambda: following.done() or model.describe()["jobQueueStatus"]["pendingRequests"])
        assert step(model, "other").json() is True
        gate.unlink()
    assert following.result().json() is False


def test_a_sequence_whose_id_no_client_has_heard_frees_its_place(deploy):
    model = deploy(sequenceBatching=True)
    assert "ValueError" in error_of(model.ask("fail"), 503)
    assert model.answer()
    assert "maxNumSequence (1)" in error_of(model.ask(), 503)


def test_each_limit_is_refused_by_name(deploy, gate):
    model = deploy(sequenceBatching=True)
    assert "256 bytes" in error_of(step(model, "x" * 257), 400)
    with ThreadPoolExecutor() as pool:
        pool.submit(step, model, "only", "gate", gate=str(gate))
        wait_for(gate.exists)
        waiting = pool.submit(step, model, "only")
        model.wait_queued(1)
        assert "maxSequenceJobQueueSize (1)" in error_of(step(model, "only"), 503)
        assert "maxNumSequence (1)" in error_of(step(model, "other"), 503)
        gate.unlink()
    assert waiting.result().status_code == 200


def test_a_sequence_frees_its_slot_when_its_lifetime_is_over(deploy, gate):
    model = deploy(sequenceBatching=True, sequenceTimeoutMSec=300)
    with ThreadPoolExecutor() as pool:
        # A running request keeps the sequence open. Once it has ended, its id would open a new one.
        running = pool.submit(step, model, "first", "gate", gate=str(gate))
        wait_for(gate.exists)
        time.sleep(0.3)  # This is the lifetime itself.
        assert "sequenceTimeoutMSec (300)" in error_of(step(model, "first"), 409)
        assert "maxNumSequence (1)" in error_of(step(model, "second"), 503)
        gate.unlink()
    assert running.result().status_code == 200
    assert step(model, "second").status_code == 200  # The recent request has not made it live longer.
