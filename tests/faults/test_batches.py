import json
import socket

import pytest

from tests.support.faulty import FAULTY, error_of, line_of
from tests.support.server import wait_for

BATCHED = {"batchSize": 8, "maxBatchDelay": 0}
SPLIT = BATCHED | {"splitFailedBatches": True}


def test_one_bad_request_does_not_fail_its_batch(deploy, isolation, gate):
    model = deploy(isolation=isolation, **SPLIT)
    jobs = [{"n": 0}, {"do": "fail"}, {"n": 2}, {"n": 3}, {"do": "refuse"}, {"n": 5}]
    with model.queued(gate, jobs) as futures:
        pass
    responses = [future.result() for future in futures]
    assert [response.status_code for response in responses] == [200, 503, 200, 200, 422, 200]
    assert [response.json()["n"] for response in responses if response.is_success] == [0, 2, 3, 5]
    assert error_of(responses[4], 422) == "not today"


def test_splitting_can_be_switched_off(deploy, isolation, gate, tmp_path):
    model = deploy(isolation=isolation, splitFailedBatches=False, **BATCHED)
    with model.queued(gate, [{"n": 0, "seen": tmp_path / "seen"}, {"do": "fail"}]) as futures:
        pass
    assert [future.result().status_code for future in futures] == [503, 503]
    assert (tmp_path / "seen").read_text() == "0\n"


def test_the_halves_share_the_deadline_of_the_whole(deploy, isolation, gate):
    model = deploy(isolation=isolation, responseTimeout=2, **SPLIT)
    with model.queued(gate, [{"do": "sleep", "seconds": 1.3}, {"do": "fail"}]) as (slow, _):
        pass
    error_of(slow.result(), 504)


@pytest.mark.parametrize("error", ["MemoryError()", "RuntimeError('CUDA out of memory. Tried to allocate')"])
def test_a_batch_that_runs_out_of_memory_is_retried_in_halves(deploy, gate, error):
    line = 'jobs = [row["body"] for row in data]'
    source = FAULTY.replace(line, f"{line}\n            if len(jobs) > 2: raise {error}")
    model = deploy(source, **SPLIT)
    with model.queued(gate, [{"n": n} for n in range(8)]) as futures:
        pass
    assert [(f.result().json()["n"], f.result().json()["batch"]) for f in futures] == [
        (n, 2) for n in range(8)
    ]


def test_the_client_hears_the_kind_of_failure_and_the_manager_its_whole_cause(server, deploy, isolation):
    model = deploy(isolation=isolation)
    response = model.ask("fail")
    message = error_of(response, 503)
    assert "ValueError" in message and response.headers["x-request-id"] in message
    assert "/" not in message
    failure = model.last_failure()
    assert (failure["type"], failure["message"]) == ("ValueError", "bad input at /secret/path")
    assert failure["line"] == line_of(FAULTY, "raise ValueError") and "Traceback" in failure["traceback"]
    assert "Traceback" not in server.client.get(f"/models/{model.name}").text


def test_a_description_keeps_the_last_ten_failures(deploy):
    model = deploy("def handle(data, context): return data and int(data[0]['body']['do'])")
    for n in range(12):
        model.ask(f"bad{n}")
    assert [f["message"].split()[-1] for f in model.describe()["failures"]] == [
        f"'bad{n}'" for n in range(2, 12)
    ]


def test_too_few_results_names_both_counts_and_the_batch_size(deploy, isolation, gate):
    model = deploy(
        FAULTY.replace("for job in jobs]\n", "for job in jobs[:1]]\n"), isolation=isolation, **BATCHED
    )
    with model.queued(gate, [{"n": n} for n in range(3)]) as futures:
        pass
    for future in futures:
        message = error_of(future.result(), 503)
        assert "a list of 3" in message and "a list of 1" in message and "batch size (8)" in message


def test_results_that_are_no_list_are_named_by_type(deploy, isolation):
    model = deploy("def handle(data, context): return {'a': 1}", isolation=isolation)
    assert "returned a dict" in error_of(model.ask(), 503)


