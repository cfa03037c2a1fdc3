"""From outside, three processes are one server."""

import collections
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.app.metrics.exposition import Scrape
from tests.support.faulty import FAULTY
from tests.support.server import Server, wait_for, write_mar
from tests.support.wire import connect, read_response

pytestmark = pytest.mark.slow

STREAMS = """
    from pathlib import Path
    from ts.handler_utils.utils import send_intermediate_predict_response as send

    def handle(data, context):
        job = data[0]["body"] if data else {}
        for number in range(job.get("pieces", 0)):
            send([f"{number:08}" * 8192], context.request_ids, "", 200, context)
            if context.client_disconnected(0):
                Path(job["left"]).write_text(str(number))
                break
        return ["end"]
"""


def test_a_model_has_the_workers_that_it_was_given_and_every_process_answers_for_it(server, deploy, lines):
    model = deploy(params={"initial_workers": 4})
    for wanted, spread in (4, [1, 1, 2]), (1, [1]), (2, [1, 1]):
        lines[2].json("PUT", f"/models/{model.name}?min_worker={wanted}&synchronous=true")
        for line in lines:
            workers = line.json("GET", f"/models/{model.name}")[0]["workers"]
            pids = collections.Counter(worker["pid"] for worker in workers)
            assert sorted(pids.values()) == spread and len({worker["id"] for worker in workers}) == wanted
            answer = line.answer(model, n=wanted)
            assert answer["n"] == wanted and answer["pid"] in pids


def test_a_management_call_has_taken_effect_everywhere_when_it_returns(server, lines):
    def everywhere():
        responses = [line.call("POST", "/predictions/rolled", {}) for line in lines]
        return {json.loads(response.body).get("version", response.status) for response in responses}

    for number, line in enumerate(lines):
        write_mar(server.store / f"{number}.mar", FAULTY, name="rolled", version=str(number))
        line.json("POST", f"/models?url={number}.mar&initial_workers=1")
        line.json("PUT", f"/models/rolled/{number}/set-default")
        assert everywhere() == {str(number)}
    for number, line in enumerate(lines):
        line.json("DELETE", f"/models/rolled/{number}")
    assert everywhere() == {404}
    assert lines[1].call("DELETE", "/models/shout", key="wrong").status == 401


def test_a_load_that_fails_in_another_process_fails_the_registration_with_its_cause(server, lines):
    write_mar(server.store / "broken.mar", "1 / 0")
    for line in lines:  # Each registration starts in the next process.
        response = line.call("POST", "/models?url=broken.mar&initial_workers=1")
        assert response.status == 500 and "ZeroDivisionError" in response.body


def test_metrics_and_failures_add_up(server, deploy, lines):
    model = deploy(params={"initial_workers": 3})
    for line in lines:
        line.answer(model), line.answer(model)
        assert line.call("POST", f"/predictions/{model.name}", {"do": "sys_exit"}).status == 500
    for line in lines:
        (description,) = line.json("GET", f"/models/{model.name}")
        assert (description["restarts"], len(description["failures"])) == (3, 3)
        metrics = Scrape(line.call("GET", "/metrics").body.encode())
        assert (
            metrics.value("ts_inference_requests_total", model_name=model.name, model_version="default") == 9
        )
        assert metrics.value("relight_batch_size_count", model_name=model.name) == 6


def test_a_request_does_not_wait_behind_a_slow_one_while_another_process_has_an_idle_worker(
    server, deploy, gate
):
    model = deploy(params={"initial_workers": 2})
    with server.lines() as first, server.lines() as second:
        for index in range(3):
            for _ in range(40):  # So the model is known to be quick.
                first[index].answer(model)
            first[index].send("POST", f"/predictions/{model.name}", {"do": "gate", "gate": str(gate)})
            wait_for(gate.exists)
            assert second[index].answer(model, n=index)["n"] == index
            gate.unlink()
            assert read_response(first[index].sock).status == 200


@pytest.mark.parametrize(("method", "query"), [("DELETE", ""), ("PUT", "?min_worker=0")])
def test_a_waiting_request_is_answered_though_the_process_that_it_moves_to_has_stopped_serving(
    server, deploy, lines, tmp_path, method, query
):
    model, gates = deploy(params={"initial_workers": 3}), [tmp_path / str(index) for index in range(3)]
    path, follower = f"/predictions/{model.name}", psutil.Process(server.pids()[1])

    def all_busy(line):
        return all(worker["busy"] for worker in line.json("GET", f"/models/{model.name}")[0]["workers"])

    with server.lines() as busy, server.lines() as (owner, waiting, _):
        for line, gate in zip(busy, gates, strict=True):
            line.send("POST", path, {"do": "gate", "gate": str(gate)})
            wait_for(gate.exists)
        wait_for(lambda: all_busy(owner))
        waiting.send("POST", path, {"n": 7})
        model.wait_queued(1)

        # The follower will hear first that the owner's worker is idle, and only then of the change.
        follower.suspend()
        try:
            gates[0].unlink()
            assert read_response(busy[0].sock).status == 200
            wait_for(lambda: not all_busy(busy[0]))
            owner.send(method, f"/models/{model.name}{query}")
            wait_for(lambda: busy[0].call("POST", path, {}).status != 200)
        finally:
            follower.resume()
            lines[1].call("GET", "/livez")  # By then it has handed the request over.
            for gate in gates:
                gate.unlink(missing_ok=True)
        response = read_response(waiting.sock)
        assert (response.status, json.loads(response.body).get("n")) == (200, 7), response.body
        assert read_response(owner.sock).status in (200, 202)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_queue_limit_is_the_whole_servers(server, deploy, tmp_path, workers):
    model, gates = deploy(params={"initial_workers": workers}, jobQueueSize=4), []
    with ThreadPoolExecutor(6) as pool:
        futures = []
        for number in range(workers):
            gates.append(tmp_path / str(number))
            futures.append(pool.submit(model.answer, "gate", gate=gates[-1]))
            wait_for(gates[-1].exists)
        for number in range(4):
            futures.append(pool.submit(model.answer))
            model.wait_queued(number + 1)
        with server.lines() as lines:
            refusals = [line.call("POST", f"/predictions/{model.name}", {}) for line in lines]
        for gate in gates:
            gate.unlink()
    assert {(refusal.status, refusal.headers["retry-after"]) for refusal in refusals} == {(503, "1")}
    assert all(future.result() for future in futures)


