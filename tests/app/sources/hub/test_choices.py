"""What is decided about a hub model before it runs. None of this needs the hub or its libraries."""

import json

import pytest

from app.sources.hub.tasks import detect_task
from tests.support.server import ECHO
from workers.errors import InvalidModel


def task_of(folder, config, tag=None, card=None):
    (folder / "config.json").write_text(json.dumps(config))
    if card:
        (folder / "README.md").write_bytes(card)
    return detect_task("hf:org/name", folder, tag)


def named(architecture, **config):
    return {"architectures": [architecture], **config}


@pytest.mark.parametrize(
    ("config", "tag", "task"),
    [
        (named("BertForSequenceClassification"), None, "text-classification"),
        (named("BertForSequenceClassification", id2label={"0": "LABEL_0"}), None, "reranking"),
        (named("BertForMaskedLM"), "sentence-similarity", "embeddings"),
        (named("BertModel"), None, "embeddings"),
        (named("LlamaForCausalLM"), None, "text-generation"),
        (named("ViTForImageClassification"), None, "image-classification"),
        ({"pretrained_cfg": {}, "num_classes": 1000}, None, "image-classification"),
    ],
)
def test_the_task_is_taken_from_the_model(tmp_path, config, tag, task):
    assert task_of(tmp_path, config, tag) == task


def test_a_card_saved_on_windows_names_the_task(tmp_path):
    card = b"\xef\xbb\xbf---\r\npipeline_tag: text-ranking \r\n---\r\n"
    assert task_of(tmp_path, {}, card=card) == "reranking"


@pytest.mark.parametrize(
    ("config", "tag", "name"),
    [
        (named("BertForTokenClassification"), None, "token-classification"),
        (named("WhisperForConditionalGeneration"), "automatic-speech-recognition", "speech-recognition"),
        (named("Dinov2Model", image_size=518), None, "image-feature-extraction"),
        (named("DetrForObjectDetection"), None, "DetrForObjectDetection"),
    ],
)
def test_any_other_task_is_refused_by_name(tmp_path, config, tag, name):
    with pytest.raises(InvalidModel, match=name):
        task_of(tmp_path, config, tag)


def test_the_api_fetches_no_hub_model_that_allowed_urls_does_not_list(server):
    response = server.register("hf:org/name")
    assert response.is_client_error
    assert "allowed_urls" in response.text


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, '"model" and "input"'),
        (b'{"model": "absent", "input": "a"}', 404, "Embedding models here: none"),
    ],
)
def test_embeddings_errors_are_in_openais_format(server, body, status, message):
    response = server.client.post("/v1/embeddings", content=body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_only_embedding_models_answer_for_embeddings(server):
    server.deploy("echo", ECHO)
    response = server.client.post("/v1/embeddings", json={"model": "echo", "input": "a"})
    assert response.status_code == 400
    assert "not an embedding model" in response.json()["error"]["message"]
