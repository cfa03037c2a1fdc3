"""Cohere's API through the `cohere` package, and text-embeddings-inference's."""

import json
import math

import cohere
import pytest
from huggingface_hub import InferenceClient

from tests.app.api.clients import handlers

DOCUMENTS = ["a dog", "cat and cat", "a cat"]


def sigmoid(score):
    return pytest.approx(1 / (1 + math.exp(-score)))


@pytest.fixture(scope="module")
def server():
    with handlers.serving(embed=("embeddings", handlers.EMBED), rank=("reranking", handlers.RANK)) as server:
        yield server


@pytest.fixture(params=[cohere.Client, cohere.ClientV2])
def client(request, server):
    return request.param(api_key="unused", base_url=server.url)


def test_cohere_gets_the_best_documents_with_scores_from_0_to_1(client):
    reply = client.rerank(model="rank", query="cat", documents=DOCUMENTS, top_n=2)
    assert [(each.index, each.relevance_score) for each in reply.results] == [
        (1, sigmoid(3)),
        (2, sigmoid(1)),
    ]


def test_cohere_understands_refusals(client):
    with pytest.raises(cohere.NotFoundError, match="Reranking models here: rank"):
        client.rerank(model="absent", query="cat", documents=DOCUMENTS)
    with pytest.raises(cohere.BadRequestError) as caught:
        client.rerank(model="rank", query="cat", documents=[])
    assert caught.value.body["message"].startswith("documents: ")


def test_coheres_first_version_takes_objects_and_returns_them(server):
    client = cohere.Client(api_key="unused", base_url=server.url)
    documents = [{"title": "dog", "text": "cat"}, {"title": "cat cat", "text": "dog"}]
    best = client.rerank(
        query="cat", documents=documents, rank_fields=["title"], return_documents=True
    ).results[0]
    assert (best.index, best.document.text) == (1, "dog")
    with pytest.raises(cohere.BadRequestError, match=r"documents\.0"):
        client.rerank(query="cat", documents=documents, rank_fields=["author"])
    with pytest.raises(cohere.BadRequestError, match="max_chunks_per_doc"):
        client.rerank(query="cat", documents=DOCUMENTS, max_chunks_per_doc=5)


def test_a_limit_on_documents_is_refused_only_if_it_would_cut_one(server):
    client = cohere.ClientV2(api_key="unused", base_url=server.url)
    assert client.rerank(model="rank", query="cat", documents=DOCUMENTS, max_tokens_per_doc=4000).results
    with pytest.raises(cohere.BadRequestError, match="max_tokens_per_doc"):
        client.rerank(model="rank", query="cat", documents=DOCUMENTS, max_tokens_per_doc=2)


def test_tei_normalises_unless_told_not_to(server):
    client = InferenceClient(f"{server.url}/embed", token="unused")
    assert client.feature_extraction("ab").tolist() == [pytest.approx([0.6, 0.8])]
    assert client.feature_extraction(["ab", "a"], normalize=False, truncate=True).tolist() == [[3, 4], [3, 0]]


def test_tei_reranks(server):
    asked = {"query": "cat", "texts": DOCUMENTS}
    assert server.client.post("/rerank", json=asked).json()[0] == {"index": 1, "score": sigmoid(3)}
    raw = server.client.post("/rerank", json=asked | {"raw_scores": True, "return_text": True})
    assert raw.json()[-1] == {"index": 0, "score": -1, "text": "a dog"}


def test_tei_reports_its_model_and_its_health(server):
    server.wait_ready("embed")
    server.wait_ready("rank")
    client = InferenceClient(server.url, provider="hf-inference", token="unused")
    info = client.get_endpoint_info()
    assert (info["model_id"], list(info["model_type"]), client.health_check()) == (
        "embed",
        ["embedding"],
        True,
    )
    assert list(server.client.get("/info?model=rank").json()["model_type"]) == ["reranker"]


def test_tei_errors_are_in_its_format(server):
    response = server.client.post("/embed", json={"inputs": "a", "pooling": "cls"})
    assert response.status_code == 400
    assert response.json() == {
        "error": "pooling: this server does not support it",
        "error_type": "Validation",
    }


def test_with_several_models_of_a_task_the_request_names_one(server):
    server.deploy("other", handlers.EMBED.replace("3.0", "0.0"), config={"task": "embeddings"})
    try:
        unnamed = server.client.post("/embed", json={"inputs": "ab"})
        assert (unnamed.status_code, "one of embed, other" in unnamed.json()["error"]) == (400, True)
        assert server.client.post("/embed", json={"inputs": "ab", "model": "other"}).json() == [[0, 1]]
        assert server.client.post("/embed?model=other", json={"inputs": "ab"}).json() == [[0, 1]]
    finally:
        server.admin.delete("/models/other")


def test_a_models_own_envelope_does_not_apply_here(server):
    server.deploy("wrapped", handlers.EMBED, config={"task": "embeddings"}, envelope="kserve")
    try:
        assert server.client.post("/embed?model=wrapped", json={"inputs": "a"}).json() == [[1, 0]]
    finally:
        server.admin.delete("/models/wrapped")


@pytest.mark.parametrize("value", ["\ud800", 2**70])
def test_a_document_comes_back_as_it_was_sent(server, value):
    document = {"text": "a", "more": value}
    body = json.dumps({"query": "a", "documents": [document], "return_documents": True})
    assert server.client.post("/v1/rerank", content=body).json()["results"][0]["document"] == document
