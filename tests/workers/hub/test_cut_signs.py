"""The signs of a cut reach clients that get a stream joined, or that call the model through a workflow."""

import pytest

from tests.app.api.grpc.support import GrpcServer, prediction
from tests.app.workflows.support import register, write_war

# As in generation, the finish reason is known only after the first piece has gone.
CUTS = """
    from ts.handler_utils.utils import send_intermediate_predict_response

    def handle(data, context):
        if data:
            context.set_response_header(0, "x-truncated", "true")
            send_intermediate_predict_response(["a"], context.request_ids, "", 200, context)
            context.set_response_header(0, "x-finish-reason", "length")
            return ["b"]

    def last(data, context):
        return data and ["done"]
"""
SIGNS = {"x-truncated": "true", "x-finish-reason": "length"}


@pytest.fixture(scope="module")
def server():
    with GrpcServer() as server:
        server.deploy("cuts", CUTS)
        yield server


def test_grpc_has_them_as_trailing_metadata(server):
    reply, call = server.inference.Predictions.with_call(prediction("cuts", data="x"))
    assert (reply.prediction, dict(call.trailing_metadata()).items() >= SIGNS.items()) == (b"ab", True)
    stream = server.inference.StreamPredictions(prediction("cuts", data="x"))
    assert [each.prediction for each in stream] == [b"a", b"b"]
    assert dict(stream.trailing_metadata()).items() >= SIGNS.items()


def test_a_workflow_has_those_of_any_node(server):
    write_war(server.store / "flow.war", "{models: {model: {url: cuts.mar}}, dag: {model: [last]}}", CUTS)
    register(server, "flow.war").raise_for_status()
    response = server.client.post("/wfpredict/flow", content="x")
    assert (response.text, {name: response.headers.get(name) for name in SIGNS}) == ("done", SIGNS)
