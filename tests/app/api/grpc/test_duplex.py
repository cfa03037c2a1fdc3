from google.protobuf.any_pb2 import Any

from app.api.grpc.calls import MAX_UNANSWERED
from tests.app.api.grpc.support import HANDLER, duplex, failure, generated, prediction
from tests.support.server import TIMEOUT_S, wait_for

METHOD = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/StreamPredictions2"


def exchange(server, *requests):
    """Send everything and half-close at once."""
    return list(server.inference.StreamPredictions2(iter(requests), timeout=TIMEOUT_S))


def test_a_failed_request_gets_a_status_and_the_stream_goes_on(server):
    replies = exchange(
        server,
        prediction(crash=1, sequence="s"),
        prediction("absent", sequence="s"),
        prediction(pieces="a", refuse=400, sequence="s"),
        prediction(echo="last", sequence="s"),
    )
    assert [(reply.status.code, reply.prediction) for reply in replies] == [
        (14, b""),
        (5, b""),
        (0, b"a"),
        (3, b""),
        (0, b"last"),
    ]
    assert {reply.sequence_id for reply in replies} == {"s"}
    assert not replies[-1].HasField("status")
    reason = generated().inference_pb2.ErrorInfo(reason="ModelNotFoundException").SerializeToString()
    assert list(replies[1].status.details) == [
        Any(type_url="type.googleapis.com/google.rpc.ErrorInfo", value=reason)
    ]


def test_an_unreadable_message_fails_alone(server):
    method = server.channel.stream_stream(
        METHOD, None, generated().inference_pb2.PredictionResponse.FromString
    )
    replies = method(iter([b"\xff", prediction().SerializeToString()]), timeout=TIMEOUT_S)
    assert [(reply.status.code, reply.prediction) for reply in replies] == [(3, b""), (0, b"done")]


def test_a_message_over_the_limit_ends_the_call_with_an_error(server):
    code, details = failure(exchange, server, prediction(echo=bytes(5_000_000)))
    assert code == "RESOURCE_EXHAUSTED" and "5000000" in details


def test_half_closing_lets_every_reply_out_in_order(server, gate):
    with duplex(server.inference.StreamPredictions2) as (send, replies):
        send(prediction(hold=gate, echo="first"))
        for number in range(150):
            send(prediction(echo=number))
        send(None)
        gate.wait_held()
        gate.open()
        assert [reply.prediction for reply in replies] == [b"first", *(b"%d" % n for n in range(150))]


def test_one_sequence_does_not_hold_up_another(server, gate):
    server.deploy("pair", HANDLER, {"initial_workers": 2})
    with duplex(server.inference.StreamPredictions2) as (send, replies):
        for sequence, inputs in [("slow", {"hold": gate, "echo": 1}), ("slow", {"echo": 2}), ("quick", {})]:
            send(prediction("pair", sequence=sequence, **inputs))
        send(None)
        assert next(replies).sequence_id == "quick"
        gate.open()
        assert [reply.prediction for reply in replies] == [b"1", b"2"]


def test_a_client_that_sends_too_fast_waits_instead_of_overflowing_the_queue(server, gate):
    with duplex(server.inference.StreamPredictions2) as (send, replies):
        for number in range(200):
            send(prediction(hold=gate, sequence=str(number)))
        send(None)
        wait_for(lambda: server.describe("m")["jobQueueStatus"]["pendingRequests"] == MAX_UNANSWERED - 1)
        gate.open()
        assert [reply.prediction for reply in replies] == [b"done"] * 200


def test_cancelling_reaches_the_handler_and_empties_the_queue(server, gate):
    with duplex(server.inference.StreamPredictions2) as (send, replies):
        for sequence in "abc":
            send(prediction(hold=gate, sequence=sequence))
        gate.wait_held()
        replies.cancel()
    gate.wait_client_left()
    wait_for(lambda: server.describe("m")["jobQueueStatus"]["pendingRequests"] == 0)


def test_a_sequence_model_sees_the_id_and_no_end_flag(server):
    server.deploy("stateful", HANDLER, config={"sequenceBatching": True, "sequenceMaxIdleMSec": 60_000})
    asked = [
        prediction("stateful", header=f"ts_request_sequence_{part}", sequence="s1") for part in ("id", "end")
    ]
    assert [reply.prediction for reply in exchange(server, *asked)] == [b"s1", b"None"]
    (refused,) = exchange(server, prediction("stateful"))
    assert refused.status.code == 3 and "sequence_id" in refused.status.message


ADDER = """
    import os
    totals = {}

    def handle(data, context):
        return data and [add(row, index, context) for index, row in enumerate(data)]

    def add(row, index, context):
        sequence = context.get_sequence_id(index)
        context.set_response_header(index, context.header_key_sequence_id, sequence)
        if "die" in row:
            os._exit(1)
        totals[sequence] = totals.get(sequence, 0) + int(row["add"])
        return str(totals[sequence])
"""
SEQUENCES = {"sequenceBatching": True, "maxNumSequence": 4, "sequenceMaxIdleMSec": 600_000}


def test_sequences_keep_their_state_across_workers_and_an_exception(server):
    server.deploy("sums", ADDER, {"initial_workers": 2}, config=SEQUENCES)
    asked = [prediction("sums", sequence=name, add=add) for add in (1, 2, "x", 3) for name in "abcd"]
    replies = exchange(server, *asked)
    for name in "abcd":
        found = [reply.status.code or reply.prediction for reply in replies if reply.sequence_id == name]
        assert found == [b"1", b"3", 14, b"6"]


def test_a_sequence_whose_worker_died_is_aborted_rather_than_begun_again(server):
    server.deploy("mortal", ADDER, config={"isolation": "process", **SEQUENCES})
    asked = [prediction("mortal", sequence="s", **row) for row in ({"add": 1}, {"die": 1}, {"add": 1})]
    first, fatal, after = exchange(server, *asked)
    assert (first.prediction, fatal.HasField("status"), after.status.code) == (b"1", True, 10)
    assert server.ask("mortal", sequence="new", add=5) == b"5"


def test_a_unary_call_learns_the_id_that_the_server_invented(server):
    server.deploy("opened", ADDER, config=SEQUENCES)
    invented = server.inference.Predictions(prediction("opened", add=2)).sequence_id
    assert server.ask("opened", sequence=invented, add=3) == b"5"