def test_a_stream_crosses_processes_whole_at_its_readers_pace_and_its_handler_hears_the_client_leave(
    server, deploy, lines, tmp_path
):
    model = deploy(STREAMS)
    for index, line in enumerate(lines):
        path, left = f"/predictions/{model.name}", tmp_path / str(index)
        whole = line.call("POST", path, {"pieces": 40})
        assert whole.body == "".join(f"{number:08}" * 8192 for number in range(40)) + "end"
        line.send("POST", path, {"pieces": 100_000, "left": str(left)})
        assert line.sock.recv(12).endswith(b"200")
        line.sock.close()
        assert int(wait_for(lambda: left.exists() and left.read_text())) < 1000  # noqa: B023


def test_a_sequence_keeps_its_worker_whichever_process_takes_its_requests(server, deploy):
    model = deploy(params={"initial_workers": 3}, sequenceBatching=True, maxNumSequence=3)
    headers = {"ts_request_sequence_id": "a"}
    with server.lines():
        answers = [server.predict(model.name, json={}, headers=headers).json() for _ in range(9)]
    assert len({answer["instance"] for answer in answers}) == 1
    assert {worker["pid"] for worker in model.describe()["workers"]} == {server.pids()[0]}


def test_connections_are_shared_evenly_and_no_other_socket_listens(server):
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            sock = stack.enter_context(connect(server))
            sock.sendall(b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert read_response(sock).status == 200
        found = [psutil.Process(pid).net_connections("all") for pid in server.pids()]
    assert all(any(each.status == "ESTABLISHED" for each in connections) for connections in found)
    assert {each.laddr for connections in found for each in connections if each.laddr} == {
        ("127.0.0.1", server.port)
    }


def test_a_lazy_model_wakes_and_sleeps_for_a_request_to_any_process(deploy, lines):
    model = deploy(lazy=True, idleTimeout=0.3)
    for line in lines:
        wait_for(lambda: model.describe()["status"] == "SLEEPING")
        assert line.answer(model, n=1)["n"] == 1
        assert line.call("GET", "/readyz").status == 200


def test_bare_uvicorn_names_the_command_that_runs_several_processes():
    with pytest.raises(RuntimeError, match="relight serve --processes 2"), Server({"processes": 2}):
        pass


def test_a_split_holds_in_every_process_and_a_sequence_stays_with_its_version(server, lines):
    for version in "12":
        server.deploy(
            "split", FAULTY, version=version, config={"sequenceBatching": True, "maxNumSequence": 9}
        )

    def versions(sequence):
        headers = {"ts_request_sequence_id": sequence}
        return {line.json("POST", "/predictions/split", {}, headers=headers)["version"] for line in lines * 3}

    lines[1].json("PUT", "/traffic/split", {"weights": {"2": 1}})
    assert versions("a") == {"2"}
    lines[2].json("PUT", "/traffic/split", {"weights": {"1": 1}})
    assert (versions("a"), versions("b")) == ({"2"}, {"1"})


def test_models_that_wait_for_each_other_across_processes_are_told_so(server, deploy, tmp_path):
    source = """
        import relight, time
        from pathlib import Path
        def predict(*, other: str = "", gates: list[str] = []):
            for gate in gates[:1]:
                Path(gate).touch()
            while not all(Path(gate).exists() for gate in gates):
                time.sleep(0.01)
            return relight.model(other).predict(other="") if other else "end"
    """
    names, gates = [deploy(source).name for _ in range(3)], [str(tmp_path / name) for name in "abc"]
    assert len({server.describe(name)["workers"][0]["pid"] for name in names}) == 3
    with ThreadPoolExecutor(3) as pool:
        jobs = [{"other": names[at - 1], "gates": gates[at:] + gates[:at]} for at in range(3)]
        responses = list(pool.map(lambda name, job: server.predict(name, json=job), names, jobs))
    assert sorted(response.status_code for response in responses) == [200, 200, 508]


def test_any_process_can_learn_what_a_lazy_model_is(deploy, lines):
    source = """
        import relight
        @relight.task("embeddings")
        def predict(texts: list[str]) -> list[list[float]]:
            return [[len(text)] for text in texts]
    """
    for line in lines:
        model = deploy(source, lazy=True)
        assert model.describe()["status"] == "SLEEPING"
        for each in line, *lines:
            answer = each.json("POST", "/v1/embeddings", {"model": model.name, "input": "four"})
            assert answer["data"][0]["embedding"] == [4.0]
