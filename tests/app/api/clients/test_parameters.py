"""Each parameter that a stock client lists is accepted, honoured, or refused by name.

The lists come from the installed clients. A name that has no row here, such as a new one, must be refused.
"""

import inspect
import json
from typing import get_args

import cohere
import openai
import pytest
from huggingface_hub import InferenceClient
from openai import types
from openai.types import chat

from tests.app.api.clients import handlers

EMBED = """
    import relight

    @relight.task("embeddings")
    def predict(texts: list[str], prompt_name: str = "", dimensions: int = 3) -> list[list[float]]:
        return [[len(text), len(prompt_name), 1][:dimensions] for text in texts]
"""
# It has no parameter for any option.
PLAIN = "def predict(prompt: str) -> str: return prompt.upper()"
SHORT = "def predict(prompt: str, max_tokens: int = 9) -> str: return prompt[:max_tokens]"
MESSAGES = [{"role": "user", "content": "echo"}]

# These values leave the answer as it is.
ACCEPTED = {
    "best_of": 1,
    "decoder_input_details": False,
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "max_chunks_per_doc": 1,
    "max_tokens_per_doc": 4096,
    "modalities": ["text"],
    "n": 1,
    "response_format": {"type": "text"},
    "suffix": "",
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_n_tokens": 0,
    "verbosity": "medium",
    "watermark": False,
}
# No value of these changes it.
IGNORED = {
    "metadata": {"a": "b"},
    "parallel_tool_calls": True,
    "prediction": {"type": "content", "content": "a guess"},
    "priority": 5,
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "s",
    "service_tier": "flex",
    "store": True,
    "stream_options": {"include_usage": True, "include_obfuscation": False},
    "tool_prompt": "Use these tools",
    "user": "u",
}
# The handler is given these.
SETTINGS = {
    "do_sample": True,
    "frequency_penalty": 0.5,
    "max_completion_tokens": 7,
    "max_new_tokens": 7,
    "max_tokens": 7,
    "presence_penalty": 0.5,
    "repetition_penalty": 1.5,
    "seed": 3,
    "stop": ["x"],
    "temperature": 0.5,
    "top_k": 4,
    "top_p": 0.5,
    "typical_p": 0.95,
}
# The tests of each API show what these do.
OWN = {"model", "messages", "prompt", "input", "text", "query", "documents", "stream", "echo", "details"}
OWN |= {"return_full_text", "top_n", "rank_fields", "return_documents", "encoding_format", "dimensions"}
OWN |= {"normalize", "prompt_name", "truncation_direction"}
NOT_SENT = {"self", "extra_body", "request_options"}


@pytest.fixture(scope="module")
def server():
    with handlers.serving(
        talk=("text-generation", handlers.TALK),
        plain=("text-generation", PLAIN),
        embed=(None, EMBED),
        rank=("reranking", handlers.RANK),
    ) as server:
        server.wait_ready("embed")
        yield server


