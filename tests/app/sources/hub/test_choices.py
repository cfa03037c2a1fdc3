"""What is decided about a hub model before it runs. None of this needs the hub or its libraries."""

import json

import pytest

from app.sources.hub.describe import defaults_for
from app.sources.hub.files import is_complete
from app.sources.hub.tasks import detect_task
from workers.errors import InvalidModel
from workers.hub.options import HubOptions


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
        ({"pretrained_cfg": {}, "num_classes": 0}, None, "image-feature-extraction"),
        (named("Dinov2Model", image_size=518), None, "image-feature-extraction"),
        (named("DetrForObjectDetection"), None, "object-detection"),
        (named("BertForTokenClassification"), None, "token-classification"),
        (named("DistilBertForQuestionAnswering"), None, "question-answering"),
        (named("BartForSequenceClassification"), "zero-shot-classification", "zero-shot-classification"),
        (named("BartForConditionalGeneration"), None, "summarization"),
        (named("MarianMTModel"), None, "translation"),
        (named("T5ForConditionalGeneration"), "translation", "translation"),
        (named("T5ForConditionalGeneration"), None, "text-generation"),
        (named("WhisperForConditionalGeneration"), None, "automatic-speech-recognition"),
        (named("Wav2Vec2ForCTC"), None, "automatic-speech-recognition"),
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
        (named("BertForMaskedLM"), None, "fill-mask"),
        (named("VitsModel"), "text-to-speech", "text-to-speech"),
        (named("SegformerForSemanticSegmentation"), None, "SegformerForSemanticSegmentation"),
    ],
)
def test_any_other_task_is_refused_by_name(tmp_path, config, tag, name):
    with pytest.raises(InvalidModel, match=name):
        task_of(tmp_path, config, tag)


def test_a_cached_copy_is_not_whole_without_its_adapter_or_its_settings_for_generation(tmp_path):
    for name in "config.json", "vocab.txt", "model.safetensors":
        (tmp_path / name).write_text("{}")
    assert is_complete(tmp_path)
    assert not is_complete(tmp_path, listed=["adapter_config.json"])
    assert not is_complete(tmp_path, listed=["generation_config.json"])
    (tmp_path / "adapter_config.json").write_text("{}")
    assert not is_complete(tmp_path)
    (tmp_path / "adapter_model.bin").touch()
    assert is_complete(tmp_path)


def test_a_generation_model_cannot_be_told_to_cut_prompts(tmp_path):
    with pytest.raises(InvalidModel, match="truncate does not go with text-generation"):
        defaults_for(tmp_path, "text-generation", HubOptions(truncate=True))


def test_the_api_fetches_no_hub_model_that_allowed_urls_does_not_list(server):
    response = server.register("hf:org/name")
    assert response.is_client_error
    assert "allowed_urls" in response.text
