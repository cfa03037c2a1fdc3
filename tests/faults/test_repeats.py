"""Whose requests run twice, and what the clients of a failed batch hear of each other."""

import json
from pathlib import Path

import pytest

from tests.app.api.support import batches_of, together
from tests.support.faulty import FAULTY, error_of
from workers.handling.repeats import may_repeat
from workers.spec import ModelSpec

BATCHED = {"batchSize": 8, "maxBatchDelay": 0}
SECRET = "private@example.invalid"


@pytest.mark.parametrize(
    ("handler", "own_file", "setting", "repeats"),
    [
        ("image_classifier", "", None, True),
        ("array_handler", "", None, True),
        ("ts.torch_handler.text_classifier", "", None, True),
        ("workers.hub.text.embed:Embeddings", "", None, True),
        ("image_classifier", "", False, False),
        ("image_classifier", "image_classifier.py", None, False),
        ("workers.hub.speech", "workers/hub/speech.py", None, False),
        ("handler.py", "handler.py", None, False),
        ("handler.py", "handler.py", True, True),
        ("installed.package", "", None, False),
    ],
)
def test_only_our_handlers_and_those_that_ask_may_repeat(tmp_path, handler, own_file, setting, repeats):
    if own_file:
        (tmp_path / own_file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / own_file).write_text("from ts.torch_handler.image_classifier import ImageClassifier")
    spec = ModelSpec(name="m", model_dir=tmp_path, handler=handler, split_failed_batches=setting)
    assert may_repeat(spec) is repeats


@pytest.mark.parametrize(
    ("deed", "status"), [("fail", 503), ("refuse", 422), ("hog", 507), ("sys_exit", 500)]
)
def test_a_failed_batch_is_not_run_again_and_the_log_names_the_setting(deploy, isolation, gate, deed, status):
    source = FAULTY.replace("def nothing(", "def hog(self, job): raise MemoryError\n        def nothing(")
    model, seen = deploy(source, isolation=isolation, **BATCHED), gate.with_name("seen")
    with model.queued(gate, [{"n": 0, "seen": seen}, {"n": 1, "seen": seen}, {"do": deed}]) as futures:
        pass
    logged = model.wait_logged("splitFailedBatches: true")
    for response in (future.result() for future in futures):
        assert response.headers["x-request-id"] in error_of(response, status)
        assert response.headers["x-request-id"] in logged
    model.answer(n=2, seen=seen)
    assert seen.read_text().split() == ["0", "1", "2"]


@pytest.mark.parametrize(("setting", "status", "runs"), [(None, 500, 1), (True, 200, 2)])
def test_a_move_to_a_process_runs_the_request_again_only_if_allowed(deploy, tmp_path, setting, status, runs):
    source = f"""
        def handle(data, context):
            if data:
                with open({str(tmp_path / "seen")!r}, "a") as file:
                    print("ran", file=file)
                __builtins__["__import__"]("signal").signal(10, print)
                return ["ok"]
    """
    model = deploy(source, **({} if setting is None else {"splitFailedBatches": setting}))
    model.wait_placed("thread")
    assert model.ask().status_code == status
    assert len((tmp_path / "seen").read_text().split()) == runs
    assert "signals" in model.wait_placed("process")
    assert model.ask().text == "ok"


def enveloped(seen: Path, then: str) -> str:
    return f"""
        from ts.utils.util import PredictionException

        def handle(rows, context):
            if rows:
                with open({str(seen)!r}, "a") as file:
                    print(*rows, file=file)
                {then}
    """


def test_an_envelopes_wrong_count_fails_its_requests_without_a_second_run(server, deploy, tmp_path):
    model = deploy(enveloped(tmp_path / "seen", "return rows[:1]"), envelope="json", **batches_of(2))
    for response in together(lambda n: server.predict(model.name, json={"instances": [n]}), [1, 2]):
        assert "a list of 2" in error_of(response, 503)
    assert sorted((tmp_path / "seen").read_text().split()) == ["1", "2"]
    model.wait_logged("splitFailedBatches: true")


