"""OpenAI's API, through the `openai` package and LangChain."""

import json
import socket
from importlib import import_module

import openai
import pytest

from tests.app.api.clients import handlers
from tests.support.server import ECHO, wait_for

KEY = "the-inference-key"


@pytest.fixture(scope="module")
def server():
    with handlers.serving(
        {"inference_key": KEY},
        talk=("text-generation", handlers.TALK),
        bytes=("text-generation", handlers.BYTES),
        embed=("embeddings", handlers.EMBED),
        hear=("automatic-speech-recognition", handlers.HEAR),
        echo=(None, ECHO),
    ) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def chat(client, content, model="talk", **options):
    return client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": content}], **options
    )


def test_a_chat_has_its_text_finish_reason_and_usage(client):
    whole, cut = chat(client, "one two three"), chat(client, "one two three", max_completion_tokens=2)
    assert (whole.object, whole.model, whole.choices[0].message.role) == (
        "chat.completion",
        "talk",
        "assistant",
    )
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("ONE TWO THREE ", "stop")
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("ONE TWO ", "length")
    assert (cut.usage.prompt_tokens, cut.usage.completion_tokens, cut.usage.total_tokens) == (3, 2, 5)


def test_a_streamed_chat_ends_with_its_finish_reason_and_then_its_usage(client):
    *chunks, last = chat(client, "one two", stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert [(each.delta.role, each.delta.content, each.finish_reason) for each in choices] == [
        ("assistant", "ONE ", None),
        (None, "TWO ", None),
        (None, None, "stop"),
    ]
    assert (last.choices, last.usage.total_tokens) == ([], 4)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_a_streamed_reply_can_be_sent_back_as_history(client):
    messages = [{"role": "user", "content": "hello"}]
    with client.chat.completions.stream(model="talk", messages=messages) as stream:
        said = stream.get_final_completion().choices[0].message
    history = [*messages, said, said.model_dump(), {"role": "user", "content": "echo"}]
    asked = json.loads(
        client.chat.completions.create(model="talk", messages=history).choices[0].message.content
    )
    assert asked["messages"][1:3] == [{"role": "assistant", "content": "HELLO "}] * 2


def test_a_handler_may_stream_bare_bytes(client):
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chat(client, "a", "bytes", stream=True))
        == "café"
    )


def test_a_handler_gets_only_the_parameters_that_ask_for_something(client):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]},
        {"role": "user", "content": "echo", "name": "someone"},
    ]
    idle = {"n": 1, "tools": [], "user": "u", "frequency_penalty": 0, "response_format": {"type": "text"}}
    reply = client.chat.completions.create(
        model="talk", messages=messages, temperature=0, seed=7, stop="x", max_tokens=5, top_p=None, **idle
    )
    assert json.loads(reply.choices[0].message.content) == {
        "messages": [
            {"role": "system", "content": "Be\nbrief"},
            {"role": "user", "content": "echo", "name": "someone"},
        ],
        "temperature": 0,
        "seed": 7,
        "stop": ["x"],
        "max_new_tokens": 5,
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("tool_choice", "required"),
        ("logprobs", True),
        ("logit_bias", {"1": 5}),
        ("response_format", {"type": "json_object"}),
        ("reasoning_effort", "high"),
        ("temperature", -1),
        ("max_tokens", 101),
        ("max_completion_tokens", 101),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_a_400_that_names_it(client, name, value, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, "a", stream=stream, **{name: value})
    assert (caught.value.param, caught.value.type) == (name, "invalid_request_error")
    assert caught.value.body["message"].startswith(f"{name}: ")


def test_the_newer_name_for_the_length_wins(client):
    assert chat(client, "a b c", max_tokens=1, max_completion_tokens=2).usage.completion_tokens == 2


def test_logprobs_of_zero_ask_for_something_and_false_does_not(server):
    asked = [{"model": "talk", "prompt": "a", "logprobs": value} for value in (0, False)]
    assert [server.client.post("/v1/completions", json=each).status_code for each in asked] == [400, 200]


def test_an_image_in_a_message_is_refused(client):
    with pytest.raises(openai.BadRequestError, match=r"messages\.0\.content: .*image_url"):
        chat(client, [{"type": "image_url", "image_url": {"url": "data:,"}}])


def test_a_failure_is_an_error_even_after_a_stream_has_begun(client):
    with pytest.raises(openai.InternalServerError) as whole:
        chat(client, "one fail")
    stream = chat(client, "one fail", stream=True)
    assert next(stream).choices[0].delta.content == "ONE "
    with pytest.raises(openai.APIError, match="ValueError") as streamed:
        next(stream)
    assert whole.value.type == streamed.value.type == "server_error"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_handler(server, tmp_path, stream):
    body = json.dumps({"model": "talk", "prompt": f"first wait:{tmp_path}", "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for((tmp_path / "started").exists)
    wait_for((tmp_path / "left").exists, "the handler to see that its client has left", timeout=30)


def test_completions_take_several_prompts(client):
    asked = {"model": "talk", "prompt": ["a b c", "d"], "max_tokens": 2, "echo": True}
    expected = [(0, "a b cA B ", "length"), (1, "dD ", "stop")]
    reply = client.completions.create(**asked)
    assert [(each.index, each.text, each.finish_reason) for each in reply.choices] == expected
    assert reply.usage.total_tokens == 7
    choices = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    for index, text, reason in expected:
        own = [each for each in choices if each.index == index]
        assert ("".join(each.text for each in own), own[-1].finish_reason) == (text, reason)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings(client, options):
    reply = client.embeddings.create(model="embed", input=["a", "abb"], **options)
    assert [(each.index, each.embedding) for each in reply.data] == [(0, [3, 0]), (1, [3, 8])]
    assert reply.usage.total_tokens == 4


def test_the_most_texts_are_answered_though_their_vectors_pass_max_response_size(server):
    response = server.client.post("/v1/embeddings", json={"model": "embed", "input": ["wide"] * 2048})
    assert (response.headers["content-type"], len(response.json()["data"])) == ("application/json", 2048)
    assert len(response.content) > 6553500


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"model": "embed"}', 400, "input: "),
        (b'{"model": "embed", "input": "\\ud800"}', 400, "input"),
        (b'{"model": "\\ud800", "input": "a"}', 404, "no model"),
        (b'{"model": "embed", "input": [[1, 2]]}', 400, "check_embedding_ctx_length=False"),
        (
            b'{"model": "embed", "input": "a", "dimensions": 1}',
            400,
            "dimensions: this model's vectors have 2",
        ),
        (b'{"model": "absent", "input": "a"}', 404, "Embedding models here: embed"),
        (b'{"model": "echo", "input": "a"}', 400, "not an embedding model: it declares no task"),
        (b'{"model": "talk", "input": "a"}', 400, "its task is text-generation"),
        (b'{"model": "embed", "input": "teapot"}', 418, "short and stout"),
        (b'{"model": "embed", "input": "wrong"}', 500, "must answer with a vector"),
    ],
)
def test_errors_are_in_openais_format(server, body, status, message):
    response = server.client.post("/v1/embeddings", content=body)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert message in response.json()["error"]["message"]
    assert response.json()["error"]["type"] == ("server_error" if status == 500 else "invalid_request_error")


