"""The native entry, called as a worker calls it but with no server."""

import asyncio
import json
import re
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest

from tests.workers.handling.native.support import request, tensors, unknown
from workers.formats import oip
from workers.handling.entry import EntryPointError
from workers.messages import Field, Request

# The calling rule.


@pytest.mark.parametrize(
    ("parameters", "task", "batches"),
    [
        ("x", None, True),
        ("x: list", None, True),
        ("x: list[int]", None, True),
        ("x: 'Annotated[list[int], 1] | None'", None, True),
        ("x: dict", None, False),
        ("x: tuple[int, ...]", None, False),
        ("x: object", None, False),
        ("*, x: list[int]", None, False),
        ("x: list[int], k: int = 1", None, False),
        ("x: list[str]", "embeddings", False),
        ("batch: list[str]", "embeddings", True),
        ("x", "embeddings", True),
        ("x: list[str]", "a key of the archive's own", True),
    ],
)
def test_a_sole_list_or_bare_parameter_is_a_batch(load, parameters, task, batches):
    source = f"def predict({parameters}): ..."
    assert load(source, task=task).entry.describe().batches is batches
    if task == "embeddings":
        assert load(f"@relight.task({task!r})\n{source}").entry.describe().batches is batches


def test_each_item_is_validated_against_the_lists_item_type(load):
    worker = load("def predict(texts: list[str]) -> list[int]: return [len(text) for text in texts]")
    asked = request("ab"), request(["ab"]), request(b"abc"), request(text="a"), request({"other": "a"})
    wrong = "422 body: Input should be a valid string"
    assert worker.answers(*asked) == [2, wrong, 3, 1, wrong]
    assert list(worker.sent[0]) == [1, 4]  # These did not wait for the others.


def test_an_item_that_is_a_dict_is_the_whole_body_or_form(load):
    worker = load("def predict(batch: list[dict[str, int]]): return batch")
    document = {"batch": 1, "parameters": 2}
    assert [worker(document), worker({}), worker(a="1", b="2")] == [document, {}, {"a": 1, "b": 2}]
    assert worker(document, k="1") == unknown("k")
    single = load("def predict(body: dict): return body")
    assert [single(document), single({})] == [document, {}]


