import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.faulty import error_of
from tests.support.server import wait_for

STEPS = """
    import json, time

    jobs = {}

    def handle(data, context):
        if data is None:
            return None
        time.sleep(0.01)
        outputs, criteria = [], []
        for index, row in enumerate(data):
            known = context.get_request_id(index) in jobs
            assert known == (row == {})
            job = jobs.setdefault(context.get_request_id(index), {"step": 0, **row.get("body", {})})
            job["step"] += 1
            if job["do"] == "fail":
                raise ValueError("bad input")
            if job["do"] == "hang" and job["step"] == 2:
                time.sleep(3600)
            outputs.append(json.dumps({"step": job["step"], "batch": len(data)}) + "\\n")
            verdict = None if job["do"] == "nothing" else job["step"] == job.get("steps")
            criteria.append(lambda output, verdict=verdict: verdict)
        context.stopping_criteria = criteria
        return outputs
"""


@pytest.fixture
def model(deploy, isolation):
    config = {"continuousBatching": True, "batchSize": 2, "maxBatchDelay": 10, "responseTimeout": 2}
    return deploy(STEPS, isolation=isolation, **config)


@contextlib.contextmanager
def steps_of(model, do="count"):
    with model.server.client.stream("POST", f"/predictions/{model.name}", json={"do": do}) as response:
        steps = map(json.loads, response.iter_lines())
        assert next(steps)["step"] == 1
        yield steps


def test_a_request_joins_between_steps_and_one_whose_client_left_is_dropped(model):
    with steps_of(model):
        lines = model.ask("count", steps=3).text.splitlines()
        assert [json.loads(line) for line in lines] == [{"step": n, "batch": 2} for n in (1, 2, 3)]
    assert wait_for(lambda: model.answer()["batch"] == 1)


def test_no_verdict_makes_an_ordinary_response(model):
    assert "content-length" in model.ask().headers


def test_an_exception_fails_every_live_request_and_repeats_none(model):
    with steps_of(model) as steps:
        assert "ValueError" in error_of(model.ask("fail"), 503)
        with pytest.raises(httpx.TransportError):
            list(steps)
    assert len(model.describe()["failures"]) == 1
    assert model.answer() == {"step": 1, "batch": 1}


def test_a_hung_step_cuts_its_streams_and_the_worker_comes_back(model):
    with steps_of(model, "hang") as steps, pytest.raises(httpx.TransportError):
        list(steps)
    assert model.answer() == {"step": 1, "batch": 1}
    assert model.describe()["restarts"] == 1


def test_a_full_batch_keeps_others_waiting_until_a_place_is_free(model):
    with ThreadPoolExecutor() as pool, steps_of(model), steps_of(model):
        third = pool.submit(model.answer)
        model.wait_queued(1)
        assert not third.done()
    assert third.result()["step"] == 1


def test_a_warm_up_sample_is_a_whole_sequence_and_is_stepped_to_its_end(server):
    source = """
        seen = []

        def handle(data, context):
            if data:
                seen.append(context.get_sequence_id(0))
                context.stopping_criteria = [lambda output: None if len(output) > 3 else len(output) == 3]
                return [list(seen)]
    """
    config = {"continuousBatching": True, "sequenceBatching": True, "warmup": ["sample.txt"]}
    server.deploy("warm", {"handler.py": source, "sample.txt": "hello"}, config=config)
    assert server.predict("warm", content=b"hello").json()[:-1] == ["warm-up"] * 3


CANCELS = """
    import time

    cancelled = set()

    def handle(data, context):
        if data is None:
            return None
        time.sleep(0.01)
        sequences = [context.get_sequence_id(index) for index in range(len(data))]
        cancels = [row.get("body") == {"do": "cancel"} for row in data]
        cancelled.update(sequence for sequence, cancel in zip(sequences, cancels) if cancel)
        verdicts = [None if cancel else each in cancelled for each, cancel in zip(sequences, cancels)]
        context.stopping_criteria = [lambda output, verdict=verdict: verdict for verdict in verdicts]
        return [" ".join(sorted(sequences)) + "\\n"] * len(data)
"""


def test_a_request_can_cancel_its_sequences_stream_in_a_full_step(deploy, isolation):
    config = {"continuousBatching": True, "sequenceBatching": True, "batchSize": 1, "maxNumSequence": 2}
    model = deploy(CANCELS, isolation=isolation, **config)
    client, path = model.server.client, f"/predictions/{model.name}"

    def cancel(sequence):
        return client.post(path, json={"do": "cancel"}, headers={"ts_request_sequence_id": sequence}).text

    with (
        ThreadPoolExecutor() as pool,
        client.stream("POST", path, json={}, headers={"ts_request_sequence_id": "a"}) as endless,
    ):
        steps = endless.iter_lines()
        assert next(steps) == "a"
        other = pool.submit(cancel, "b")  # It is ahead in the queue, and the extra place is not for it.
        model.wait_queued(1)
        assert cancel("a") == "a a\n"
        assert list(steps)[-1] == "a a"
    assert other.result() == "b\n"
