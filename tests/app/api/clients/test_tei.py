"""The routes and shapes in text-embeddings-inference's docs/openapi.json (1.7), and its `POST /`."""

import pytest
from huggingface_hub import InferenceClient, errors
from pydantic import BaseModel, NonNegativeInt

from tests.app.api.clients import handlers

RANK = """
    def predict(query: str, documents: list[str]) -> list[float]:
        return [0.9 if query in document else 0.1 for document in documents]
"""
MOOD = """
    def predict(texts: list[str], text_pair: str | list[str] = "", function_to_apply: str = "softmax"):
        scale = 10 if function_to_apply == "none" else 1
        pairs = zip(texts, text_pair if isinstance(text_pair, list) else [text_pair] * len(texts))
        return [{"dull": 0.25 * scale, first + second: 0.75 * scale} for first, second in pairs]
"""
TEXTS = ["tax law", "a cat"]


class Info(BaseModel, strict=True):
    """The fields that the description requires."""

    model_id: str
    model_dtype: str
    model_type: dict
    max_concurrent_requests: NonNegativeInt
    max_input_length: NonNegativeInt
    max_batch_tokens: NonNegativeInt
    max_client_batch_size: NonNegativeInt
    auto_truncate: bool
    tokenization_workers: NonNegativeInt
    version: str


@pytest.fixture(scope="module")
def server():
    """An embedding model and a reranker, as for retrieval."""
    with handlers.serving(embed=("embeddings", handlers.EMBED), rank=("reranking", RANK)) as server:
        yield server


@pytest.fixture
def deploy(server):
    """Adds a model called `more` for one test."""
    yield lambda task, source: server.deploy("more", source, config={"task": task})
    server.admin.delete("/models/more").raise_for_status()


def post(server, path, **body):
    return server.client.post(path, json=body).json()


def labels(best, scale=1):
    return [{"label": best, "score": 0.75 * scale}, {"label": "dull", "score": 0.25 * scale}]


def test_the_bare_address_embeds_compares_and_reranks(server):
    client = InferenceClient(server.url)
    assert client.feature_extraction("ab").tolist() == [pytest.approx([0.6, 0.8])]
    assert client.sentence_similarity("a", ["ab", "b"]) == pytest.approx([0.6, 0])
    assert post(server, "/", query="cat", texts=TEXTS)[0] == {"index": 1, "score": 0.9}
    as_curl_sends_it = {"content-type": "application/x-www-form-urlencoded"}
    assert server.client.post("/", content='{"inputs": "a"}', headers=as_curl_sends_it).json() == [[1, 0]]


def test_the_bare_address_does_not_choose_between_models(server, deploy):
    deploy("text-generation", handlers.TALK)
    with pytest.raises(errors.ValidationError, match="name one of embed, more"):
        InferenceClient(server.url).text_generation("a")
    assert InferenceClient(f"{server.url}?model=more").text_generation("a") == "A "
    assert post(server, "/", inputs="a", model="embed") == [[1, 0]]
    chat = InferenceClient(server.url).chat_completion([{"role": "user", "content": "a"}])
    assert (chat.model, chat.choices[0].message.content) == ("more", "A ")


def test_a_file_at_the_bare_address_goes_to_the_model_that_takes_files(server, deploy):
    deploy("automatic-speech-recognition", handlers.HEAR)
    assert InferenceClient(server.url).automatic_speech_recognition(b"hello").text == "hello"


def test_similarity(server):
    inputs = {"source_sentence": "a", "sentences": ["ab", "b"]}
    for parameters in None, {"truncate": False, "truncation_direction": "Right", "prompt_name": None}:
        assert post(server, "/similarity", inputs=inputs, parameters=parameters) == pytest.approx([0.6, 0])


def test_predict_takes_a_text_a_pair_or_a_batch_of_both(server, deploy):
    deploy("text-classification", MOOD)
    for path in "/predict", "/?model=more":
        assert post(server, path, inputs="a") == post(server, path, inputs=["a"]) == labels("a")
        assert post(server, path, inputs=["a", "b"], truncate=False) == labels("ab")
        assert post(server, path, inputs=[["a"]], raw_scores=True) == [labels("a", 10)]
        mixed = [["a", "b"], ["c"], ["d", "e"], ["f"]]
        assert post(server, path, inputs=mixed) == [labels(each) for each in ("ab", "c", "de", "f")]
    found = InferenceClient(f"{server.url}?model=more").text_classification("a")
    assert [each.label for each in found] == ["a", "dull"]
    assert post(server, "/predict", inputs=["a", "b", "c"])["error"].startswith(
        "inputs: a list of texts is one"
    )


def test_rerank_answers_in_the_shape_that_goes_with_the_request(server):
    litellms = {"raw_scores": False, "truncation_direction": "Right", "return_text": True, "top_n": 1}
    assert post(server, "/rerank", query="cat", texts=TEXTS, **litellms) == [
        {"index": 1, "score": 0.9, "text": "a cat"}
    ]
    best = {"index": 1, "relevance_score": 0.9, "document": {"text": "a cat"}}
    for documents in TEXTS, [{"text": each} for each in TEXTS]:
        reply = post(server, "/rerank", query="cat", documents=documents, top_n=1, return_documents=True)
        assert (reply["results"], reply["model"], reply["usage"]["total_tokens"]) == ([best], "rank", 0)
    assert post(server, "/rerank", query="a", documents=TEXTS, texts=TEXTS)["error"].startswith("texts: ")


@pytest.mark.parametrize(
    "more",
    [
        {"top_n": 5},
        {"top_n": 0, "priority": 0, "truncate_prompt_tokens": -1},  # vLLM
        {"raw_scores": False, "return_documents": False},  # infinity
        {"return_documents": "true", "return_len": "true"},  # RAGFlow
        {"truncate": False},
    ],
)
def test_other_services_fields_for_reranking_are_taken(server, more):
    for path in "/rerank", "/v1/rerank":
        results = post(server, path, query="cat", documents=TEXTS, **more)["results"]
        assert [(each["index"], each["relevance_score"]) for each in results] == [(1, 0.9), (0, 0.1)]


def test_info_has_every_required_field(server):
    embed, rank = (Info(**server.client.get(path).json()) for path in ("/info", "/info?model=rank"))
    assert (embed.model_id, embed.model_type) == ("embed", {"embedding": {"pooling": "unknown"}})
    assert rank.model_type == {"reranker": {"id2label": {}, "label2id": {}}}


@pytest.mark.parametrize(
    ("path", "body", "status", "start"),
    [
        ("/embed", {"inputs": [[1, 2]]}, 400, "inputs: send text"),
        ("/embed", {"inputs": []}, 400, "inputs: "),
        ("/similarity", {"inputs": {"sentences": ["a"]}}, 400, "source_sentence: "),
        ("/rerank", {"query": "a", "documents": ["a"], "instruction": "b"}, 400, "instruction: "),
        ("/predict", {"inputs": "a"}, 404, "Text classification models here: none"),
        ("/predict", {"inputs": "a", "model": "embed"}, 400, "Model embed is not a text classification"),
        *((path, {}, 404, f"{path}: ") for path in ("/embed_all", "/embed_sparse", "/tokenize", "/decode")),
    ],
)
def test_a_refusal_names_its_cause_in_that_servers_format(server, path, body, status, start):
    response = server.client.post(path, json=body)
    error = response.json()
    assert (response.status_code, error["error_type"], error["error"][: len(start)]) == (
        status,
        "Validation",
        start,
    )
