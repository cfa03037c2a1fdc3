"""`preprocess_workers`, in a real server."""

import base64
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.faulty import FAULTY, error_of, line_of
from tests.support.server import Server, wait_for, write_mar
from tests.workers.compat.vision_cases import MODELS, encoded, picture

pytestmark = pytest.mark.slow

HELPERS = "preprocess helpers"

# A job's "pre" and "run" say what to do in `preprocess` and in `inference`.
STAGED = """
    import ctypes, os, time, types
    from pathlib import Path
    import torch
    from ts.torch_handler.base_handler import BaseHandler
    from ts.utils.util import PredictionException

    def act(deed, job):
        if deed == "gate":
            Path(job["gate"]).touch()
            while Path(job["gate"]).exists():
                time.sleep(0.01)
        elif deed == "note":
            Path(job["gate"] + str(job["n"])).touch()
        elif deed == "hang":
            time.sleep(3600)
        elif deed == "nap":
            time.sleep(job["seconds"])
        elif deed == "segfault":
            ctypes.string_at(0)
        elif deed == "fail":
            raise ValueError("bad input")
        elif deed == "refuse":
            raise PredictionException("not today", 422)

    class Staged(BaseHandler):
        def initialize(self, context):
            self.device, self.model, self.pid = torch.device("cpu"), torch.nn.Identity(), os.getpid()

        def preprocess(self, data):
            jobs = [row["body"] for row in data]
            for index, job in enumerate(jobs):
                act(job.get("pre"), job)
                self.context.set_response_header(index, "x-prepared-by", str(os.getpid()))
            return torch.tensor([[job.get("n", 0)] * 2000 for job in jobs]).to(self.device), jobs

        def inference(self, data):
            for job in data[1]:
                act(job.get("run"), job)
            return self.model(data[0])

        def postprocess(self, data):
            return [{"n": n, "pid": os.getpid(), "batch": len(data)} for n in data.amax(dim=1).tolist()]
"""


def with_preprocess(body):
    return f"""{STAGED}
    class Other(Staged):
        def __init__(self):
            super().__init__()
            self.notes = {{"deep": types.SimpleNamespace(sizes=[])}}

        def preprocess(self, data):
            {body}
            return super().preprocess(data)
"""


@pytest.fixture
def staged(deploy):
    """A model whose worker has watched one request, and whose helpers have prepared another."""

    def staged(source=STAGED, **config):
        model = deploy(source, **{"preprocessWorkers": 2, "splitFailedBatches": True, **config})
        model.answer()
        model.pid = model.answer()["pid"]
        return model

    return staged


def optimizations(model):
    return model.describe()["handler"]["optimizations"]


def helper_pids(model):
    (fork_server,) = psutil.Process(model.pid).children()
    return {each.pid for each in fork_server.children() if each.status() != psutil.STATUS_ZOMBIE}


def prepared_by(response):
    assert response.status_code == 200, response.text
    return int(response.headers["x-prepared-by"])


def test_preprocess_runs_in_helpers_and_each_client_gets_its_own_answer(staged):
    model = staged(batchSize=4, maxBatchDelay=5, splitFailedBatches=False)
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(lambda n: model.ask(n=n), range(60)))
    assert [response.json()["n"] for response in responses] == list(range(60))
    assert {response.json()["pid"] for response in responses} == {model.pid}
    assert set(map(prepared_by, responses)) == helper_pids(model)
    assert model.describe()["handler"]["preprocessWorkers"] == 2
    assert optimizations(model) == {"level": "exact", "inUse": [HELPERS], "notInUse": {}}
    assert model.placements() == [("process", "READY")]


def test_the_next_batches_are_prepared_while_the_model_runs(staged, gate):
    model = staged()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(model.answer, run="gate", gate=gate)
        wait_for(gate.exists, "the model to be busy")
        later = [pool.submit(model.answer, pre="note", gate=gate, n=n) for n in (1, 2)]
        wait_for(lambda: all(gate.with_name(f"gate{n}").exists() for n in (1, 2)), "both to be prepared")
        assert not any(future.done() for future in (first, *later))
        gate.unlink()
    assert [future.result()["n"] for future in later] == [1, 2]


@pytest.mark.parametrize(("deed", "status"), [("fail", 503), ("refuse", 422), ("segfault", 500)])
def test_a_bad_input_to_preprocess_fails_alone_and_the_model_stays(staged, deed, status):
    model = staged(batchSize=4, maxBatchDelay=500, strictBatchDelay=True)
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda n: model.ask(pre=deed if n == 2 else "", n=n), range(4)))
    assert [response.status_code for response in responses] == [200, 200, status, 200]
    assert {responses[n].json()["pid"] for n in (0, 1, 3)} == {model.pid}
    assert len(helper_pids(model)) == 2
    assert optimizations(model)["inUse"] == [HELPERS]
    if deed != "refuse":
        line = line_of(STAGED, "string_at" if deed == "segfault" else "raise ValueError")
        assert model.last_failure()["line"] == line