def test_a_wrong_key_and_a_wrong_model_have_their_codes(client):
    with pytest.raises(openai.AuthenticationError) as key:
        chat(client.with_options(api_key="wrong"), "a")
    with pytest.raises(openai.NotFoundError) as model:
        chat(client, "a", "absent")
    assert (key.value.code, model.value.code) == ("invalid_api_key", "model_not_found")


def test_transcriptions_in_each_format(client):
    def transcribe(said=b"hello", **options):
        return client.audio.transcriptions.create(model="hear", file=("a.wav", said), **options)

    plain = transcribe(language="en", temperature=0)
    assert (plain.text, plain.usage.seconds) == ("hello en", 3662)
    assert transcribe(response_format="text") == "hello\n"
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.duration, verbose.segments[0].start, verbose.segments[0].end) == (3661.5, 0.25, 3661.5)
    assert transcribe(response_format="srt") == "1\n00:00:00,250 --> 01:01:01,500\nhello → x\n\n"
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n1\n00:00:00.250 --> ")
    assert [each.type for each in transcribe(stream=True)] == [
        "transcript.text.delta",
        "transcript.text.done",
    ]
    with pytest.raises(openai.BadRequestError, match="timestamp_granularities: "):
        transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    with pytest.raises(openai.BadRequestError, match="response_format: this model gives no timestamps"):
        transcribe(b"untimed", response_format="srt")


def test_the_list_of_models_suits_openai_and_kserve(server, client):
    names = ["bytes", "echo", "embed", "hear", "talk"]
    assert [model.id for model in client.models.list()] == names
    assert server.client.get("/v1/models").json()["models"] == names


@pytest.mark.slow
def test_langchain(server):
    langchain = import_module("langchain_openai")
    options = {"base_url": f"{server.url}/v1", "api_key": KEY, "max_retries": 0}
    model = langchain.ChatOpenAI(model="talk", max_tokens=2, stream_usage=True, **options)
    said = model.invoke([("system", "Be brief"), ("user", "one two three")])
    assert (said.content, said.response_metadata["finish_reason"]) == ("ONE TWO ", "length")
    first, *rest = model.stream("one two three")
    joined = sum(rest, first)
    assert (first.content, joined.content, joined.usage_metadata["total_tokens"]) == ("ONE ", "ONE TWO ", 5)
    assert langchain.OpenAI(model="talk", max_tokens=5, **options).batch(["a", "b"]) == ["A ", "B "]
    embedder = langchain.OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **options)
    assert embedder.embed_documents(["a", "b"]) == [[3, 0], [0, 4]]
