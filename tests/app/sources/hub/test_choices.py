"""What is decided about a hub model before it runs."""

import json
from importlib import import_module

import pytest

from app.sources.hub.describe import defaults_for
from app.sources.hub.files import is_complete
from app.sources.hub.tasks import detect_task
from workers.errors import InvalidModel
from workers.hub.options import HubOptions

SOUND = {"conv_dim": [512], "conv_stride": [5]}
BOTH = {"text_config": {}, "vision_config": {}}
ONE_SCORE = {"id2label": {"0": "LABEL_0"}}


def task_of(folder, config, tag=None, card=None, chosen=None, label="hf:org/name"):
    (folder / "config.json").write_text(json.dumps(config))
    if card:
        (folder / "README.md").write_bytes(card)
    return detect_task(label, folder, tag, chosen)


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
        (named("GPT2LMHeadModel"), "conversational", "text-generation"),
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
        (named("T5WithLMHeadModel"), None, "text-generation"),  # The name that early T5s were saved under.
        (named("Lfm2Model", conv_dim=1024), "feature-extraction", "embeddings"),
        (
            named("OwnModel", auto_map={}, img_size=224),
            "image-feature-extraction",
            "image-feature-extraction",
        ),
        (named("WhisperForConditionalGeneration"), None, "automatic-speech-recognition"),
        (named("Wav2Vec2ForCTC"), None, "automatic-speech-recognition"),
        (named("ResNetModel", num_channels=3), None, "image-feature-extraction"),
        (named("CLIPModel", **BOTH), None, "image-feature-extraction"),
        (named("Gemma3ForConditionalGeneration", **BOTH), "text-generation", "text-generation"),
        (
            named("LlamaForSequenceClassification", num_key_value_heads=1, **ONE_SCORE),
            None,
            "text-classification",
        ),
        (
            named("Qwen3ForSequenceClassification", num_key_value_heads=1, **ONE_SCORE),
            "text-ranking",
            "reranking",
        ),
        (named("OwnNetwork"), "feature-extraction", "embeddings"),
        (
            named("BeitForImageClassification", id2label=dict.fromkeys(range(21841), "x" * 60)),
            None,
            "image-classification",
        ),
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
        (named("CLIPModel", **BOTH), "zero-shot-image-classification", "recipes.md#clip-text"),
        (named("CLIPTextModel"), "feature-extraction", "recipes.md#clip-text"),
        (named("LlavaModel", image_token_index=1, **BOTH), None, "image-text-to-text"),
        (named("HF_ColBERT"), "sentence-similarity", "a vector for each token"),
        (named("ColPaliForRetrieval"), None, "a vector for each token"),
        (named("Qwen3ForCausalLM"), "text-ranking", "reranking by a language model"),
        (named("Qwen2ForRewardModel"), "text-classification", "reward"),
        (named("Wav2Vec2Model", **SOUND), "feature-extraction", "audio features, not for embeddings"),
        (named("Wav2Vec2ForSequenceClassification", **SOUND), "text-classification", "audio-classification"),
        (named("T5ForConditionalGeneration", chronos_config={}), None, "time-series-forecasting"),
        (named("LlamaForCausalLM", quantization={"group_size": 64, "bits": 4}), "text-generation", "MLX"),
        (named("LlamaForCausalLM"), "robotics", "robotics"),
        (
            named("OwnNetwork"),
            None,
            r"\(OwnNetwork\) is a model for a task that its config.json does not name",
        ),
    ],
)
def test_any_other_task_is_refused_by_name(tmp_path, config, tag, name):
    with pytest.raises(InvalidModel, match=name):
        task_of(tmp_path, config, tag)


@pytest.mark.parametrize(
    ("label", "config", "outcome"),
    [
        ("splade-v3", named("BertForMaskedLM"), "sparse embeddings.*recipes.md#splade"),
        ("bge-reranker-v2-gemma", named("GemmaForCausalLM"), "reranking by a language model"),
        ("monot5-reranker", named("T5ForConditionalGeneration"), "reranking by a language model"),
    ],
)
def test_a_models_name_tells_apart_those_that_share_a_class(tmp_path, label, config, outcome):
    with pytest.raises(InvalidModel, match=outcome):
        task_of(tmp_path, config, "feature-extraction" if "splade" in label else None, label=label)


@pytest.mark.parametrize(
    ("label", "config", "task"),
    [
        ("rerank-data-writer", named("LlamaForCausalLM"), "text-generation"),
        ("gemma-3-tuned", named("Gemma3ForConditionalGeneration", **BOTH), "text-generation"),
        ("setfit-body", named("BertModel"), "embeddings"),
    ],
)
def test_a_refusal_names_the_task_that_would_serve_the_model(tmp_path, label, config, task):
    if task == "embeddings":
        (tmp_path / "modules.json").write_text('[{"path": "", "type": "Transformer"}]')
    with pytest.raises(InvalidModel, match=f"pass --task {task}"):
        task_of(tmp_path, config, label=label)
    assert task_of(tmp_path, config, chosen=task, label=label) == task