def test_a_result_that_cannot_be_sent_fails_only_its_own_request(deploy, isolation, gate):
    source = FAULTY.replace('"n": job.get("n")', '"n": job.get("n") or {1}')
    model = deploy(source, isolation=isolation, **BATCHED)
    with model.queued(gate, [{"n": 1}, {}]) as (good, bad):
        pass
    assert good.result().json()["batch"] == 2
    assert "type set" in error_of(bad.result(), 503)


def test_a_full_queue_refuses_at_once_while_health_checks_answer(server, deploy, isolation, gate):
    model = deploy(isolation=isolation, jobQueueSize=2)
    with model.queued(gate, [{}, {}]) as futures:
        refused = model.ask()
        assert "is full at 2" in error_of(refused, 503) and refused.headers["retry-after"] == "1"
        assert [server.client.get(path).status_code for path in ("/ping", "/livez", "/readyz")] == [200] * 3
    assert [future.result().status_code for future in futures] == [200, 200]


def test_a_model_with_zero_workers_says_so(deploy):
    assert "zero workers" in error_of(deploy(FAULTY, {"initial_workers": 0}).ask(), 503)


def test_a_job_ticket_model_refuses_instead_of_queueing(deploy, gate):
    model = deploy(useJobTicket=True)
    with model.queued(gate, []):
        assert "no idle worker" in error_of(model.ask(), 503)
    assert [model.answer(n=n)["n"] for n in range(20)] == list(range(20))


def test_a_queued_request_whose_client_left_frees_its_place_unseen(server, deploy, isolation, gate, tmp_path):
    model, seen = deploy(isolation=isolation, jobQueueSize=1), tmp_path / "seen"
    body = json.dumps({"n": "gone", "seen": str(seen)})
    head = f"POST /predictions/{model.name} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with model.queued(gate, []):
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            model.wait_queued(1)
        model.wait_queued(0)
    model.answer(n="stayed", seen=seen)
    assert seen.read_text() == "stayed\n"


def test_a_request_that_queues_past_its_client_timeout_is_answered_unseen(deploy, isolation, gate, tmp_path):
    model, seen = deploy(isolation=isolation, clientTimeoutInMills=500), tmp_path / "seen"
    with model.queued(gate, []):
        assert "clientTimeoutInMills (500 ms)" in error_of(model.ask(n="late", seen=seen), 504)
        model.wait_queued(0)
    model.answer(n="prompt", seen=seen)
    assert seen.read_text() == "prompt\n"


def test_time_in_the_queue_does_not_count_against_the_response_timeout(deploy, gate):
    model = deploy(responseTimeout=1.5)
    with model.queued(gate, [{"do": "sleep", "seconds": 0.5}] * 4) as futures:
        pass
    assert [future.result().status_code for future in futures] == [200] * 4


def test_a_worker_is_recycled_by_request_count_with_its_replacement_ready_first(deploy, isolation, gate):
    model = deploy(isolation=isolation, recycleAfterRequests=3, handler={"loading_while": str(gate)})
    gate.touch()
    (first,) = {model.answer()["instance"] for _ in range(6)}
    assert [state for _, state in model.placements()] == ["READY", "LOADING"]
    gate.unlink()
    model.wait_placed(isolation)
    assert model.answer()["instance"] != first


def test_a_child_is_recycled_by_memory(deploy):
    model = deploy(recycleAboveMb=150)
    assert "memory" in model.wait_placed("process")
    first = model.answer("leak", mb=200)["pid"]
    wait_for(lambda: model.answer()["pid"] != first, "a fresh child")
    assert model.describe()["failures"] == []


def test_a_thread_that_outlives_its_call_cannot_reach_the_next_client(deploy, isolation):
    source = """
        streams = []

        def handle(data, context):
            if data:
                for stream in streams:
                    stream.send({0: "meant for another"})
                streams.append(context.cl_socket)
                return [{"left": [stream.client_left(0) for stream in streams]}]
    """
    model = deploy(source, isolation=isolation)
    assert [model.answer(), model.answer()] == [{"left": [False]}, {"left": [True, False]}]
