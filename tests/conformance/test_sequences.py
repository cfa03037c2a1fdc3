"""Stateful models: requests that share a sequence id reach the handler one at a time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.harness import Server, wait_for

SEQUENCE_ID = "ts_request_sequence_id"

# Keeps a running total per sequence in the worker's memory.
ADDER = """
    totals = {}

    def handle(data, context):
        if data is None:
            return None
        ids = [context.get_sequence_id(index) for index in range(len(data))]
        outputs = []
        for index, (row, sequence) in enumerate(zip(data, ids)):
            totals[sequence] = totals.get(sequence, 0) + row["body"]["add"]
            context.set_response_header(index, context.header_key_sequence_id, sequence)
            if row["body"].get("close"):
                context.set_response_header(index, context.header_key_sequence_end, sequence)
            outputs.append({
                "total": totals[sequence],
                "start": context.get_request_header(index, context.header_key_sequence_start),
                "in_batch": ids.count(sequence),
            })
        return outputs
"""


@pytest.fixture(scope="module")
def server():
    config = {
        "sequenceBatching": True,
        "batchSize": 8,
        "maxBatchDelay": 20,
        "maxNumSequence": 8,
        "maxSequenceJobQueueSize": 10,
        "sequenceMaxIdleMSec": 60_000,
    }
    with Server() as server:
        server.deploy("adder", ADDER, config=config)
        yield server


def add(server, model, sequence, amount, **extra):
    headers = {SEQUENCE_ID: sequence} if sequence else {}
    return server.predict(model, json={"add": amount, **extra}, headers=headers)


def test_interleaved_sequences_keep_their_own_state(server):
    for step in range(1, 6):
        for sequence, amount in (("ones", 1), ("tens", 10)):
            assert add(server, "adder", sequence, amount).json()["total"] == step * amount


def test_a_sequence_stays_on_one_worker(server):
    config = {"sequenceBatching": True, "batchSize": 2, "maxNumSequence": 2, "sequenceMaxIdleMSec": 60_000}
    server.deploy("pair", ADDER, {"initial_workers": 2}, config=config)
    for step in range(1, 9):
        for sequence in ("left", "right"):
            assert add(server, "pair", sequence, 1).json()["total"] == step


def test_a_request_without_an_id_opens_a_sequence(server):
    first = add(server, "adder", None, 5)
    assert first.json()["start"] == "true"
    second = add(server, "adder", first.headers[SEQUENCE_ID], 5).json()
    assert (second["total"], second["start"]) == (10, None)


def test_a_batch_holds_one_request_per_sequence(server):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: add(server, "adder", "burst", 1).json(), range(4)))
    assert sorted(answer["total"] for answer in answers) == [1, 2, 3, 4]
    assert {answer["in_batch"] for answer in answers} == {1}


def test_a_full_model_refuses_new_sequences_until_one_goes_idle(server):
    config = {"sequenceBatching": True, "maxNumSequence": 1, "sequenceMaxIdleMSec": 2000}
    server.deploy("narrow", ADDER, config=config)
    assert add(server, "narrow", "first", 1).status_code == 200
    assert add(server, "narrow", "second", 1).status_code == 503
    wait_for(lambda: add(server, "narrow", "second", 1).is_success, "the idle slot", timeout=20)


def test_the_handler_can_close_a_sequence_to_free_its_slot(server):
    config = {
        "sequenceBatching": True,
        "continuousBatching": True,
        "maxNumSequence": 1,
        "sequenceMaxIdleMSec": 60_000,
    }
    server.deploy("closable", ADDER, config=config)
    assert add(server, "closable", "first", 1).status_code == 200
    assert add(server, "closable", "first", 1, close=True).json()["total"] == 2
    wait_for(lambda: add(server, "closable", "second", 1).is_success, "the freed slot", timeout=20)