@pytest.mark.parametrize("item", ["np.ndarray", "list[float]"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_tensors_rows_are_the_items_of_a_batch_of_arrays(load, item, rows):
    worker = load(f"import numpy as np\ndef predict(batch: list[{item}]): return [[len(x)] for x in batch]")
    (answer,) = worker.answers(tensors(x=("FP32", [rows, 3], [0.5] * 3 * rows)))
    assert [(each["shape"], each["data"]) for each in answer["outputs"]] == [([rows, 1], [3] * rows)]


@pytest.mark.parametrize(
    "source",
    [
        "def predict(x: 'Missing'): ...",
        "def predict(x: 'list[Missing]'): ...",
        "def predict(x) -> 'Missing': ...",
        "def prepare(x: 'Missing'): ...\ndef predict(batch): ...",
        "@dataclass\nclass Out:\n    user: 'Missing'\ndef predict(x: int) -> Out: ...",
    ],
)
def test_an_annotation_that_cannot_be_evaluated_fails_the_load(load, source):
    with pytest.raises(EntryPointError, match="'Missing' is not defined"):
        load(source)


def test_torchserves_form_needs_no_annotation_evaluated(load):
    assert load("def handle(data: 'Rows', context: 'Missing'): return data")(1) == {"body": 1}


def test_a_step_of_continuous_batching_takes_raw_tensors_as_json_once(load):
    source = "def handle(data, context): return data and [list(row) for row in data]"
    worker = load(source, continuous_batching=True)
    body, length = oip.encode(oip.Message([oip.Tensor("x", "INT8", [1], b"\1")]), "inputs")
    first = Request("id", [Field("body", body)], [(oip.HEADER_LENGTH.encode(), b"%d" % length)], "v2")
    assert worker.answers(first, replace(first, fields=[])) == [["body"], []]


def test_an_untyped_handler_gives_compact_json_and_needs_no_pydantic(load, tmp_path):
    (reply,) = load("def predict(batch): return batch").replies(request({"a": [1, 2**70]}))
    assert reply.body == b'{"a":[1,1180591620717411303424]}'
    (tmp_path / "echo.py").write_text("def predict(batch): return batch")
    code = f"""
        import pathlib, sys, workers
        from ts.context import Context
        from workers.handling.loading import load_entry
        from workers.spec import ModelSpec
        sys.path.insert(0, folder := {str(tmp_path)!r})
        (context := Context("m", folder, None, 1, None, "0")).system_properties["device"] = "cpu"
        load_entry(ModelSpec(name="m", model_dir=pathlib.Path(folder), handler="echo.py"), context, print)
        print(*{{"pydantic", "pydantic_core", "numpy"}} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)]).split() == []


# Names that the handler does not have.

HIDE = [
    "def predict(text: str, redact: bool = False): return [redact]",
    "class In(BaseModel):\n  text: str\n  redact: bool = False\ndef predict(x: In): return [x.redact]",
    "@dataclass\nclass In:\n  text: str\n  redact: bool = False\n"
    "def predict(batch: list[In]): return [[x.redact] for x in batch]",
    "def prepare(text: str, redact: bool = False): return [redact]\ndef predict(batch): return batch",
]


def ways_to_give(name):
    return [
        request({"text": "a", name: True}),
        request({"text": "a", "parameters": {name: True}}),
        request({"text": "a"}, **{name: "true"}),
        request(text="a", parameters=json.dumps({name: True})),
        request({"instances": [{"text": "a", name: True}]}, "v1"),
        request({"instances": ["a"], "parameters": {name: True}}, "v1"),
        request({"instances": ["a"], name: True}, "v1"),
        request({"instances": ["a"]}, "v1", **{name: "true"}),
        tensors({name: True, "priority": 1}, text=("BYTES", [1], ["a"])),
        tensors(text=("BYTES", [1], ["a"]), **{name: ("BOOL", [1], [True])}),
    ]


@pytest.mark.parametrize("source", HIDE)
def test_a_name_is_honoured_or_refused_wherever_it_stands(load, source):
    worker = load(source)
    for right, wrong in zip(ways_to_give("redact"), ways_to_give("redcat"), strict=True):
        assert b"[true]" in worker.replies(right)[0].body
        (refusal,) = worker.replies(wrong)
        assert (refusal.status, "'redcat'" in refusal.message) == (422, True)


def test_an_untyped_handler_refuses_what_it_would_not_be_given(load):
    worker = load("def predict(batch): return batch")
    asked = request(1, k="2"), request({"instances": [1], "parameters": {"k": 2}}, "v1")
    assert worker.answers(*asked, tensors({"k": 2}, x=("INT8", [1], [1]))) == [unknown("k")] * 3
    assert worker(k="2") == {"k": "Mg=="}


def test_only_a_models_own_setting_lets_other_names_in(load):
    worker = load("""
        class Strict(BaseModel):
            n: int = 0

        class Open(BaseModel, extra="allow"):
            strict: list[Strict] = []

        class Deaf(BaseModel, extra="ignore"): ...

        class In(BaseModel):
            open: Open | None = None
            deaf: dict[str, Deaf] = {}

        def predict(item: In): return item.model_dump(exclude_defaults=True)
    """)
    assert worker({"open": {"k": 1}, "deaf": {"a": {"k": 1}}}) == {"open": {"k": 1}, "deaf": {"a": {}}}
    assert worker({"open": {"k": 1}, "k": 1}) == unknown("k")
    assert worker({"open": {"k": 1, "strict": [{"k": 1}]}}) == unknown("open.strict.0.k")
    allowing = load("class In(BaseModel, extra='allow'): ...\ndef predict(x: In): return x.model_extra")
    assert [allowing({}), allowing({"a": 1}, b="2")] == [{}, {"a": 1, "b": "2"}]


def test_an_alias_is_the_name_in_a_query_too(load):
    worker = load("def predict(top_k: Annotated[int, Field(alias='topK')] = 1): return top_k")
    assert [worker(topK="2"), worker({"topK": 2}), worker(top_k="2")] == [2, 2, unknown("top_k")]


# The stage that comes before `predict`.

PREPARE = """
    def prepare(n: int, request):
        if n == 0:
            raise HTTPError(404, "No zero")
        request.reply_headers["x-seen"] = request.reply_headers.get("x-seen", "") + str(n)
        return 12 // (n - 1)
"""


@pytest.mark.parametrize("in_class", [False, True])
def test_a_request_that_prepare_refuses_or_fails_on_ends_alone(load, in_class):
    source = PREPARE + "\n    def predict(batch): return [[n, len(batch)] for n in batch]"
    if in_class:
        source = "class Handler:\n" + re.sub(r"(def \w+\()", r"\1self, ", source)
    worker = load(source)
    assert worker.answers(*map(request, [2, 0, 1, "x", 3])) == [
        [12, 2],
        "404 No zero",
        "503 Prediction failed: the handler raised ZeroDivisionError",
        "422 n: Input should be a valid integer, unable to parse string as an integer",
        [6, 2],
    ]
    assert worker.entry.describe().parameters == ("n",)


def test_each_instance_is_prepared_and_they_share_their_request(load):
    worker = load(PREPARE + "\n    def predict(n: int): return -n")
    (reply,) = worker.replies(request({"instances": [2, 3]}, "v1"))
    assert (reply.body, reply.headers) == (b'{"predictions":[-12,-6]}', [(b"x-seen", b"23")])


def test_a_bare_prepare_is_given_one_body(load):
    worker = load("def prepare(body): return type(body).__name__\ndef predict(name: str): return [name]")
    assert [worker({"a": 1}), worker(b"x")] == [["dict"], ["bytes"]]


@pytest.mark.parametrize(
    "source",
    [
        "def prepare(n): return n + 1\ndef predict(batch): return list(map(prepare, batch))",
        "class A:\n  def prepare(self, n): return n + 1\n  def predict(self, n: int): return self.prepare(n)",
        "from operator import neg as prepare\ndef predict(n: int): return n + 1",
    ],
)
def test_a_helper_named_prepare_stays_a_helper(load, source):
    worker = load(source)
    assert (worker(1), worker.entry.describe().prepares) == (2, False)


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("async def prepare(n: int): ...\ndef predict(batch): ...", "cannot be async"),
        ("def prepare(n: int): ...\ndef predict(a: int, b: int): ...", "takes one input"),
    ],
)
def test_a_prepare_that_cannot_be_a_stage_fails_the_load(load, source, told):
    with pytest.raises(EntryPointError, match=told):
        load(source)


def test_a_named_function_has_no_stage_since_prepare_may_be_a_workflows_node(load):
    assert load("def prepare(n: int): return 0\ndef predict(n: int): return n", ":predict")(1) == 1


def test_an_instance_may_call_its_input_data_but_only_once(load):
    worker = load("def predict(n: int): return n")
    assert worker({"instances": [{"data": 1}]}, "v1") == {"predictions": [1]}
    assert "'body'" in worker({"instances": [{"data": 1, "body": 2}]}, "v1")


def test_a_reply_that_would_be_too_large_is_refused_before_the_work(load):
    source = "def prepare(n: int, request): request.reserve(numbers=n)\ndef predict(batch): return batch"
    worker = load(source, max_response_size=1000)
    small, large = worker.answers(request(40), request({"instances": [40, 40]}, "v1"))
    assert (small, large[:32]) == (None, "400 The answer could take 1616 b")


def test_pieces_that_are_joined_renew_the_deadline_and_have_a_limit(load):
    worker = load("def predict(n: int): yield from 'a' * n", max_response_size=100)
    assert (worker({"instances": [2]}, "v1"), worker.sent) == ({"predictions": ["aa"]}, [{}, {}])
    assert "more than max_response_size" in worker({"instances": [10**6]}, "v1")
    assert len(worker.sent) == 2 + 101


def test_a_result_that_may_be_a_stream_is_described_by_its_whole_form(load):
    output = load("def predict(n: int) -> str | Iterator[dict]: ...").entry.describe().output
    assert list(output) == ["text/plain", "text/event-stream"]


def test_a_handler_reports_progress_and_what_its_load_found(load):
    worker = load("""
        from workers.description import Facts

        def load(spec): return Facts(dimensions=len(spec.name), example={"n": 7})
        def predict(n: int, request): request.report_progress()
    """)
    description = worker.entry.describe()
    assert (description.dimensions, description.example, description.example_is_made_up) == (
        1,
        {"n": 7},
        False,
    )
    assert (worker(1), worker.sent) == (None, [{}])


def test_a_tasks_model_takes_its_input_in_each_of_the_clients_shapes(load):
    source = """
        class Options(BaseModel):
            k: int = 1

        class In(Options):
            inputs: str | list[str]

        def predict(form: In): return [form.inputs, form.k]
    """
    worker = load(source, task="embeddings")
    document = {"inputs": "a", "parameters": {"k": 2, "unset": None}}
    spelt = [json.dumps(document, indent=1).encode(name) for name in ("utf-8", "utf-8-sig", "utf-16")]
    asked = *map(request, spelt), request(b"a", k="2"), request("a", k="2"), request(data="a", k="2")
    assert worker.answers(*asked) == [["a", 2]] * len(asked)
    assert [worker(b' ["a"]'), worker(b"[1] A footnote")] == [[["a"], 1], ["[1] A footnote", 1]]
    assert worker(b'{"inputs": "a", "j": 1}') == unknown("j")
    assert worker({"inputs": "a", "k": 1, "parameters": {"k": 2}}).startswith("400 k: given both")


@pytest.mark.parametrize("annotation", ["str", "str | list[str]", "list[str]"])
@pytest.mark.parametrize("broken", ['{"inputs": "a"', '["a", "b"', ' [ {\n"text": "a"},]'])
def test_a_task_refuses_broken_json_with_no_content_type(load, annotation, broken):
    source = f"def predict(inputs: {annotation}): return [inputs]"
    worker = load(source, task="embeddings")
    for body in broken.encode(), broken.encode("utf-16"):
        assert re.fullmatch(r"422 body: Invalid JSON: .* line \d.* send it as text/plain", worker(body))
    as_text = Request("id", [Field("body", broken.encode(), "text/plain")])
    assert worker.answers(as_text)[0] in ([broken], [[broken]])
    assert worker(b"[1] A footnote") in (["[1] A footnote"], [["[1] A footnote"]])
    assert load("def predict(text: str): return [text]")(broken.encode()) == [broken]


OVERLAPPING = """
    running = set()
    async def predict(text: str):
        running.add(text)
        try:
            await asyncio.sleep(60 if text == "slow" else 0)
            seen = len(running)
            await asyncio.sleep(0)
            return 1 / 0 if text == "bad" else seen
        finally:
            running.remove(text)
"""


def run_instances(worker, *instances):
    async def run():
        item = worker.entry.decode(request({"instances": instances}, "v1"))
        try:
            return json.loads(worker.entry.encode(*await worker.entry.run([item], None, worker)).body)
        finally:
            await asyncio.sleep(0)
            assert not worker.entry.target.__globals__["running"]

    return asyncio.run(run())


def test_the_instances_of_one_request_overlap_in_an_async_handler(load):
    assert run_instances(load(OVERLAPPING), "a", "b", "c") == {"predictions": [3, 3, 3]}
    assert run_instances(load(OVERLAPPING, sequence_batching=True), "a", "b") == {"predictions": [1, 1]}


def test_an_instance_that_fails_cancels_the_others(load):
    with pytest.raises(ZeroDivisionError):
        run_instances(load(OVERLAPPING), "slow", "bad")


def test_instances_that_each_make_a_call_have_a_limit(load):
    worker = load("def prepare(body): return body\ndef predict(x: int): return x")
    assert worker({"instances": [1] * 4096}, "v1") == {"predictions": [1] * 4096}
    assert worker({"instances": [1] * 4097}, "v1").startswith("400 One request may hold at most 4096 items")


@pytest.mark.parametrize("shared", ["a" * 10**6, [[]] * 2048], ids=["long", "many"])
def test_what_the_items_of_a_request_share_is_not_copied_without_limit(load, shared):
    worker = load("def predict(text: str, shared: str | list): return 1", task="embeddings")

    def ways(texts):
        return (
            request({"instances": texts, "parameters": {"shared": shared}}, "v1"),
            request({"inputs": texts, "shared": shared}),
            tensors({"shared": shared}, text=("BYTES", [len(texts)], texts)),
        )

    assert [reply.status for reply in worker.replies(*ways(["a"] * 8))] == [200] * 3
    for answer in worker.answers(*ways(["a"] * 4096)):
        assert answer.startswith("400 The inputs that these 4096 items share would take")
