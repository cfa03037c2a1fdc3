import contextlib
import json
import socket

import httpx
import pytest

from tests.app.api.support import batches_of, together
from tests.support.faulty import error_of
from tests.support.server import wait_for

STREAMER = """
    import os, time
    from pathlib import Path
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def note(job, line):
        if "notes" in job:
            with open(job["notes"], "a") as file:
                file.write(f"{line}\\n")

    def handle(data, context):
        if data is None:
            return None
        jobs = [row.get("body", row) for row in data]
        job = max(jobs, key=len)

        def send(piece, code=200):
            pieces = [piece + each.get("name", "") for each in jobs]
            send_intermediate_predict_response(pieces, context.request_ids, "no more", code, context)

        note(job, "called")
        context.set_response_content_type(0, job.get("type", "text/plain"))
        for piece in job.get("pieces", []):
            send(piece)
            time.sleep(job.get("pause", 0))
        for count in range(job.get("megabytes", 0)):
            if context.client_disconnected():
                break
            send(f"{count % 10}" * 2**20)
            note(job, "sent")
        then = job.get("then")
        if then == "watch":
            while not context.client_disconnected():
                time.sleep(0.01)
        while then == "hang":
            time.sleep(0.01)
        if then == "raise":
            raise ValueError("at /secret/path")
        if then == "refuse":
            send("", 429)
        if then == "status":
            context.set_response_status(500)
        if then == "exit":
            raise SystemExit
        note(job, "left" if context.client_disconnected() else "finished")
        return [set() if then == "unsendable" else "end"] * (0 if then == "miscount" else len(jobs))
"""
FLOOD_MB = 64  # More than the server, a child's socket and the kernel hold between them.


class Notes:
    """What the handler has done so far."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def count(self, line):
        return self.path.read_text().split().count(line)


@pytest.fixture
def notes(tmp_path):
    return Notes(tmp_path / "notes")


@pytest.fixture(scope="module")
def patient(serve):
    return serve("patient", STREAMER)


@pytest.fixture(scope="module")
def hasty(serve):
    return serve("hasty", STREAMER, {"responseTimeout": 2})


def broken_stream(server, model, job):
    """Return what arrived before the connection was dropped."""
    received = b""
    with server.client.stream("POST", f"/predictions/{model}", json=job) as response:
        assert response.status_code == 200
        with pytest.raises(httpx.RemoteProtocolError):
            for chunk in response.iter_bytes():
                received += chunk
    return received


@contextlib.contextmanager
def not_reading(server, model, job):
    body = json.dumps(job)
    head = f"POST /predictions/{model} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as sock:
        sock.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        yield sock


def test_a_slow_reader_holds_the_handler_back_and_loses_nothing(server, patient, notes):
    job = {"megabytes": FLOOD_MB, "notes": str(notes.path)}
    with server.client.stream("POST", f"/predictions/{patient}", json=job) as response:
        for count, chunk in enumerate(response.iter_bytes(2**20)):
            assert chunk == (b"%d" % (count % 10) * 2**20 if count < FLOOD_MB else b"end")
            assert notes.count("sent") - count < FLOOD_MB * 3 // 4
    assert count == FLOOD_MB


def test_a_client_that_reads_nothing_is_dropped_and_the_worker_is_not_blamed(server, hasty, notes):
    restarts = server.describe(hasty)["restarts"]
    with not_reading(server, hasty, {"megabytes": FLOOD_MB, "notes": str(notes.path)}) as sock:
        wait_for(lambda: notes.count("left"), "the handler to be released")
        assert notes.count("sent") < FLOOD_MB
        assert not sock.makefile("rb").read().endswith(b"\r\n0\r\n\r\n")  # The closing chunk.
    assert server.predict(hasty, json={"pieces": ["a"]}).text == "aend"
    assert server.describe(hasty)["restarts"] == restarts


@pytest.mark.parametrize(
    "job", [{}, {"pieces": ["a"]}, {"megabytes": FLOOD_MB}], ids=["before", "midway", "blocked"]
)
def test_a_handler_can_tell_that_its_client_left(server, patient, notes, job):
    with not_reading(server, patient, {**job, "then": "watch", "notes": str(notes.path)}) as sock:
        wait_for(lambda: notes.count("called"), "the handler to start")
        assert not job or sock.recv(12) == b"HTTP/1.1 200"
        assert not notes.count("left")
    wait_for(lambda: notes.count("left"), "the handler to notice")
    assert server.predict(patient, json={"pieces": ["mine "]}).text == "mine end"


def test_the_timeout_limits_the_gap_and_not_the_whole(server, hasty):
    assert server.predict(hasty, json={"pieces": list("abcdefghij"), "pause": 0.25}).text == "abcdefghijend"
    assert broken_stream(server, hasty, {"pieces": ["a"], "then": "hang"}) == b"a"
    assert server.predict(hasty, json={}).text == "end"


@pytest.mark.parametrize("then", ["raise", "refuse", "status", "unsendable", "miscount", "exit"])
def test_a_failure_midway_never_looks_complete_and_is_never_run_again(server, patient, notes, then):
    breaks = server.log.count("Broke off a stream")
    assert (
        broken_stream(server, patient, {"pieces": ["a", "b"], "then": then, "notes": str(notes.path)})
        == b"ab"
    )
    assert server.predict(patient, json={"pieces": ["c"]}).text == "cend"
    assert notes.count("called") == 1
    server.wait_log("Broke off a stream", breaks + 1)


def test_a_failure_before_the_first_piece_has_its_own_status(server, patient):
    assert error_of(server.predict(patient, json={"then": "refuse"}), 429) == "no more"


@pytest.mark.parametrize("piece", ["data: 1\n\n", "data: 1\n"])
def test_an_event_stream_is_told_why_it_broke(server, patient, piece):
    job = {"pieces": [piece], "type": "text/event-stream", "then": "raise"}
    first, last = broken_stream(server, patient, job).decode().strip().split("\n\n")
    error = json.loads(last.strip().removeprefix("event: error\ndata: "))["error"]
    assert (first, error["code"]) == ("data: 1", 503)
    assert "ValueError" in error["message"] and "secret" not in last


@pytest.mark.parametrize(("envelope", "then"), [(None, "raise"), ("kserve", "raise"), ("kserve", "miscount")])
def test_a_batch_that_has_begun_to_stream_is_not_split_and_run_again(server, serve, notes, envelope, then):
    model = serve(f"pair_{envelope}", STREAMER, {"envelope": envelope, **batches_of(2)})
    jobs = [{"name": name, "pieces": ["for "], "then": then, "notes": str(notes.path)} for name in "ab"]
    bodies = [{"instances": [job]} if envelope else job for job in jobs]
    assert together(lambda body: broken_stream(server, model, body), bodies) == [b"for a", b"for b"]
    assert notes.count("called") == 1


def test_under_an_envelope_pieces_reach_the_request_that_holds_their_row(server, serve):
    model = serve("pair_kserve", STREAMER, {"envelope": "kserve", **batches_of(2)})
    bodies = [{"instances": [{"name": name, "pieces": ["+"]} for name in names]} for names in ("ab", "c")]
    first, second = together(lambda body: server.predict(model, json=body).text, bodies)
    assert json.loads(first.removeprefix("+a+b")) == {"predictions": ["end", "end"]}
    assert json.loads(second.removeprefix("+c")) == {"predictions": ["end"]}
