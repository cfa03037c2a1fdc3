"""What one model, or one client, may cost the others."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from app.http.errors import RETRY_AFTER_S, Pacer
from tests.support.server import wait_for

WORKING = """
    import hashlib

    def handle(data, context):
        if data and data[0]["body"]["do"] == "python":
            sum(number * number for number in range(1_000_000))
        elif data:
            hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)  # Native, and without the GIL.
        return data and [{}]
"""


def test_a_model_that_hogs_the_gil_moves_to_a_process_and_its_neighbour_stays(deploy):
    hog, polite, moved = deploy(WORKING), deploy(WORKING), threading.Event()

    def keep_busy(model, do):
        while not moved.is_set():
            model.answer(do)

    for _ in range(10):
        polite.answer("native")
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_busy, hog, "python") for _ in range(2)]
        try:
            assert "GIL busy" in hog.wait_placed("process")
        finally:
            moved.set()
    assert [client.result() for client in clients] == [None, None]
    assert polite.placements() == [("thread", "READY")]


def test_refusals_are_immediate_until_a_connection_ignores_retry_after(monkeypatch):
    now = 0.0
    monkeypatch.setattr("time.monotonic", lambda: now)
    pacer = Pacer()
    delays = [pacer.delay_s("eager") for _ in range(30)]
    assert delays[:5] == pytest.approx([0, 0, 0, 0.025, 0.05])
    assert max(delays) == delays[-1] == RETRY_AFTER_S
    assert pacer.delay_s("another") == 0
    now += 2 * RETRY_AFTER_S
    assert pacer.delay_s("eager") == 0


def test_a_connection_that_is_slowed_down_still_gets_its_refusals(server, deploy, gate):
    model = deploy(jobQueueSize=1)
    with model.queued(gate, [{}]), httpx.Client(base_url=server.url, trust_env=False) as client:
        responses = [client.post(f"/predictions/{model.name}", json={}) for _ in range(6)]
    assert {(response.status_code, response.headers["retry-after"]) for response in responses} == {(503, "1")}
    assert wait_for(lambda: model.ask().is_success)


def test_a_handlers_cycles_are_collected_without_waiting_for_many_more(deploy):
    source = """
        import weakref

        class Cycle:
            pass

        made, kept = [], []

        def handle(data, context):
            if data and data[0]["body"]["do"] == "litter":
                kept.extend([] for _ in range(5000))  # Enough for Python's own threshold.
                cycle = Cycle()
                cycle.itself = cycle
                made.append(weakref.ref(cycle))
            return data and [sum(ref() is None for ref in made)]
    """
    model = deploy(source, isolation="thread")
    for _ in range(3):  # One may be alive at the very moment of a collection, and so grow old.
        model.answer("litter")
    assert wait_for(model.answer, "the cycle to be collected", timeout=30) >= 1
