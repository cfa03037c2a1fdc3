"""The inference API: what a handler receives, and what the client gets back."""

import ast
import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.harness import assert_error, wait_for

# Answers with a Python literal of its input, or does what the x-action header names.
PROBE = """
    import ast, io, os
    from ts.utils.util import PredictionException

    def handle(data, context):
        if data is None:
            return None
        action = globals()[context.get_request_header(0, "x-action") or "show"]
        return action(data[0], context)

    def show(row, context):
        return [repr({k: bytes(v) if isinstance(v, bytearray) else v for k, v in row.items()})]

    def body_type(row, context):
        return [type(row["body"]).__name__]

    def headers(row, context):
        return [{name: context.get_request_header(0, name) for name in row["body"]}]

    def request_id(row, context):
        return [context.get_request_id(0)]

    def literal(row, context):
        return ast.literal_eval(row["body"].decode())

    def custom(row, context):
        context.set_response_status(row["body"], "Custom", 0)
        context.set_response_content_type(0, "text/csv")
        context.set_response_header(0, "X-Model-Note", "fresh")
        return ["a,b"]

    def refuse(row, context):
        raise PredictionException(*row["body"])

    def crash(row, context):
        raise ValueError("boom")

    def die(row, context):
        os._exit(1)

    def make_tensor(row, context):
        try:
            import torch
        except ImportError:
            return ["no torch"]
        return [torch.tensor([[1, 2], [3, 4]])]

    def load_tensor(row, context):
        import torch
        return [torch.load(io.BytesIO(row["body"])).tolist()]
"""

# Reports each request's batch. A request with a "gate" blocks for as long as that file exists.
BATCHER = """
    import pathlib, time

    def handle(data, context):
        if data is None:
            return None
        rows = [row["body"] for row in data]
        for index, row in enumerate(rows):
            if "gate" in row:
                gate = pathlib.Path(row["gate"])
                gate.touch()
                while gate.exists():
                    time.sleep(0.02)
            context.set_response_status(row.get("status", 200), "", index)
            context.set_response_header(index, "x-tag", context.get_request_header(index, "x-tag"))
        return [
            {"n": row["n"], "batch": len(rows), "id": context.get_request_id(index)}
            for index, row in enumerate(rows)
        ]
"""

BINARY = b"\x89PNG\r\n\x00\xff"


@pytest.fixture(scope="module", autouse=True)
def models(server):
    server.deploy("probe", PROBE)
    server.deploy("batcher", BATCHER, config={"batchSize": 3, "maxBatchDelay": 300, "jobQueueSize": 4})


def seen(response):
    assert response.status_code == 200, response.text
    return ast.literal_eval(response.content.decode())


def act(server, action, path="/predictions/probe", headers=None, **request):
    return server.inference.post(path, headers={"x-action": action, **(headers or {})}, **request)


def test_ping(server):
    response = server.inference.get("/ping")
    assert (response.status_code, response.json()) == (200, {"status": "Healthy"})


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        ("image/png", BINARY, BINARY),
        ("application/json", b'{"x": [1, null]}', {"x": [1, None]}),
        ("application/json; charset=utf-8", '["é"]'.encode(), ["é"]),
        ("application/json", b"{broken", b"{broken"),
        ("text/csv; charset=utf-8", "é,1\n".encode(), "é,1\n"),
        ("text/plain", BINARY, BINARY),
        (None, b'{"x": 1}', b'{"x": 1}'),
    ],
    ids=["binary", "json", "json-charset", "broken-json", "text", "not-utf8", "untyped"],
)
def test_body_is_decoded_by_content_type(server, content_type, body, expected):
    headers = {"Content-Type": content_type} if content_type else {}
    assert seen(server.predict("probe", content=body, headers=headers)) == {"body": expected}


def test_undecoded_body_is_a_bytearray(server):
    assert act(server, "body_type", content=BINARY).text == "bytearray"


def test_put_as_sent_by_curl_upload(server):
    response = server.inference.put("/predictions/probe", content=BINARY, headers={"Expect": "100-continue"})
    assert seen(response) == {"body": BINARY}


def test_chunked_upload(server):
    assert seen(server.predict("probe", content=iter([b"ab", b"cd"]))) == {"body": b"abcd"}


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_no_body_gives_empty_bytes(server, method):
    assert seen(server.inference.request(method, "/predictions/probe")) == {"body": b""}


