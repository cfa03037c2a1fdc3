"""A 200 means that all of a request was read and that nothing failed, and a label names the body's format."""

import json

import pytest

from tests.app.api.grpc.support import GrpcServer, failure
from tests.app.api.support import post, tensor
from tests.app.workflows.support import register, write_war
from tests.support.faulty import error_of

SOURCES = {
    "rows": """
        from ts.handler_utils.utils import send_intermediate_predict_response

        def handle(data, context):
            return data and [answer(row, index, context) for index, row in enumerate(data)]

        def answer(row, index, context):
            if isinstance(row, int):
                context.set_response_status(row, "", index)
                return row
            row = row["body"] if isinstance(row.get("body"), dict) else row
            if "stream" in row:
                send_intermediate_predict_response([{}], context.request_ids, "", 200, context)
            if "header" in row:
                return context.get_request_header(index, "x-tag")
            return {"score": float(row["score"])} if "score" in row else sorted(row)
    """,
    "plain": """
        from relight import HTTPError

        def predict(batch):
            return [HTTPError(404, "No such") if each == 404 else {"score": float("nan")} for each in batch]
    """,
    "typed": """
        from relight import Upload

        def predict(file: Upload, k: int = 1, tags: list[str] = []):
            return [file.data.decode(), k, tags]
    """,
    "files": "def predict(*, files: list[bytes]): return [each.decode() for each in files]",
    "caller": """
        import relight

        def predict(score: str): return repr(relight.model("rows").predict(None, score=score))
    """,
}
SOURCES["enveloped"] = SOURCES["rows"]
FUNCTIONS = """
    def first(data, context): return data and [row["body"] for row in data]
    def last(data, context): return data and [row["body"] for row in data]
"""
TWO_FILES = [("data", b"first"), ("data", b"second")]


@pytest.fixture(scope="module")
def server():
    with GrpcServer() as server:
        for name, source in SOURCES.items():
            server.deploy(name, source, config={"envelope": "json"} if name == "enveloped" else None)
        write_war(server.store / "flow.war", "dag: {first: [last]}", FUNCTIONS)
        register(server, "flow.war").raise_for_status()
        yield server


@pytest.mark.parametrize(
    "path",
    [
        "/predictions/rows",
        "/predictions/plain",
        "/explanations/rows",
        "/models/rows/invoke",
        "/v1/models/plain:predict",
        "/v2/models/rows/infer",
        "/wfpredict/flow",
    ],
)
@pytest.mark.parametrize(
    "parts",
    [
        {"files": TWO_FILES},
        {"files": [("data", b"same")] * 2},
        {"data": {"data": ["1", "2"]}},
        {"params": {"data": ["1", "2"]}},
        {"data": {"data": "1"}, "params": {"data": "2"}},
        {"content": b"1", "params": {"data": "2"}},
    ],
    ids=str,
)
def test_inputs_that_would_overwrite_each_other_are_refused_by_name(server, path, parts):
    assert "'data'" in error_of(server.client.post(path, **parts), 400)


def test_what_loses_nothing_is_served(server):
    assert server.predict("rows", data={"k": "1"}, params={"k": "1"}).json() == ["k"]
    assert server.predict("rows", files={"data": b"1", "mask": b"2"}).json() == ["data", "mask"]
    assert (
        server.predict("rows", params={"header": 1}, headers=[("x-tag", "a"), ("x-tag", "b")]).text == "a, b"
    )


def test_a_typed_list_gets_every_value(server):
    reply = server.predict(
        "typed", files={"file": b"a"}, data={"tags": "x", "k": 2}, params={"tags": "y", "k": 2}
    )
    assert reply.json() == ["a", 2, ["x", "y"]]
    assert server.predict("files", files=TWO_FILES).json() == ["first", "second"]


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        ({"files": TWO_FILES}, "data"),
        ({"files": {"file": b"1", "data": b"2"}}, "file"),
        ({"files": {"file": b"1", "other": b"2"}}, "other"),
        ({"files": {"file": b"1"}, "data": {"k": 1}, "params": {"k": 2}}, "k"),
        ({"json": {"file": "YQ==", "k": 1}, "params": {"k": 2}}, "k"),
    ],
)
def test_a_typed_handler_drops_no_value_of_an_input_and_no_file(server, parts, name):
    assert error_of(server.predict("typed", **parts), 422).startswith(f"{name}: ")


def test_a_typed_handler_reads_the_query_beside_instances(server):
    reply = server.client.post("/v1/models/typed:predict?k=3", json={"instances": ["YQ=="]})
    assert reply.json() == {"predictions": [["a", 3, []]]}


def test_a_file_that_no_code_would_read_is_refused(server):
    message = b'{"instances": [200]}'
    reply = server.predict("enveloped", files={"data": message, "second": message})
    assert "'second' beside 'data'" in error_of(reply, 400)
    assert "'second' beside 'body'" in error_of(
        server.predict("plain", files={"body": b"1", "second": b"2"}), 400
    )
    code, details = failure(server.ask, "enveloped", data=message, second=b"\xff")
    assert code == "INVALID_ARGUMENT" and "'second'" in details


def test_torchserves_handlers_keep_nan_without_the_label(server):
    for score, text, label in (
        ("nan", "NaN", None),
        ("-inf", "-Infinity", None),
        ("1", "1.0", "application/json"),
    ):
        reply = server.predict("rows", data={"score": score})
        assert (reply.text, reply.headers.get("content-type")) == (f'{{\n  "score": {text}\n}}', label)
        reply = server.predict("enveloped", json={"instances": [{"score": score}]})
        assert text in reply.text and reply.headers.get("content-type") == label


def test_a_model_that_calls_one_still_gets_numbers(server):
    assert server.predict("caller", json="nan").text == "{'score': nan}"


def test_a_stream_of_documents_is_not_labelled_as_one(server):
    reply = server.predict("rows", data={"stream": 1})
    assert (reply.text, reply.headers.get("content-type")) == ('{}[\n  "stream"\n]', None)


def test_a_plain_function_sends_null_on_every_route(server):
    assert server.predict("plain", json=1).json() == {"score": None}
    reply = server.client.post("/v1/models/plain:predict", json={"instances": [1]})
    assert reply.json() == {"predictions": [{"score": None}]}
    assert post(server, "plain", tensor([1], "INT32")).json()["outputs"][0]["data"] == ['{"score":null}']
    assert json.loads(server.ask("plain", data="1")) == {"score": None}


def test_one_rows_error_is_its_requests_error(server):
    assert server.predict("enveloped", json={"instances": [200, 404, 200]}).status_code == 404
    reply = server.client.post("/v1/models/plain:predict", json={"instances": [1, 404]})
    assert (
        error_of(reply, 404) == error_of(post(server, "plain", tensor([1, 404], "INT32")), 404) == "No such"
    )