def test_a_request_with_a_bad_envelope_hears_its_own_error_and_not_its_neighbours(server, deploy, tmp_path):
    source = enveloped(tmp_path / "seen", "raise PredictionException(f'cannot read {rows}', 422)")
    model = deploy(source, envelope="json", **batches_of(3))
    bodies = [{"instances": [SECRET]}, {"instances": ["hello"]}, {}]
    private, other, bad = together(lambda body: server.predict(model.name, json=body), bodies)
    assert '"instances"' in error_of(bad, 400)
    assert SECRET not in error_of(other, 422) + error_of(private, 422)
    assert len((tmp_path / "seen").read_text().splitlines()) == 1
    model.wait_logged(SECRET)


ROW = """
    from pydantic import BaseModel
    from relight import HTTPError, model
    from ts.handler_utils.utils import send_intermediate_predict_response as send
    from ts.utils.util import PredictionException

    class Row(BaseModel):
        text: str
"""
RAISE = "raise HTTPError(422, f'cannot read {batch}', {'x-rows': str(batch)})"
REFUSE = "raise PredictionException(f'cannot read {data}', 422)"
REFUSERS = {
    "typed": (f"def predict(batch: list[Row]): {RAISE}", {}),
    "async": (f"async def predict(batch: list[Row]): {RAISE}", {}),
    "process": (f"def handle(data, context):\n        if data: {REFUSE}", {"isolation": "process"}),
    "continuous": (f"def handle(data, context):\n        if data: {REFUSE}", {"continuousBatching": True}),
    "sequences": (
        f"def handle(data, context):\n        if data: {REFUSE}",
        {"sequenceBatching": True, "maxNumSequence": 2},
    ),
    "piece": ("def handle(data, c): data and send([], c.request_ids, str(data), 422, c)", {}),
    "called": ("def predict(batch: list[Row]): model('quoter').predict(text=str(batch))", {}),
}


@pytest.fixture(scope="module")
def quoter(server):
    server.deploy("quoter", f"{ROW}\n    def predict(text: str): raise HTTPError(422, text)")


def both(server, model):
    return together(lambda text: server.predict(model.name, json={"text": text}), [SECRET, "hello"])


@pytest.mark.parametrize("kind", REFUSERS)
def test_only_the_log_hears_why_a_batch_of_several_was_refused(server, deploy, quoter, kind):
    source, config = REFUSERS[kind]
    model = deploy(f"{ROW}\n    {source}", **batches_of(2), **config)
    for response in both(server, model):
        assert response.headers["x-request-id"] in error_of(response, 422)
        assert SECRET not in response.text + str(response.headers)
    model.wait_logged(SECRET)
    assert SECRET not in json.dumps(model.describe())


def test_a_stream_that_its_batch_ends_hears_nothing_of_the_others(server, deploy):
    source = f"{ROW}\n    def predict(batch: list[Row]):\n        yield ['a', 'b']\n        {RAISE}"
    model = deploy(source, splitFailedBatches=True, **batches_of(2))

    def events(text):
        request = {"json": {"text": text}, "headers": {"accept": "text/event-stream"}}
        with server.client.stream("POST", f"/predictions/{model.name}", **request) as response:
            error = next(line for line in response.iter_lines() if '"error"' in line)
            return response.headers["x-request-id"], error

    for request_id, error in together(events, [SECRET, "hello"]):
        assert request_id in error and "422" in error and SECRET not in error
    model.wait_logged(SECRET)


def test_a_status_phrase_for_the_whole_batch_reaches_no_client(server, deploy):
    source = """
        def handle(data, context):
            context.set_all_response_status(422, str(data))
            return data and ["no"] * len(data)
    """
    for response in both(server, deploy(source, **batches_of(2))):
        assert (response.status_code, response.text) == (422, "no")
        assert SECRET not in response.reason_phrase + str(response.headers)


def test_a_batch_of_one_keeps_its_text_and_headers(server, deploy):
    model = deploy(f"{ROW}\n    {REFUSERS['typed'][0]}", **BATCHED)
    response = server.predict(model.name, json={"text": SECRET})
    assert SECRET in error_of(response, 422) and SECRET in response.headers["x-rows"]


def test_an_input_that_fails_validation_spares_its_batch(server, deploy):
    model = deploy(f"{ROW}\n    def predict(batch: list[Row]): return batch", **batches_of(2))
    good, bad = together(lambda body: server.predict(model.name, json=body), [{"text": "hi"}, {}])
    assert good.json() == {"text": "hi"} and bad.is_client_error and "text" in bad.text