def test_urlencoded_fields_as_sent_by_curl_data(server):
    response = server.predict(
        "probe",
        content=b"data=caf%C3%A9+au+lait&raw=%ff&empty=&padded=YQ==",
        headers={"Content-Type": "application/x-www-form-urlencoded"},
    )
    assert seen(response) == {
        "data": "café au lait".encode(),
        "raw": b"\xff",
        "empty": b"",
        "padded": b"YQ==",
    }


def test_multipart_files_are_decoded_by_their_own_type_and_fields_stay_bytes(server):
    response = server.predict(
        "probe",
        data={"top_k": "5"},
        files={
            "data": ("cat.png", BINARY, "image/png"),
            "options": ("options.json", b'{"x": 1}', "application/json"),
            "note": ("note.txt", b"hello", "text/plain"),
        },
    )
    assert seen(response) == {"top_k": b"5", "data": BINARY, "options": {"x": 1}, "note": "hello"}


def test_multipart_file_without_a_type_as_sent_by_requests(server):
    part = b'--b\r\nContent-Disposition: form-data; name="data"; filename="data"\r\n\r\nabc\r\n--b--\r\n'
    response = server.predict(
        "probe", content=part, headers={"Content-Type": "multipart/form-data; boundary=b"}
    )
    assert seen(response) == {"data": b"abc"}


def test_query_string_does_not_displace_the_body(server):
    assert seen(server.predict("probe", content=b"x", params={"body": "y", "q": "1"}))["body"] == b"x"


@pytest.mark.parametrize("path", ["/invocations", "/models/probe/invoke"])
def test_sagemaker_routes_pass_the_query_string_as_inputs(server, path):
    response = server.inference.post(path, content=b"x", params={"model_name": "probe", "q": "1"})
    assert seen(response) == {"body": b"x", "model_name": b"probe", "q": b"1"}


def test_request_headers_are_found_as_the_client_spelled_them(server):
    names = ["X-Tenant-ID", "x-lower", "Content-Type", "body", "X-Absent"]
    response = act(server, "headers", headers={"X-Tenant-ID": "acme", "x-lower": "1"}, json=names)
    assert response.json() == {
        "X-Tenant-ID": "acme",
        "x-lower": "1",
        "Content-Type": "application/json",
        "body": {"content-type": "application/json"},
        "X-Absent": None,
    }


def test_the_route_shows_in_pseudo_headers(server):
    def pseudo(path):
        return act(server, "headers", path, json=["explain", "url_path"]).json()

    assert pseudo("/predictions/probe") == {"explain": "False", "url_path": ""}
    assert pseudo("/explanations/probe") == {"explain": "True", "url_path": ""}
    assert pseudo("/predictions/probe/1.0/v1/chat") == {"explain": "False", "url_path": "v1/chat"}


def test_request_id_is_a_fresh_uuid_that_the_handler_sees(server):
    first, second = act(server, "request_id"), act(server, "request_id")
    assert first.headers["x-request-id"] == first.text == str(uuid.UUID(first.text))
    assert second.text != first.text


def media_type(response):
    return response.headers.get("content-type", "").partition(";")[0]


# TorchServe sends no Content-Type unless the handler sets one; a truthful one is allowed too.
@pytest.mark.parametrize(
    ("value", "body", "fitting_type"),
    [('"é"', '"é"'.encode(), "text/plain"), (BINARY, BINARY, "application/octet-stream")],
    ids=["str", "bytes"],
)
def test_str_and_bytes_are_sent_verbatim(server, value, body, fitting_type):
    response = act(server, "literal", content=repr([value]))
    assert (response.status_code, response.content) == (200, body)
    assert media_type(response) in ("", fitting_type)


@pytest.mark.parametrize(
    ("value", "parsed"),
    [
        ({"z": 0.9, 1: "é"}, {"z": 0.9, "1": "é"}),
        ([1, (2, True)], [1, [2, True]]),
        (0.25, 0.25),
        (None, None),
    ],
    ids=["dict", "list", "number", "none"],
)
def test_other_values_are_sent_as_json(server, value, parsed):
    response = act(server, "literal", content=repr([value]))
    assert response.status_code == 200
    assert repr(response.json()) == repr(parsed)  # repr, so that key order counts
    assert media_type(response) in ("", "application/json")


