"""Streamed responses, and the scheduling modes built around them.

Chunk boundaries are not part of the contract, so bodies are compared after joining. Where
timing matters, the handler waits for a file that the test creates.
"""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.conformance.harness import TIMEOUT, Server

STREAMER = """
    import os, time
    from ts.handler_utils.utils import send_intermediate_predict_response as current
    from ts.protocol.otf_message_handler import send_intermediate_predict_response as legacy

    def handle(data, context):
        if data is None:
            return None
        job = data[0]["body"]
        send = legacy if job.get("legacy") else current
        context.set_response_content_type(0, "text/event-stream")
        context.set_response_header(0, "x-model-note", "early")
        for piece in job.get("pieces", []):
            send([piece], context.request_ids, "more to come", 200, context)
            time.sleep(job.get("pause", 0))
            while "gate" in job and not os.path.exists(job["gate"]):
                time.sleep(0.02)
        if job.get("fail"):
            raise RuntimeError("broke halfway")
        return ["end\\n"]
"""

BATCH_STREAMER = """
    from ts.handler_utils.utils import send_intermediate_predict_response

    def handle(data, context):
        if data is None:
            return None
        names = [row["body"]["name"] for row in data]
        for step in range(2):
            pieces = [f"{name}{step} " for name in names]
            send_intermediate_predict_response(pieces, context.request_ids, "", 200, context)
        return [f"of {len(data)}"] * len(data)
"""

# Called once per step. A request's payload is only there on its first step.
CONTINUOUS = """
    import os, time

    jobs = {}

    def handle(data, context):
        if data is None:
            return None
        time.sleep(0.02)
        outputs = []
        for index, row in enumerate(data):
            request_id = context.get_request_id(index)
            if request_id not in jobs:
                jobs[request_id] = {"step": 0, **row["body"]}
            job = jobs[request_id]
            job["step"] += 1
            done = os.path.exists(job["gate"]) if "gate" in job else job["step"] == job["steps"]
            outputs.append("end\\n" if done else f"{job['step']}\\n")
        context.stopping_criteria = [lambda output: output == "end\\n"] * len(data)
        return outputs
"""

ASYNC = """
    import asyncio
    from ts.handler_utils.utils import send_intermediate_predict_response

    class Handler:
        def initialize(self, context):
            self.released = False

        async def handle(self, data, context):
            path = context.get_request_header(0, "url_path")
            if path == "v1/release":
                self.released = True
                return ["released"]
            send_intermediate_predict_response([path + "\\n"], context.request_ids, "", 200, context)
            while not self.released:
                await asyncio.sleep(0.02)
            return ["end\\n"]
"""

MICRO_BATCHED = """
    from ts.handler_utils.micro_batching import MicroBatching
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def __init__(self):
            super().__init__()
            self.handle = MicroBatching(self)

        def initialize(self, context):
            self.handle.micro_batch_size = 2
            self.handle.parallelism = {"preprocess": 2}

        def preprocess(self, rows):
            return [row["body"]["n"] for row in rows]

        def inference(self, numbers):
            return [{"square": n * n, "slice": len(numbers)} for n in numbers]

        def postprocess(self, outputs):
            return outputs
"""


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        server.deploy("stream", STREAMER, config={"responseTimeout": 3})
        yield server


def stream(server, path, job):
    return server.inference.stream("POST", f"/predictions/{path}", json=job)


def together(server, model, jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: server.predict(model, json=job), jobs))


@pytest.mark.parametrize("legacy", [False, True], ids=["handler_utils", "otf_message_handler"])
def test_body_is_the_pieces_then_the_return_value(server, legacy):
    response = server.predict("stream", json={"pieces": ["a", "é", "c"], "legacy": legacy})
    assert response.status_code == 200
    assert response.content == "aécend\n".encode()


def test_headers_and_first_piece_arrive_while_the_handler_runs(server, tmp_path):
    gate = tmp_path / "gate"
    with stream(server, "stream", {"pieces": ["first\n"], "gate": str(gate)}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.headers["x-model-note"] == "early"
        assert response.headers["x-request-id"]
        lines = response.iter_lines()
        assert next(lines) == "first"
        gate.touch()
        assert list(lines) == ["end"]


def test_one_connection_carries_streamed_and_plain_responses(server):
    with httpx.Client(base_url=server.url("inference"), timeout=TIMEOUT, trust_env=False) as client:
        for pieces in (["a", "b"], [], ["c"]):
            response = client.post("/predictions/stream", json={"pieces": pieces})
            assert response.text == "".join(pieces) + "end\n"


def test_response_timeout_restarts_with_each_piece(server):
    response = server.predict("stream", json={"pieces": list("abcd"), "pause": 1})
    assert response.text == "abcdend\n"


def test_client_leaving_midstream_does_not_disturb_the_next(server):
    with stream(server, "stream", {"pieces": ["x\n"] * 5, "pause": 0.1}) as response:
        assert next(response.iter_lines()) == "x"
    assert server.predict("stream", json={"pieces": ["mine "]}).text == "mine end\n"


def test_failure_midstream_does_not_look_like_a_complete_response(server):
    with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
        server.predict("stream", json={"pieces": ["a"], "pause": 0.2, "fail": True})
    assert server.predict("stream", json={"pieces": ["b"]}).text == "bend\n"


def test_each_request_in_a_batch_gets_its_own_stream(server):
    server.deploy("pair", BATCH_STREAMER, config={"batchSize": 2, "maxBatchDelay": 10_000})
    responses = together(server, "pair", [{"name": "a"}, {"name": "b"}])
    assert [r.text for r in responses] == ["a0 a1 of 2", "b0 b1 of 2"]


def test_continuous_batching_admits_a_request_between_steps(server, tmp_path):
    config = {"continuousBatching": True, "batchSize": 2, "maxBatchDelay": 10}
    server.deploy("steps", CONTINUOUS, config=config)
    gate = tmp_path / "gate"
    with stream(server, "steps", {"gate": str(gate)}) as long_running:
        lines = long_running.iter_lines()
        assert next(lines) == "1"
        assert server.predict("steps", json={"steps": 3}).text == "1\n2\nend\n"
        gate.touch()
        *counted, last = lines
    assert last == "end"
    assert counted == [str(step) for step in range(2, len(counted) + 2)]


def test_async_handler_overlaps_requests_and_sees_the_url_tail(server):
    server.deploy("llm", ASYNC, config={"asyncCommunication": True})
    with stream(server, "llm/1.0/v1/chat/completions", {}) as waiting:
        lines = waiting.iter_lines()
        assert next(lines) == "v1/chat/completions"
        assert server.predict("llm/1.0/v1/release", json={}).text == "released"
        assert list(lines) == ["end"]


def test_micro_batching_slices_a_batch_and_keeps_its_order(server):
    server.deploy("micro", MICRO_BATCHED, config={"batchSize": 4, "maxBatchDelay": 10_000})
    responses = together(server, "micro", [{"n": n} for n in range(4)])
    assert [r.json() for r in responses] == [{"square": n * n, "slice": 2} for n in range(4)]
