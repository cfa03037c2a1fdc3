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
    assert cross(tmp_path, (a, ["b"]), (b, ["a"])) == [200, 508]


def test_a_load_may_call_and_a_death_in_the_called_model_is_an_error_for_one_request(typed):
    typed("import os\ndef predict(n: int): return os._exit(1) if n < 0 else n + 1", "inner", "process")
    post = typed("""
        one = relight.model("inner").predict(0)

        def predict(n: int):
            return relight.model("inner").predict(n * one)
    """)
    assert "inner failed: Worker died" in error_of(post(json=-1), 500)
    assert post(json=2).json() == 3


# Each makes its calls in another way. A request's first gate says that it has arrived, and it waits for all.
GATES = """
    def meet(gates):
        for gate in gates[:1]:
            Path(gate).touch()
        while not all(Path(gate).exists() for gate in gates):
            time.sleep(0.01)
"""
CROSSERS = {
    "stream": """
    def predict(*, chain: list[str], gates: list[str] = []):
        meet(gates)
        return list(relight.model(chain[0]).stream(chain=chain[1:])) if chain else "end"
    """,
    "blocked loop": """
    async def predict(*, chain: list[str], gates: list[str] = []):
        meet(gates)
        return relight.model(chain[0]).predict(chain=chain[1:]) if chain else "end"
    """,
}


def cross(tmp_path, *requests):
    """Send each model its chain, at the same time, and return the statuses."""
    gates = [str(tmp_path / str(number)) for number in range(len(requests))]
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [
            pool.submit(post, json={"chain": chain, "gates": gates[number:] + gates[:number]})
            for number, (post, chain) in enumerate(requests)
        ]
        return sorted(future.result().status_code for future in futures)


@pytest.mark.parametrize("way", CROSSERS)
def test_crossing_requests_end_however_they_call(typed, tmp_path, way):
    a, b = (typed(GATES + CROSSERS[way], name) for name in "ab")
    assert cross(tmp_path, (a, ["b"]), (b, ["a"])) == [200, 508]


def test_a_cycle_through_an_async_model_that_has_room_ends_too(typed, tmp_path):
    a, c = typed(RELAY, "a"), typed(RELAY, "c")
    typed("async def predict(*, chain: list[str]): return await relight.model('c').apredict(chain=[])", "b")
    assert cross(tmp_path, (a, ["b"]), (c, ["a"])) == [200, 508]


def test_a_group_of_ranks_counts_as_one_worker_in_a_cycle(typed, tmp_path):
    ranks = {"parallelType": "tp", "torchrun": {"nproc-per-node": 2}, "deviceType": "cpu"}
    a, b = typed(RELAY, "a", "process", **ranks), typed(RELAY, "b")
    assert cross(tmp_path, (a, ["b"]), (b, ["a"])) == [200, 508]
    assert a(json={"chain": ["b"]}).text == "end"


def test_each_call_to_a_model_with_sequences_is_a_sequence_of_its_own(typed):
    typed("def handle(data, context): return data and ['ok']", "inner", sequenceBatching=True)
    post = typed("def predict(): return [str(relight.model('inner').predict(1)) for _ in range(3)]")
    assert ["ok" in answer for answer in post().json()] == [True] * 3


def test_a_load_that_calls_itself_fails_at_once(server):
    source = "import relight\nrelight.model('selfish').predict(1)\ndef predict(n: int): return n"
    server.deploy("selfish", source, {"initial_workers": 0}, config={"lazy": True, "minWorkers": 1})
    error_of(server.predict("selfish", json=1), 503)
    assert "cycle: selfish/1.0 -> selfish/1.0" in server.describe("selfish")["failures"][-1]["message"]
    server.admin.delete("/models/selfish")


def test_a_load_in_a_thread_may_call_a_model_that_has_yet_to_load(server, typed):
    typed("def predict(n: int): return n + 1", "inner", "auto", lazy=True)
    assert typed("two = relight.model('inner').predict(1)\ndef predict(): return two")().json() == 2


def test_two_loads_that_must_both_be_threads_are_told_why_one_cannot_call_the_other(server, typed):
    typed("def predict(n: int): return n + 1", "inner", lazy=True)
    with pytest.raises(AssertionError, match=r"inner failed: Model inner/1\.0 failed to load"):
        typed("relight.model('inner').predict(1)\ndef predict(): ...")
    assert "only one thread loads at a time" in server.describe("inner")["failures"][0]["message"]


def test_each_fork_of_a_worker_gets_its_own_answers(typed):
    typed("async def predict(n: int):\n  await asyncio.sleep(0.2 - n / 20)\n  return n", "inner")
    source = """
        import multiprocessing
        inner = relight.model("inner")

        def ask(n):
            return inner.predict(n)

        def predict():
            first = ask(0)  # So the forks inherit a connection that is in use.
            with multiprocessing.get_context("fork").Pool(3) as forks:
                return [first, *forks.map(ask, [1, 2, 3], 1), ask(4)]
    """
    assert typed(source, isolation="process")().json() == [0, 1, 2, 3, 4]


def test_helpers_get_their_own_answers(typed):
    typed("async def predict(n: int):\n  await asyncio.sleep(0.2 - n / 20)\n  return n", "inner")
    source = """
        import os
        class Handler:
            def initialize(self, context): pass
            def preprocess(self, rows):
                return [[relight.model("inner").predict(row["body"]["n"]), os.getpid()] for row in rows]
            def handle(self, rows, context):
                return [[n, pid != os.getpid()] for n, pid in self.preprocess(rows)]
    """
    post = typed(source, isolation="process", preprocessWorkers=3)
    wait_for(lambda: post(json={"n": 4}).json() == [4, True], "a helper to prepare a request")
    with ThreadPoolExecutor(3) as pool:
        assert [n for n, _ in pool.map(lambda n: post(json={"n": n}).json(), range(3))] == [0, 1, 2]


def test_a_worker_whose_connection_breaks_is_rebuilt_and_says_why(server, typed, isolation):
    typed("def predict(n: int): return n", "inner")
    source = """
        def predict(*, cut: bool):
            if cut:
                relight.models.current_caller.get().connection._link.hang_up()
            return relight.model("inner").predict(1)
    """
    post = typed(source, isolation=isolation)
    assert post(json=False).json() == 1
    post(json=True)
    assert post(json=False).json() == 1
    description = server.describe(post.name)
    assert description["restarts"] == 1
    assert description["failures"][-1]["message"] == "its connection to the server broke"