def test_a_tensor_is_sent_in_torch_save_format(server):
    saved = act(server, "make_tensor").content
    if saved == b"no torch":
        pytest.skip("the server's Python has no torch")
    assert act(server, "load_tensor", content=saved).json() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("status", [201, 422])
def test_handler_sets_status_type_and_headers(server, status):
    response = act(server, "custom", json=status)
    assert (response.status_code, response.text) == (status, "a,b")
    assert (media_type(response), response.headers["x-model-note"]) == ("text/csv", "fresh")


def test_prediction_exception_sets_status_and_message(server):
    assert assert_error(act(server, "refuse", json=["bad input", 422]), 422)["message"] == "bad input"
    assert assert_error(act(server, "refuse", json=["no code"]), 500)["message"] == "no code"


@pytest.mark.parametrize(
    ("action", "body"),
    [("crash", ""), ("literal", "[1, 2]"), ("literal", "'a'"), ("literal", "[1j]"), ("die", "")],
    ids=["exception", "wrong-length", "not-a-list", "unserialisable", "worker-exits"],
)
def test_a_failing_handler_gives_a_5xx_and_the_model_carries_on(server, action, body):
    response = act(server, action, content=body)
    assert response.is_server_error
    assert_error(response, response.status_code)
    wait_for(lambda: server.predict("probe").status_code == 200, "the model to answer again")


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/predictions/absent", "ModelNotFoundException"),
        ("/predictions/probe/9.9", "ModelVersionNotFoundException"),
        ("/models", "ResourceNotFoundException"),
    ],
)
def test_not_found(server, path, kind):
    response = server.inference.post(path)
    assert_error(response, 404, kind)
    assert response.headers["x-request-id"]


def test_options_gives_openapi(server):
    for response in server.inference.options("/"), server.inference.get("/api-description"):
        assert "/predictions/{model_name}" in response.json()["paths"]
    assert server.inference.options("/predictions/probe").json()["openapi"].startswith("3.")


def ask(server, n, **fields):
    return server.predict("batcher", json={"n": n, **fields}, headers={"x-tag": f"tag{n}"})


@contextlib.contextmanager
def queued(server, gate, requests):
    """Occupy the worker and queue `requests` behind it; on exit, the yielded futures are done."""
    with ThreadPoolExecutor(len(requests) + 1) as pool:
        pool.submit(ask, server, -1, gate=str(gate))
        try:
            wait_for(gate.exists, "the worker to be busy")
            futures = [pool.submit(ask, server, n, **fields) for n, fields in enumerate(requests)]
            wait_for(
                lambda: server.describe("batcher")["jobQueueStatus"]["pendingRequests"] == len(requests),
                "the requests to queue",
            )
            yield futures
        finally:
            gate.unlink(missing_ok=True)


def test_a_lone_request_does_not_wait_for_a_full_batch(server):
    response = ask(server, 0)
    assert response.json()["batch"] == 1
    assert response.elapsed.total_seconds() < 10


def test_waiting_requests_are_batched_up_to_the_batch_size(server, tmp_path):
    with queued(server, tmp_path / "gate", [{}] * 4) as futures:
        pass
    assert sorted(future.result().json()["batch"] for future in futures) == [1, 3, 3, 3]


def test_each_request_in_a_batch_keeps_its_own_answer_status_and_headers(server, tmp_path):
    statuses = [200, 400, 202]
    with queued(server, tmp_path / "gate", [{"status": status} for status in statuses]) as futures:
        pass
    for n, response in enumerate(future.result() for future in futures):
        assert (response.status_code, response.headers["x-tag"]) == (statuses[n], f"tag{n}")
        assert response.json() == {"n": n, "batch": 3, "id": response.headers["x-request-id"]}


def test_a_full_queue_refuses_at_once_and_keeps_what_it_accepted(server, tmp_path):
    with queued(server, tmp_path / "gate", [{}] * 4) as futures:
        assert server.describe("batcher")["jobQueueStatus"]["remainingCapacity"] == 0
        assert_error(ask(server, 9), 503, "ServiceUnavailableException")
    assert [future.result().status_code for future in futures] == [200] * 4
