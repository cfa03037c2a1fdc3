"""Which way a handler is called, and what is said of one that cannot be."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty import error_of
from tests.support.server import write_mar

PAIRS = {"batchSize": 2, "maxBatchDelay": 60_000, "strictBatchDelay": True}
IN = "class In(BaseModel):\n    n: int\n"


def together(post, *bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: post(json=body), bodies))


@pytest.mark.parametrize("parameters", ["batch", "batch: list", "batch: list[dict]", "x, *, k: int = 1"])
def test_a_sole_parameter_gets_the_batch_as_it_came(typed, parameters):
    name = parameters.replace(",", ":").partition(":")[0]
    post = typed(f"def predict({parameters}): return [repr({name})]", task="embeddings")
    assert post(json={"n": 1}).text == "[{'n': 1}]"


@pytest.mark.parametrize("parameters", ["data, context", "data: list, ctx: object", "data, other", "*data"])
def test_data_and_context_stay_torchserves_form(typed, parameters):
    rows = "data[0]" if "*" in parameters else "data"
    post = typed(f"def handle({parameters}): return {rows} and [{rows}]")
    assert post(json=1).json() == [{"body": 1}]


def test_a_question_may_have_a_context(typed):
    post = typed("def predict(question: str, context: str): return question + context")
    assert post(json={"question": "a", "context": "b"}).text == "ab"


@pytest.mark.parametrize(
    "method",
    [
        "def predict(self, n: int): return [n, self.word]",
        "def predict(self, batch): return [[n, self.word] for n in batch]",
    ],
)
def test_a_class_is_loaded_once(typed, method):
    post = typed(
        f"""
        class Net:
            def predict(self): ...

        class Service:
            def load(self, model_dir, config):
                self.word = config["word"] + str(model_dir.is_dir())

            {method}
        """,
        word="folder",
    )
    assert post(json=1).json() == [1, "folderTrue"]


def test_async_calls_overlap_on_the_loop_that_loaded(typed, isolation):
    source = """
        async def load():
            global loop, barrier
            loop, barrier = asyncio.get_running_loop(), asyncio.Barrier(3)

        async def predict(n: int):
            await barrier.wait()
            return [n, loop is asyncio.get_running_loop()]
    """
    replies = together(typed(source, isolation=isolation), 1, 2, 3)
    assert [reply.json() for reply in replies] == [[1, True], [2, True], [3, True]]


@pytest.mark.parametrize("prefix", ["", "async "])
def test_in_a_batch_an_error_reaches_only_its_own_request(typed, prefix):
    source = f"""{IN}
{prefix}def predict(batch: list[In]):
    if any(item.n == 2 for item in batch):
        raise HTTPError(403)
    return [len(batch) if item.n else HTTPError(404, "No zero") for item in batch]
"""
    post = typed(source, splitFailedBatches=True, **PAIRS)
    zero, one = together(post, {"n": 0}, {"n": 1})
    assert (error_of(zero, 404), one.json()) == ("No zero", 2)
    two, one = together(post, {"n": 2}, {"n": 1})
    assert (error_of(two, 403), one.json()) == ("Forbidden", 1)


def test_a_handler_of_one_request_does_not_wait_for_a_batch(typed):
    assert typed("def predict(n: int): return n", **PAIRS)(json=1).json() == 1


def test_a_batch_streams_a_list_of_pieces(typed):
    body = "    for step in range(2): yield [str(step) if step < item.n else None for item in batch]"
    post = typed(f"{IN}def predict(batch: list[In]):\n{body}", **PAIRS)
    assert [reply.text for reply in together(post, {"n": 1}, {"n": 2})] == ["0", "01"]


def test_a_generator_that_forgot_its_annotation_is_told_so(typed):
    assert "as in `prompt: str`" in error_of(typed("def predict(prompt): yield 'a'")(json=1), 503)


def test_a_batch_with_too_few_results_is_told_so(typed):
    assert "a list of 1" in error_of(
        typed(f"{IN}def predict(batch: list[In]): return []")(json={"n": 1}), 503
    )


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("def predict(**inputs): ...", "Cannot call predict(**inputs): a request fills only named"),
        ("def infer(a: int): ...", "a class with `load` and `predict`; it has infer"),
        ("def predict(batch, k=1): ...", "each could have its own 'k'"),
        ("def predict(a: int, b: 'Missing'): ...", "annotation of 'b' is needed"),
        ("import pathlib\ndef predict(a: int, b: pathlib.Path): ...", "annotate 'b' as relight.Upload"),
        (
            "class Frame: ...\ndef predict(a: int, b: Frame): ...",
            "predict(a: int, b: Frame): a request cannot",
        ),
        ("def load(path): ...\ndef predict(a: int): ...", "Cannot call load(path): missing a required"),
        ("import relight\n@relight.task('chat')\ndef predict(a: int): ...", "text-generation"),
    ],
)
def test_a_form_that_cannot_be_called_is_explained_at_load(server, source, told):
    write_mar(server.store / "wrong.mar", source)
    assert told in error_of(server.register("wrong.mar", initial_workers=1), 500)


def test_a_failure_names_the_handlers_line_and_none_of_ours(server, typed):
    post = typed("def predict(n: int): return 1 / n")
    assert "ZeroDivisionError" in error_of(post(json=0), 503)
    (failure,) = server.describe(post.name)["failures"]
    assert failure["file"].endswith("handler.py")
    assert failure["traceback"].count("File ") == 1