@pytest.mark.parametrize("stage", ["pre", "run"])
def test_a_hang_gets_a_504_with_its_line_and_those_behind_it_are_served(staged, gate, stage):
    model = staged(responseTimeout=2)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(model.ask, gate=gate, **{stage: "gate"})
        wait_for(gate.exists, "the hang")
        behind = pool.submit(model.answer, n=7)
    assert "responseTimeout" in error_of(stuck.result(), 504)
    assert model.last_failure()["line"] - line_of(STAGED, "while Path") in (0, 1)
    assert behind.result()["n"] == 7
    assert (behind.result()["pid"] == model.pid) == (stage == "pre")


def test_waiting_for_the_model_does_not_count_against_a_batch(staged):
    model = staged(responseTimeout=2)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda n: model.answer(run="nap", seconds=0.9, n=n), range(4)))
    assert {answer["pid"] for answer in answers} == {model.pid}


def test_a_helper_that_is_killed_is_replaced_and_all_end_with_their_worker(staged):
    model = staged()
    before = helper_pids(model)
    for pid in before:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: len(helper_pids(model) - before) == 2, "new helpers")
    assert "SIGKILL" in model.wait_logged("a preprocess helper died")
    assert {prepared_by(model.ask()) for _ in range(4)} & helper_pids(model)

    family = psutil.Process(model.pid).children(recursive=True)
    assert "SIGSEGV" in error_of(model.ask(run="segfault"), 500)
    assert model.answer()["pid"] != model.pid
    wait_for(
        lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family), "no orphan"
    )


def test_a_worker_that_can_fork_no_more_helpers_is_rebuilt_without_losing_a_request(staged):
    model = staged()
    family = psutil.Process(model.pid).children(recursive=True)
    for process in family:
        process.kill()
    wait_for(
        lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family), "their end"
    )
    assert model.answer()["pid"] != model.pid


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("self.count = len(data)", "writes to self.count"),
        ("self.profiler_args[time.time()] = 1", "writes to self.profiler_args"),
        ("globals()['LAST'] = data", "writes to handler.LAST"),
        ("Staged.last = data", "writes to handler.Staged.last"),
        ("self.notes['deep'].sizes.append(len(data))", "writes to self.notes"),
        ("data[0]['body']['call'] = lambda: 0", "pickle"),
        ("assert os.getpid() == self.pid, 'CUDA does not survive a fork'", "raised AssertionError"),
        ("os.getpid() == self.pid or ctypes.string_at(0)", "SIGSEGV"),
    ],
)
def test_a_preprocess_that_helpers_would_get_wrong_runs_in_the_worker(staged, body, reason):
    model = staged(with_preprocess(body))
    assert reason in model.wait_logged(f"Running without {HELPERS}")
    assert reason in optimizations(model)["notInUse"][HELPERS]
    assert prepared_by(model.ask()) == model.pid
    wait_for(lambda: not psutil.Process(model.pid).children(), "the helpers to end")


def counting(file, then="pass"):
    """A handler that notes each request that its `preprocess` sees."""
    return with_preprocess(f"print(data[0]['body']['n'], file=open({str(file)!r}, 'a'), flush=True); {then}")


def test_asking_for_helpers_is_enough_and_no_request_is_prepared_twice(deploy, tmp_path):
    model = deploy(counting(tmp_path / "seen"), preprocessWorkers=2)
    responses = [model.ask(n=n, pre="fail" if n == 4 else "") for n in range(6)]
    assert responses.pop(4).status_code == 503
    assert [prepared_by(each) == each.json()["pid"] for each in responses] == [True] + [False] * 4
    assert (tmp_path / "seen").read_text().split() == list("012345")


def test_a_write_that_only_a_later_request_makes_is_neither_lost_nor_repeated(deploy, tmp_path):
    source = counting(tmp_path / "seen", "data[0]['body']['n'] < 2 or self.notes.update(last=data)")
    model = deploy(source, preprocessWorkers=1)
    responses = [model.ask(n=n) for n in range(4)]
    assert "writes to self.notes" in error_of(responses[2], 503)
    assert prepared_by(responses[3]) == responses[3].json()["pid"]
    assert (tmp_path / "seen").read_text().split() == list("0123")
    assert model.describe()["handler"]["preprocessWorkers"] == 0


