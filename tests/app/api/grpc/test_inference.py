import json

import pytest
from google.protobuf.empty_pb2 import Empty

from tests.app.api.grpc.support import HANDLER, failure, prediction
from tests.app.metrics.exposition import Scrape
from tests.support.server import TIMEOUT_S, wait_for

PREDICTIONS = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"


def pieces(replies):
    return [reply.prediction for reply in replies]


def waiting(server, model):
    return server.describe(model)["jobQueueStatus"]["pendingRequests"]


def test_ping_gives_the_http_document(server):
    assert server.inference.Ping(Empty()).health == server.client.get("/ping").text


def test_a_split_holds_and_the_reply_names_its_version(server):
    for version in "1", "2":
        server.deploy("split", HANDLER, version=version)
    server.admin.put("/traffic/split", json={"weights": {"2": 1}}).raise_for_status()
    for asked, answering in ("", "2"), ("1", "1"):
        _, call = server.inference.Predictions.with_call(prediction("split", version=asked))
        assert dict(call.trailing_metadata())["x-model-version"] == answering


def test_a_request_beyond_grpcs_own_default_limit_arrives_whole(server):
    blob = bytes(range(256)) * 4096
    assert server.ask(echo=blob, padding=bytes(3_500_000)) == blob


def test_a_unary_call_joins_a_stream_and_the_worker_serves_on(server):
    assert server.ask(pieces="a b", echo="c") == b"abc"
    assert server.ask(echo="next") == b"next"


def test_a_joined_stream_stops_at_max_response_size(server):
    code, details = failure(server.ask, kibibytes=6000)
    assert code == "RESOURCE_EXHAUSTED" and "max_response_size" in details
    assert server.ask() == b"done"


def test_streaming_from_a_handler_that_does_not_stream_gives_one_message(server):
    assert pieces(server.inference.StreamPredictions(prediction(echo="only"))) == [b"only"]
    assert server.describe("m")["restarts"] == 0


def test_a_stream_that_fails_midway_ends_with_the_error(server):
    replies = server.inference.StreamPredictions(prediction(pieces="a", refuse=422, saying="no more"))
    assert next(replies).prediction == b"a"
    assert failure(next, replies) == ("FAILED_PRECONDITION", "no more")


def test_a_piece_arrives_while_the_handler_still_runs_in_a_process(server, gate):
    server.deploy("child", HANDLER, config={"isolation": "process"})
    replies = server.inference.StreamPredictions(prediction("child", pieces="a", hold=gate))
    assert next(replies).prediction == b"a"
    gate.open()
    assert pieces(replies) == [b"done"]


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (401, "UNAUTHENTICATED"),
        (403, "PERMISSION_DENIED"),
        (405, "FAILED_PRECONDITION"),
        (409, "ABORTED"),
        (413, "RESOURCE_EXHAUSTED"),
        (416, "OUT_OF_RANGE"),
        (429, "RESOURCE_EXHAUSTED"),
        (501, "UNIMPLEMENTED"),
        (504, "DEADLINE_EXCEEDED"),
        (502, "INTERNAL"),
    ],
)
def test_a_handlers_refusal_keeps_its_meaning(server, status, code):
    assert failure(server.ask, refuse=status, saying="naïve\nwords") == (code, "naïve\nwords")


def test_a_long_message_is_cut_to_what_clients_accept(server):
    code, details = failure(server.ask, refuse=400, saying=f"start {'é' * 50_000} end")
    assert code == "INVALID_ARGUMENT" and details.startswith("start é") and details.endswith("é end")


def test_a_crash_gives_the_request_id_and_no_secret(server):
    call = server.inference.Predictions.future(prediction(crash=1))
    assert call.code().name == "UNAVAILABLE" and "secret" not in call.details()
    request_id = dict(call.trailing_metadata())["x-request-id"]
    assert request_id in call.details()
    server.wait_log(request_id)


def test_a_status_below_400_is_a_trailer(server):
    reply, call = server.inference.Predictions.with_call(prediction(status=202, echo="later"))
    assert (reply.prediction, dict(call.trailing_metadata())["x-handler-status"]) == (b"later", "202")


@pytest.mark.parametrize(
    ("body", "details"),
    [
        (b"no user", "no user"),
        (b"", "NotFoundException"),
        (b"\xff\0\n", "\ufffd\0\n"),
        (b"a" * 10**6, "a" * 2000),
    ],
    ids=["text", "empty", "binary", "long"],
)
def test_a_status_from_400_fails_the_call_with_the_body(server, body, details):
    request = prediction(status=404, echo=body)
    assert failure(server.inference.Predictions, request) == ("NOT_FOUND", details)
    assert failure(list, server.inference.StreamPredictions(request)) == ("NOT_FOUND", details)
    refused, served = server.inference.StreamPredictions2(iter([request, prediction()]))
    assert (refused.prediction, refused.status.code, refused.status.message) == (b"", 5, details)
    assert served.prediction == b"done"


