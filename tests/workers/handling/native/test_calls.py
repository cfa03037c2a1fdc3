"""One model calls another."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.faulty import error_of
from tests.support.server import wait_for

INNER = """
    def predict(request, text: str = "", gate: str = "", image: Image.Image | None = None):
        if gate:
            Path(gate).write_text("waiting")
            while not request.disconnected:
                time.sleep(0.01)
            Path(gate).write_text("left")
        if text == "refuse":
            raise HTTPError(403, "Not that")
        if image:
            return image.resize((1, 1))
        return {"text": text.upper(), "id": request.id, "left_s": request.deadline - time.monotonic()}
"""
OUTERS = {
    "def": "def predict(*, body: dict): return relight.model('inner').predict(body)",
    "async": "async def predict(*, body: dict): return await relight.model('inner').apredict(body)",
    "torchserve": "other = relight.model('inner')\n"
    "def handle(data, context): return data and [other.predict(data[0]['body'])]",
}
RELAY = """
    def predict(*, chain: list[str], gates: list[str] = []):
        for gate in gates[:1]:
            Path(gate).touch()
        while not all(Path(gate).exists() for gate in gates):
            time.sleep(0.01)
        return relight.model(chain[0]).predict(chain=chain[1:]) if chain else "end"
"""


@pytest.mark.parametrize("form", OUTERS)
def test_a_call_carries_the_id_the_deadline_errors_and_cancellation(typed, form, isolation, gate):
    typed(INNER, "inner")
    post = typed(OUTERS[form], isolation=isolation, responseTimeout=50)
    reply = post(json={"text": "a"})
    assert (reply.json()["text"], reply.json()["id"]) == ("A", reply.headers["x-request-id"])
    assert 0 < reply.json()["left_s"] < 51
    assert error_of(post(json={"text": "refuse"}), 403) == "The call to the model inner failed: Not that"

    with ThreadPoolExecutor(1) as pool, pytest.raises(httpx.ReadTimeout):
        pool.submit(post, json={"gate": str(gate)}, timeout=0.5).result()
    wait_for(lambda: gate.exists() and gate.read_text() == "left", "the cancellation", 30)


def test_a_caller_that_runs_out_of_time_frees_the_model_that_it_called(typed, gate):
    typed(INNER, "inner")
    assert typed(OUTERS["def"], responseTimeout=1)(json={"gate": str(gate)}).status_code == 504
    wait_for(lambda: gate.read_text() == "left", "the cancellation", 30)


def test_pictures_go_both_ways_and_threads_may_call(typed):
    typed(INNER, "inner")
    post = typed("""
        from concurrent.futures import ThreadPoolExecutor

        def predict(n: int):
            inner = relight.model("inner")
            with ThreadPoolExecutor(n) as pool:
                small = pool.map(lambda _: inner.predict(image=Image.new("RGB", (9, 9))), range(n))
                return [image.size for image in small]
    """)
    assert post(json=3).json() == [[1, 1]] * 3


@pytest.mark.parametrize(
    "outer",
    [
        "def predict(gate: str): yield from itertools.islice(relight.model('count').stream(gate), 3)",
        "def predict(gate: str): return itertools.islice(relight.model('count').stream(gate), 3)",
        "async def predict(gate: str):\n  async for piece in relight.model('count').astream(gate):\n"
        "    yield piece\n    if piece['n'] == 2: break",
    ],
)
def test_a_stream_is_relayed_and_ends_when_its_reader_stops(typed, outer, gate):
    source = """
        def predict(gate: str):
            try:
                yield from ({"n": n} for n in range(10**9))
            finally:
                Path(gate).touch()
    """
    typed(source, "count")
    assert typed(f"import itertools\n{outer}")(json=str(gate)).text == '{"n":0}\n{"n":1}\n{"n":2}\n'
    wait_for(gate.exists, "the inner stream to end", 30)


def test_a_cycle_a_long_chain_and_a_missing_model_are_errors(typed):
    names = [f"r{n}" for n in range(9)]
    first, *_ = [typed(RELAY, name) for name in names]
    assert first(json=names[1:8]).text == "end"
    assert "at most 8 models" in error_of(first(json=names[1:]), 508)
    assert error_of(first(json=["r1", "r0"]), 508).endswith("cycle: r0/1.0 -> r1/1.0 -> r0/1.0")
    assert "absent" in error_of(first(json=["absent"]), 404)


def test_two_requests_that_cross_do_not_deadlock(typed, tmp_path):
    a, b = typed(RELAY, "a"), typed(RELAY, "b")
    gates = [str(tmp_path / name) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(a, json={"chain": ["b"], "gates": gates})
        two = pool.submit(b, json={"chain": ["a"], "gates": gates[::-1]})
        assert sorted([one.result().status_code, two.result().status_code]) == [200, 508]


def test_a_load_may_call_and_a_death_in_the_called_model_is_an_error_for_one_request(typed):
    typed("import os\ndef predict(n: int): return os._exit(1) if n < 0 else n + 1", "inner", "process")
    post = typed("""
        one = relight.model("inner").predict(0)

        def predict(n: int):
            return relight.model("inner").predict(n * one)
    """)
    assert "inner failed: Worker died" in error_of(post(json=-1), 500)
    assert post(json=2).json() == 3