def test_a_write_just_before_a_refusal_is_not_left_in_a_helper(deploy):
    model = deploy(with_preprocess("data[0]['body']['n'] < 2 or self.notes.update(n=1)"), preprocessWorkers=1)
    assert [model.answer(n=n)["n"] for n in range(2)] == [0, 1]
    assert "writes to self.notes" in error_of(model.ask(n=2, pre="refuse"), 503)
    assert prepared_by(response := model.ask(n=3)) == response.json()["pid"]


def test_a_result_that_a_helper_cannot_pass_on_is_not_prepared_again(deploy, tmp_path):
    source = counting(tmp_path / "seen", "data[0]['body']['shape'] = torch.empty(2, device='meta')")
    model = deploy(source, preprocessWorkers=1)
    responses = [model.ask(n=n) for n in range(3)]
    assert "passing the result of preprocess" in error_of(responses[1], 503)
    assert prepared_by(responses[2]) == responses[2].json()["pid"]
    assert (tmp_path / "seen").read_text().split() == list("012")


def test_helpers_that_never_work_cost_three_requests_and_repeat_none(deploy, tmp_path):
    model = deploy(counting(tmp_path / "seen", "assert os.getpid() == self.pid"), preprocessWorkers=1)
    assert [model.ask(n=n).status_code for n in range(5)] == [200, 503, 503, 503, 200]
    assert (tmp_path / "seen").read_text().split() == list("01234")


def test_what_the_model_writes_reaches_a_preprocess_that_reads_it(deploy):
    source = """
        class Own:
            offset = 0

            def preprocess(self, rows):
                return [row["body"]["n"] + self.offset for row in rows]

            def handle(self, rows, context):
                numbers = self.preprocess(rows)
                if numbers == [3]:
                    self.offset = 100
                return [{"n": n} for n in numbers]
    """
    model = deploy(source, preprocessWorkers=1)
    assert [model.answer(n=n)["n"] for n in range(1, 6)] == [1, 2, 3, 104, 105]
    assert "writes to self.offset" in optimizations(model)["notInUse"][HELPERS]


def test_helpers_do_not_share_a_connection_that_the_load_opened(deploy):
    source = """
        import socket

        def load():
            global ours, theirs
            ours, theirs = socket.socketpair()
            theirs.sendall(b"ab")

        def prepare(job: dict):
            return ours.recv(1).decode() or "closed"

        def predict(text):
            return text
    """
    model = deploy(source, preprocessWorkers=1)
    assert [model.ask().text for _ in range(2)] == ["a", "closed"]


def test_a_typed_generator_has_helpers_with_pictures_models_envelopes_and_warm_up(server):
    source = """
        import os, pydantic
        from PIL.Image import Image

        class Seen(pydantic.BaseModel):
            width: int
            helper: int

        def prepare(image: Image) -> Seen:
            return Seen(width=image.width, helper=os.getpid())

        def predict(seen: Seen):
            yield f"{seen.width} "
            yield str(seen.helper != os.getpid())
    """
    body = encoded(picture())
    files = {"handler.py": source, "sample.png": body}
    server.deploy("seen", files, config={"preprocessWorkers": 1, "warmup": ["sample.png"]})
    texts = [server.predict("seen", content=body).text for _ in range(2)]
    assert texts == [f"{picture().width} False", f"{picture().width} True"]
    instances = [{"image": base64.b64encode(body).decode()}] * 2
    reply = server.client.post("/v1/models/seen:predict", json={"instances": instances})
    assert reply.json() == {"predictions": [texts[1]] * 2}


NATIVE = """
    import os, relight

    class Model:
        def prepare(self, job: dict):
            if job["n"] < 0:
                raise relight.HTTPError(422, "too small")
            n = relight.model(job["ask"]).predict(n=job["n"]) if "ask" in job else job["n"]
            return {"n": n, "helper": os.getpid()}

        def predict(self, jobs: list):
            return [job | {"pid": os.getpid()} for job in jobs]
"""


def test_a_native_prepare_runs_in_helpers_and_a_refusal_fails_alone(deploy):
    model = deploy(NATIVE, preprocessWorkers=2, batchSize=4, maxBatchDelay=5)
    model.answer(n=0)
    with ThreadPoolExecutor(8) as pool:
        refused, *responses = pool.map(lambda n: model.ask(n=n), range(-1, 15))
    assert "too small" in error_of(refused, 422)
    assert [each.json()["n"] for each in responses] == list(range(15))
    assert all(each.json()["helper"] != each.json()["pid"] for each in responses)


