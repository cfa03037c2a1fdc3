"""What a model says it has cut reaches the client, and nothing in a request is dropped on the way to it."""

import json

import pytest

from tests.app.api.clients import handlers
from workers.hub import cut_headers
from workers.messages import Reply

CUTS = """
    def handle(data, context):
        if not data:
            return None
        texts = data[0]["body"]["inputs"]
        if "long" in texts:
            context.set_response_header(0, "x-truncated", "true")
        return [[[1.0]] * len(texts)]
"""


@pytest.fixture(scope="module")
def server():
    models = {
        "embed": ("embeddings", CUTS),
        "talk": ("text-generation", handlers.TALK),
        "hear": ("automatic-speech-recognition", handlers.HEAR),
    }
    with handlers.serving(**models) as server:
        yield server


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embed", "/hf/embed"])
@pytest.mark.parametrize(("first", "header"), [("long", "true"), ("short", None)])
def test_a_cut_in_any_part_of_a_long_request_is_told(server, path, first, header):
    body = {"model": "embed", "input" if "v1" in path else "inputs": [first] + ["a"] * 40}
    response = server.client.post(path, json=body)
    assert (response.status_code, response.headers.get("x-truncated")) == (200, header)


@pytest.mark.parametrize(("limit", "reason"), [(1, "length"), (5, "stop")])
def test_hugging_faces_generation_has_a_finish_reason_without_details(server, limit, reason):
    response = server.client.post("/hf/talk", json={"inputs": "a b", "parameters": {"max_new_tokens": limit}})
    assert response.headers["x-finish-reason"] == reason


def test_a_limit_that_ended_one_of_several_replies_is_not_hidden_by_the_others():
    replies = [
        Reply(b"", headers=[(b"x-finish-reason", each), (b"x-other", b"1")]) for each in (b"length", b"stop")
    ]
    assert cut_headers(replies) == [(b"x-finish-reason", b"length")]


def test_an_unknown_field_for_embeddings_is_refused_and_the_callers_name_is_not(server):
    asked = {"model": "embed", "input": "a", "user": "ada"}
    assert server.client.post("/v1/embeddings", json=asked).status_code == 200
    refused = server.client.post("/v1/embeddings", json=asked | {"input_type": "query"})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "input_type")


def test_a_speakers_name_reaches_the_model(server):
    messages = [{"role": "user", "content": "echo", "name": "ada"}]
    answer = server.client.post("/v1/chat/completions", json={"model": "talk", "messages": messages}).json()
    assert json.loads(answer["choices"][0]["message"]["content"])["messages"] == messages


def test_two_values_for_one_name_are_refused(server):
    twice = server.client.post(
        "/hf/embed", json={"inputs": "a", "dimensions": 1, "parameters": {"dimensions": 2}}
    )
    assert (twice.status_code, twice.json()["error"]) == (
        400,
        "dimensions: given both in parameters and beside it",
    )
    files = [("file", ("a.wav", b"a")), ("file[]", ("b.wav", b"b"))]
    two = server.client.post("/v1/audio/transcriptions", data={"model": "hear"}, files=files)
    assert (two.status_code, "more than one value for 'file'" in two.text) == (400, True)