def test_a_reward_model_is_no_reranker(tmp_path):
    config = named("DebertaV2ForSequenceClassification", **ONE_SCORE)
    assert task_of(tmp_path, config, card=b"---\ntags: [reward-model]\n---\n") == "text-classification"


@pytest.mark.parametrize(
    ("tags", "task"),
    [("[summarization, translation]", "translation"), ("[text2text-generation]", "text-generation")],
    ids=["t5-small", "flan-t5-small"],
)
def test_a_clone_of_a_t5_has_the_task_that_the_hub_gives_it(tmp_path, tags, task):
    card = f"---\ntags: {tags}\n---\n".encode()
    assert task_of(tmp_path, named("T5ForConditionalGeneration"), card=card) == task


@pytest.mark.parametrize(
    ("module", "saved_as", "purpose"),
    [
        ("sentence_transformers.sparse_encoder.models.SpladePooling", None, "sparse embeddings"),
        ("sentence_transformers.models.Router", "SparseEncoder", "sparse embeddings"),
        ("pylate.models.Dense.Dense", None, "a vector for each token"),
        ("sentence_transformers.models.Dense", "ColBERT", "a vector for each token"),
    ],
)
@pytest.mark.parametrize("chosen", [None, "embeddings"])
def test_modules_that_give_no_dense_vector_are_named(tmp_path, module, saved_as, purpose, chosen):
    (tmp_path / "modules.json").write_text(json.dumps([{"path": "", "type": module}]))
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"model_type": saved_as}))
    with pytest.raises(InvalidModel, match=purpose):
        task_of(tmp_path, named("BertModel"), "feature-extraction", chosen=chosen)


@pytest.mark.parametrize(
    ("config", "fits", "misfit", "purpose"),
    [
        (named("BertForMaskedLM"), "embeddings", "image-classification", "fill-mask"),
        (
            named("CLIPModel", **BOTH),
            "image-feature-extraction",
            "embeddings",
            "zero-shot-image-classification",
        ),
        (
            named("ViTForImageClassification"),
            "image-feature-extraction",
            "embeddings",
            "image-classification",
        ),
        (
            named("Gemma3ForConditionalGeneration", **BOTH),
            "text-generation",
            "object-detection",
            "image-text-to-text",
        ),
        (
            named("Wav2Vec2ForCTC"),
            "automatic-speech-recognition",
            "translation",
            "automatic-speech-recognition",
        ),
    ],
)
def test_a_chosen_task_must_have_the_models_input(tmp_path, config, fits, misfit, purpose):
    assert task_of(tmp_path, config, chosen=fits) == fits
    with pytest.raises(InvalidModel, match=f"is a model for {purpose}, not for {misfit}"):
        task_of(tmp_path, config, chosen=misfit)


# What transformers itself loads each class for, and the task that we may take it for.
LIBRARYS_TASKS = {
    "AUDIO_CLASSIFICATION": None,
    "AUDIO_XVECTOR": None,
    "TEXT_TO_WAVEFORM": None,
    "TEXT_TO_SPECTROGRAM": None,
    "IMAGE_TEXT_TO_TEXT": None,
    "SEMANTIC_SEGMENTATION": None,
    "UNIVERSAL_SEGMENTATION": None,
    "MASK_GENERATION": None,
    "DEPTH_ESTIMATION": None,
    "VIDEO_CLASSIFICATION": None,
    "ZERO_SHOT_OBJECT_DETECTION": None,
    "VISUAL_QUESTION_ANSWERING": None,
    "DOCUMENT_QUESTION_ANSWERING": None,
    "TABLE_QUESTION_ANSWERING": None,
    "MULTIPLE_CHOICE": None,
    "RETRIEVAL": None,
    "TIME_SERIES_PREDICTION": None,
    "AUDIO_TOKENIZATION": None,
    "ZERO_SHOT_IMAGE_CLASSIFICATION": "image-feature-extraction",
    "IMAGE": "image-feature-extraction",
    "CTC": "automatic-speech-recognition",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LIBRARYS_TASKS)
def test_no_class_of_the_library_is_taken_for_another_task(tmp_path, kind):
    """Each is as `save_pretrained` leaves it, with no card."""
    auto = import_module("transformers.models.auto.modeling_auto")
    families = getattr(auto, f"MODEL_FOR_{kind}_MAPPING_NAMES", None) or getattr(
        auto, f"MODEL_FOR_{kind}_NAMES"
    )
    taken = {}
    for family, names in families.items():
        name = names if isinstance(names, str) else names[0]
        try:
            config = import_module("transformers").AutoConfig.for_model(family, architectures=[name])
        except Exception:  # It has no defaults.
            continue
        config.save_pretrained(tmp_path)
        try:
            taken[name] = detect_task("model", tmp_path)
        except InvalidModel:
            taken[name] = None
    taken.pop("Mistral4ForCausalLM", None)  # The library lists it with pictures too, but it reads none.
    assert taken
    assert {name: task for name, task in taken.items() if task not in (None, LIBRARYS_TASKS[kind])} == {}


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