def test_helpers_that_call_another_model_at_once_each_get_their_own_answer(deploy):
    slow = deploy(
        "import asyncio\nasync def predict(n: int):\n    await asyncio.sleep(0.3 / n)\n    return n"
    )
    model = deploy(NATIVE, preprocessWorkers=3)
    model.answer(n=9, ask=slow.name)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda n: model.answer(n=n, ask=slow.name), range(1, 7)))
    assert [each["n"] for each in answers] == list(range(1, 7))
    assert len({each["helper"] for each in answers} - {answers[0]["pid"]}) > 1


def test_a_helpers_error_is_quoted_in_the_log_alone(staged):
    model = staged(with_preprocess("assert os.getpid() == self.pid, 'a private row'"))
    model.wait_logged("a private row")
    assert "private" not in optimizations(model)["notInUse"][HELPERS]


@pytest.mark.parametrize(
    ("source", "other"),
    [
        (FAULTY, "preprocess method"),
        ("def predict(text: str): return text", "no prepare"),
        (with_preprocess("next(IDS)") + "    IDS = iter(range(9))", "iterator or file handler.IDS"),
    ],
    ids=["no preprocess", "no prepare", "an iterator"],
)
def test_helpers_that_cannot_be_had_fail_the_load_by_both_names(server, source, other):
    write_mar(server.store / "unfit.mar", source, config={"preprocessWorkers": 2})
    message = server.register("unfit.mar").json()["message"]
    assert "preprocessWorkers" in message and other in message


def test_a_handler_with_its_own_handle_and_an_envelope_is_staged(deploy, server):
    source = """
        import os

        class Own:
            def preprocess(self, rows):
                self.context.set_response_header(0, "x-prepared-by", str(os.getpid()))
                return [row * 2 for row in rows]

            def handle(self, rows, context):
                self.context = context
                return [[row, os.getpid()] for row in self.preprocess(rows)]
    """
    server.deploy("own", source, config={"preprocessWorkers": 1, "envelope": "json"})
    responses = [server.predict("own", json={"instances": [n, 5]}) for n in range(4)]
    for n, response in enumerate(responses):
        (first, pid), (second, _) = response.json()["predictions"]
        assert (first, second) == (2 * n, 10)
    assert prepared_by(responses[-1]) != pid


def test_helpers_share_a_built_in_handlers_batch_and_change_no_answer(server):
    for name, helpers in ("alone", 0), ("shared", 3):
        config = {
            "modelClass": "Classifier",
            "batchSize": 6,
            "maxBatchDelay": 20,
            "preprocessWorkers": helpers,
        }
        files = {"model.py": MODELS.read_bytes()}
        server.deploy(name, files, handler="image_classifier", modelFile="model.py", config=config)
    bodies = [encoded(picture().rotate(30 * n)) for n in range(11)] + [b"not a picture"]
    with ThreadPoolExecutor(12) as pool:
        alone, shared = (
            list(pool.map(lambda body, name=name: server.predict(name, content=body), bodies * 2))
            for name in ("alone", "shared")
        )
    assert [each.status_code for each in shared] == ([200] * 11 + [400]) * 2
    for one, other in zip(alone[:11] + alone[12:23], shared[:11] + shared[12:23], strict=True):
        assert other.json() == pytest.approx(one.json(), abs=1e-5)
    assert HELPERS in server.describe("shared")["handler"]["optimizations"]["inUse"]


def test_it_works_the_way_that_macos_starts_children():
    with Server(env={"_RELIGHT_PLATFORM": "darwin"}) as server:
        server.deploy("m", STAGED, config={"preprocessWorkers": 1})
        responses = [server.predict("m", json={"n": n}) for n in range(4)]
        assert prepared_by(responses[-1]) != responses[-1].json()["pid"]
        assert server.predict("m", json={"run": "segfault"}).status_code == 500
        assert server.predict("m", json={"n": 5}).json()["n"] == 5


def test_a_prepared_batch_is_not_prepared_again_when_its_worker_dies(deploy, gate, tmp_path):
    model = deploy(counting(seen := tmp_path / "seen"), preprocessWorkers=1)
    pid = model.answer(n=0)["pid"]
    with ThreadPoolExecutor() as pool:
        pool.submit(model.ask, run="gate", gate=gate, n=1)
        wait_for(gate.exists, "the model to be busy")
        behind = pool.submit(model.ask, n=2)
        wait_for(lambda: "2" in seen.read_text(), "a helper to prepare the next")
        os.kill(pid, signal.SIGKILL)
    assert "Worker died" in error_of(behind.result(), 500)
    assert model.answer(n=3) and seen.read_text().split() == list("0123")