@pytest.fixture(scope="module")
def strict(server):
    """It validates each reply against the package's own types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client


def names_in(source):
    return set(source.__annotations__ if isinstance(source, type) else inspect.signature(source).parameters)


def chat_text(reply):
    return json.loads(reply["choices"][0]["message"]["content"])


CHAT = ("/v1/chat/completions", lambda more: {"model": "talk", "messages": MESSAGES, **more}, chat_text)
RANK = (lambda more: {"query": "a", "documents": ["a", "b"], **more}, lambda reply: reply["results"])
APIS = {
    "openai chat": (chat.completion_create_params.CompletionCreateParamsBase, *CHAT),
    "openai completions": (
        types.completion_create_params.CompletionCreateParamsBase,
        "/v1/completions",
        lambda more: {"model": "talk", "prompt": "echo", **more},
        lambda reply: json.loads(reply["choices"][0]["text"]),
    ),
    "openai embeddings": (
        types.EmbeddingCreateParams,
        "/v1/embeddings",
        lambda more: {"input": "a", **more},
        lambda reply: reply["data"],
    ),
    "cohere 1": (cohere.Client.rerank, "/v1/rerank", *RANK),
    "cohere 2": (cohere.ClientV2.rerank, "/v2/rerank", *RANK),
    "hugging face chat": (InferenceClient.chat_completion, *CHAT),
    "hugging face generation": (
        InferenceClient.text_generation,
        "/hf/talk",
        lambda more: {"inputs": "echo", "parameters": more},
        lambda reply: json.loads(reply[0]["generated_text"]),
    ),
}


@pytest.mark.parametrize(("source", "path", "body", "answer"), APIS.values(), ids=APIS)
def test_each_parameter_is_accepted_honoured_or_refused_by_name(server, source, path, body, answer):
    def post(**more):
        return server.client.post(path, json=body(more))

    usual, names = answer(post().json()), names_in(source) - NOT_SENT
    assert names & OWN
    for name in sorted(names - OWN):
        assert answer(post(**{name: None}).json()) == usual, name
        if name in SETTINGS:
            own = "max_new_tokens" if name.startswith("max_") else name
            assert answer(post(**{name: SETTINGS[name]}).json()) == usual | {own: SETTINGS[name]}
        elif name in IGNORED:
            assert answer(post(**{name: IGNORED[name]}).json()) == usual, name
        else:
            if name in ACCEPTED:
                assert answer(post(**{name: ACCEPTED[name]}).json()) == usual, name
            refusal = post(**{name: "something else"})
            assert (refusal.status_code, f"{name}: " in refusal.text) == (400, True), name


def test_each_field_of_openais_messages_is_read_or_refused_by_name(server):
    passed_on = {"role", "content", "name"}
    for kind in get_args(chat.ChatCompletionMessageParam):
        for name in names_in(kind) - passed_on:
            body = {"model": "talk", "messages": [{"role": "assistant", "content": "a", name: "b"}]}
            error = server.client.post("/v1/chat/completions", json=body).json()["error"]
            assert error["param"] == f"messages.0.{name}"


def test_a_value_that_changes_nothing_is_kept_from_a_handler_without_that_parameter(strict):
    neutral = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "extra_body": {"top_k": 0}}
    assert strict.completions.create(model="plain", prompt="a", **neutral).choices[0].text == "A"
    with pytest.raises(openai.BadRequestError, match="top_p"):
        strict.completions.create(model="plain", prompt="a", top_p=0.5)
    given = strict.completions.create(model="talk", prompt="echo", top_p=1).choices[0].text
    assert json.loads(given)["top_p"] == 1  # This handler's own default may be another.


def test_a_handler_with_few_parameters_takes_or_refuses_each_by_the_clients_name():
    with handlers.serving(
        plain=("text-generation", PLAIN),
        short=("text-generation", SHORT),
        embed=("embeddings", "def predict(text: str): return [len(text), 1]"),
        label=("text-classification", "def predict(text: str): return {'good': 1.0}"),
    ) as server:

        def post(path, **body):
            return server.client.post(path, json=body).json()

        for name in "max_tokens", "max_completion_tokens":
            asked = {"path": "/v1/chat/completions", "messages": MESSAGES, name: 2}
            assert post(model="short", **asked)["choices"][0]["message"]["content"] == "ec"
            assert repr(name) in post(model="plain", **asked)["error"]["message"]
        assert post("/v1/embeddings", input="abc", dimensions=2)["data"][0]["embedding"] == [3, 1]
        assert post("/v1/embeddings", input="abc", dimensions=1)["error"]["param"] == "dimensions"
        assert post("/predict", inputs="a", raw_scores=True)["error"].startswith("raw_scores: ")


def test_the_longest_chats_and_lists_are_within_the_limit_on_values(server):
    parts = [{"type": "text", "text": 'a "b"', "cache_control": {"type": "ephemeral"}}] * 3
    messages = [{"role": "user", "name": "a", "content": parts}] * 2047 + MESSAGES
    reply = server.client.post("/v1/chat/completions", json={"model": "talk", "messages": messages})
    assert len(chat_text(reply.json())["messages"]) == 2048
    document = {"id": 123456, "text": "a" * 200, "metadata": {"page": 3, "box": [1.5, 2.5, 300.25, 400.5]}}
    asked = {"query": "a", "documents": [document] * 2048, "truncation_side": "right"}
    assert len(server.client.post("/v1/rerank", json=asked).json()["results"]) == 2048


def test_feature_extraction_takes_each_of_its_parameters(server):
    given = {
        "normalize": False,
        "prompt_name": "query",
        "truncate": True,
        "truncation_direction": "right",
        "dimensions": 2,
        "encoding_format": "float",
    }
    assert given.keys() == names_in(InferenceClient.feature_extraction) - {"self", "text", "model"}
    for path in "/embed", "/?model=embed", "/hf/embed":
        assert InferenceClient(server.url + path).feature_extraction(["ab"], **given).tolist() == [[2, 5]]
    refusal = server.client.post("/embed", json={"inputs": "a", "truncation_direction": "Left"})
    assert (refusal.status_code, "truncation_direction" in refusal.text) == (400, True)


def test_replies_have_the_types_of_openais_package(strict):
    asked = {"model": "talk", "messages": [{"role": "user", "content": "a b"}]}
    assert strict.chat.completions.create(**asked).choices[0].message.content == "A B "
    *_, last = strict.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert last.usage.total_tokens == 4
    assert strict.completions.create(model="talk", prompt="a").choices[0].text == "A "
    embedded = strict.embeddings.create(model="embed", input="ab", encoding_format="float")
    assert embedded.data[0].embedding == [2, 0, 1]
    assert [strict.models.retrieve(each.id).id for each in strict.models.list()] == [
        "embed",
        "plain",
        "rank",
        "talk",
    ]
    for name in "absent", "org/absent":
        with pytest.raises(openai.NotFoundError, match="absent"):
            strict.models.retrieve(name)


@pytest.mark.parametrize("unnamed", [{}, {"model": ""}, {"model": "dummy"}, {"model": "tgi"}])
def test_a_request_that_names_no_model_gets_the_only_one_or_their_names(server, unnamed):
    for path in "/v1/embeddings", "/embeddings":
        assert server.client.post(path, json={"input": "a"} | unnamed).json()["model"] == "embed"
    asked = {"messages": MESSAGES} | unnamed
    error = server.client.post("/v1/chat/completions", json=asked).json()["error"]
    assert (error["param"], "one of plain, talk" in error["message"]) == ("model", True)
    assert server.client.post("/v1/chat/completions?model=talk", json=asked).json()["model"] == "talk"