def test_a_status_set_after_the_first_piece_fails_the_call_too(server):
    request = prediction(pieces="a", status=404, echo="no user")
    expected = ("NOT_FOUND", "The handler ended its stream with status 404: no user")
    assert failure(server.inference.Predictions, request) == expected
    assert failure(list, server.inference.StreamPredictions(request)) == expected


def test_metadata_reaches_the_handler_as_headers(server):
    metadata = [("x-tenant", "north"), ("trace-bin", b"\xff"), ("explain", "True"), ("describe", "True")]
    seen = [server.ask(header=name, metadata=metadata) for name in ("X-Tenant", "explain", "describe")]
    assert seen == [b"north", b"False", b"None"]


@pytest.mark.parametrize(
    ("request_fields", "code", "cause"),
    [
        ({"model": "absent"}, "NOT_FOUND", "absent"),
        ({"version": "9"}, "NOT_FOUND", "no version 9"),
        ({"model": ""}, "INVALID_ARGUMENT", "names no model"),
        ({str(number): "" for number in range(1001)}, "INVALID_ARGUMENT", "1000 inputs"),
        ({"echo": bytes(5_000_000)}, "RESOURCE_EXHAUSTED", "5000000"),
    ],
)
def test_a_clients_mistake_is_named(server, request_fields, code, cause):
    found, details = failure(server.ask, **request_fields)
    assert found == code and cause in details


def test_what_is_not_one_request_is_an_invalid_argument(server):
    send = server.channel.stream_unary(PREDICTIONS)
    assert failure(send, iter([b"\xff"])) == (
        "INVALID_ARGUMENT",
        "The message is not a valid PredictionsRequest",
    )
    assert failure(send, iter([])) == ("INVALID_ARGUMENT", "The call ended without a request")


@pytest.mark.parametrize("method", ["Predictions", "StreamPredictions"])
def test_the_handler_learns_of_a_cancelled_call(server, gate, method):
    rpc = getattr(server.inference, method)
    call = getattr(rpc, "future", rpc)(prediction(pieces="a", hold=gate))
    gate.wait_held()
    call.cancel()
    gate.wait_client_left()


def test_a_full_queue_refuses_and_a_deadline_frees_its_place(server, gate):
    server.deploy("narrow", HANDLER, config={"jobQueueSize": 1})
    running = server.inference.Predictions.future(prediction("narrow", hold=gate))
    gate.wait_held()
    assert failure(server.ask, "narrow", timeout=0.3)[0] == "DEADLINE_EXCEEDED"
    wait_for(lambda: waiting(server, "narrow") == 0)
    queued = server.inference.Predictions.future(prediction("narrow"))
    wait_for(lambda: waiting(server, "narrow") == 1)
    code, details = failure(server.ask, "narrow")
    assert code == "UNAVAILABLE" and "full" in details
    assert (
        Scrape(server.client.get("/metrics").content).value(
            "relight_requests_total", model_name="narrow", status="503"
        )
        == 1
    )
    gate.open()
    assert pieces([running.result(TIMEOUT_S), queued.result(TIMEOUT_S)]) == [b"done", b"done"]


def test_the_watchdog_answers_for_a_hung_handler_and_the_model_comes_back(server, gate):
    source = (
        "import time\ndef handle(data, context):\n    while data and 'hang' in data[0]: time.sleep(0.01)\n"
    )
    server.deploy("hangs", source + "    return data and ['back']", {"response_timeout": 1})
    assert failure(server.ask, "hangs", hang=1)[0] == "DEADLINE_EXCEEDED"
    assert server.ask("hangs") == b"back"


def test_a_models_envelope_applies(server):
    source = "def handle(data, context): return data and [row * 2 for row in data]"
    server.deploy("wrapped", source, config={"envelope": "json"})
    assert json.loads(server.ask("wrapped", data='{"instances": [1, 2]}')) == {"predictions": [2, 4]}


def test_calls_are_counted_like_http_requests(server):
    def counts():
        lines = server.client.get("/metrics").text.splitlines()
        return [
            sum(float(line.split()[-1]) for line in lines if line.startswith(name))
            for name in ("ts_inference_requests_total", "Requests4XX")
        ]

    before = counts()
    server.ask()
    failure(server.ask, refuse=400)
    assert counts() == [before[0] + 2, before[1] + 1]


def test_continuous_batching_keeps_a_live_stream_to_its_end(server):
    source = """
        steps = {}

        def handle(data, context):
            if data is None:
                return None
            ids = [context.get_request_id(index) for index in range(len(data))]
            steps.update({each: steps.get(each, 0) + 1 for each in ids})
            context.stopping_criteria = [lambda output: output == "3"] * len(ids)
            return [str(steps[each]) for each in ids]
    """
    server.deploy("stepped", source, config={"continuousBatching": True, "batchSize": 2})
    calls = [server.inference.StreamPredictions(prediction("stepped"), timeout=TIMEOUT_S) for _ in range(3)]
    assert [pieces(call) for call in calls] == [[b"1", b"2", b"3"]] * 3
