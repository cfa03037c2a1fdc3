"""Which task a model is for, going by its tag on the hub and its own files.

A model's purpose is what its files show that it does. That is one of our tasks, or one that we can only
name. Its tag or its user may choose another task, as long as the model reads that task's input.
"""

import re
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from app.archives.formats import MLX, recipe
from app.archives.manifest import read_json
from app.sources.hub.files import CARD, CONFIG, SENTENCE_CONFIG, modules_of, read_config
from relight.tasks import TaskName
from workers.errors import InvalidModel

Input = Literal["pictures", "pictures among words", "sound"]

_SPARSE = "sparse embeddings, as SPLADE is"
_LATE_INTERACTION = "a vector for each token, as ColBERT is"
_SETFIT = "classification with a SetFit head"
_CLIP = "zero-shot-image-classification"
_CLIP_TEXT = "CLIP's text embeddings"
_RERANKING_BY_PROMPT = "reranking by a language model's answer to a prompt"

_OURS: dict[str, TaskName] = {name: name for name in get_args(TaskName)} | {
    "sentence-similarity": "embeddings",
    "feature-extraction": "embeddings",
    "text-ranking": "reranking",
    "text2text-generation": "text-generation",
    "conversational": "text-generation",  # Older cards have it.
}
# The first row that fits the model's class wins. One that names an input fits only a model that reads it.
_PURPOSES: tuple[tuple[str, Input | None, str], ...] = (
    (r"Col(BERT|Pali|Qwen)|ForRetrieval$", None, _LATE_INTERACTION),
    (r"^(CLIP|Siglip2?)TextModel", None, _CLIP_TEXT),
    (r"^DPR", None, "dense passage retrieval"),
    (r"Reward", None, "scoring answers with a reward"),
    (
        r"^(Vits|Bark|FastSpeech2|SpeechT5HifiGan|Csm|Dia(For|Model))|TTS|ForTextToSpeech$",
        None,
        "text-to-speech",
    ),
    (r"([Cc]odec|Tokenizer)\w*Model$", None, "coding sound as tokens"),
    (r"^Musicgen", None, "text-to-audio"),
    (r"^SeamlessM4T", None, ""),  # Only its tag can choose among its tasks.
    (r"^(Whisper|Speech2Text)ForConditionalGeneration$|ForCTC$", None, "automatic-speech-recognition"),
    (r"Classification$|XVector$", "sound", "audio-classification"),
    (r"^VisionEncoderDecoder|^TrOCR|^GitFor", None, "image-to-text"),
    (r"ForConditionalGeneration$|ForCausalLM$", "pictures", "image-text-to-text"),
    (r"^(Owl|OmDet)|GroundingDino", None, "zero-shot-object-detection"),
    (r"^(Sam|EdgeTam)\w*Model$", None, "mask-generation"),
    (r"Segmentation$", None, "image-segmentation"),
    (r"ForDepthEstimation$", None, "depth-estimation"),
    (r"^(VideoMAE|Timesformer|Vivit|VJEPA|XCLIP)", None, "video-classification"),
    (r"^(LayoutLM|Lilt|MarkupLM|Bros)", None, "reading documents with their layout"),
    (r"^Tapas", None, "table-question-answering"),
    (r"ForQuestionAnswering$", "pictures", "visual-question-answering"),
    (r"ForQuestionAnswering$", None, "question-answering"),
    (r"ForSequenceClassification$", None, "text-classification"),
    (r"ForTokenClassification$", None, "token-classification"),
    (r"ForMultipleChoice$", None, "multiple-choice"),
    (r"T5(ForConditionalGeneration|WithLMHeadModel)$", None, "text2text-generation"),
    (r"ForMaskedLM$|WithLMHeadModel$", None, "fill-mask"),
    (r"ForImageClassification(WithTeacher)?$", None, "image-classification"),
    (r"ForObjectDetection$", None, "object-detection"),
    (r"ForCausalLM$|LMHeadModel$", None, "text-generation"),
    (r"MarianMTModel$|(M2M100|MBart)ForConditionalGeneration$", None, "translation"),
    (r"(Bart|Pegasus)ForConditionalGeneration$", None, "summarization"),
    (r"EncoderDecoderModel$", None, ""),
    (r"^(ImageGPT|DepthPro|TimmWrapper)Model$", None, "image-feature-extraction"),
    (r"Model$", "pictures among words", "image-text-to-text"),
    (r"Model$", "sound", "audio features"),
    (r"Model$", "pictures", "image-feature-extraction"),
    (r"Model$", None, "feature-extraction"),
)
# The keys of a configuration that show an input other than text.
_INPUT_KEYS: dict[Input, set[str]] = {
    "sound": {"audio_config", "conv_stride", "num_mel_bins", "sampling_rate", "feature_projection_input_dim"},
    "pictures": {"vision_config", "image_size", "num_channels", "backbone_config"},
    "pictures among words": {"image_token_id", "image_token_index"},
}
# A model can stand in for any task of its own group, if it has the weights, which its load checks.
_BY_INPUT = (
    {"automatic-speech-recognition", "audio features"},
    {"image-classification", "object-detection", "image-feature-extraction"}
    | {_CLIP, "image-segmentation", "depth-estimation"},
    {"embeddings", "reranking", "text-generation", "summarization", "translation", "question-answering"}
    | {"text-classification", "zero-shot-classification", "token-classification"}
    | {"fill-mask", "multiple-choice", "image-text-to-text", _SETFIT},
)
_REMEDIES = {
    _SPARSE: recipe("splade"),
    _CLIP: "For pictures, pass --task image-feature-extraction. For texts, see docs/recipes.md#clip-text",
    _CLIP_TEXT: recipe("clip-text"),
    _RERANKING_BY_PROMPT: "Save it with its prompt as a sentence-transformers CrossEncoder, and serve that. "
    "To generate text, pass --task text-generation",
    _SETFIT: "For its vectors, pass --task embeddings. For its labels, see docs/recipes.md#other-formats",
    "image-text-to-text": "For texts alone, pass --task text-generation. For pictures, see docs/recipes.md",
    "text-to-speech": recipe("text-to-speech"),
    "fill-mask": "For its tokens' mean, pass --task embeddings. For SPLADE, see docs/recipes.md#splade",
}


def detect_task(label: str, folder: Path, tag: str | None = None, chosen: TaskName | None = None) -> TaskName:
    """Needs no weights. Raises InvalidModel, naming what the model is for, if we cannot serve it so.

    `tag` is the hub's, which is empty if it has none, and None if we could not ask. `chosen` is the user's.
    """
    if MLX.fits(folder / CONFIG):
        raise InvalidModel(MLX.explain(label))
    config, card = read_config(folder), _card(folder)
    hints = f"{label} {card.get('tags')} {_saved_as(folder)}".lower()
    by_modules = _purpose_by_modules(folder, config, hints)
    purpose = by_modules or _purpose_by_class(config)
    stated = tag or str(card.get("pipeline_tag") or (_tag_among(card, purpose) if tag is None else ""))
    named = chosen or by_modules or _refined(stated, purpose, config, hints)
    if (task := _OURS.get(named)) is None:
        raise _refusal(label, config, named)
    # A repository's own code may call anything a "Model", and give its input's size any name.
    is_known = purpose and not (purpose == "feature-extraction" and "auto_map" in config)
    if is_known and not any({task, _OURS.get(purpose, purpose)} <= group for group in _BY_INPUT):
        raise _refusal(label, config, purpose, f", not for {task}")
    return task


def _purpose_by_modules(folder: Path, config: dict[str, Any], hints: str) -> str:
    """The modules of sentence-transformers say more than a tag or the class that they wrap."""
    modules = " ".join(kind for _, kind in modules_of(folder))
    saved_as = _saved_as(folder)
    if not modules or _class_of(config).endswith("ForSequenceClassification"):
        return ""
    if saved_as == "SparseEncoder" or "sparse_encoder" in modules:
        return _SPARSE
    if saved_as in ("ColBERT", "MultiVectorEncoder") or "pylate" in modules:
        return _LATE_INTERACTION
    if "setfit" in hints or (folder / "model_head.pkl").is_file():
        return _SETFIT
    return "reranking" if saved_as == "CrossEncoder" else "embeddings"


def _purpose_by_class(config: dict[str, Any]) -> str:
    """Empty for a class that we do not know."""
    if "pretrained_cfg" in config:  # timm's.
        return "image-classification" if config.get("num_classes") else "image-feature-extraction"
    if config.keys() & {"chronos_config", "prediction_length", "horizon_length"}:
        return "time-series-forecasting"
    name = _class_of(config)
    for pattern, reads, purpose in _PURPOSES:
        if re.search(pattern, name) and (reads is None or config.keys() & _INPUT_KEYS[reads]):
            return _CLIP if purpose == "image-feature-extraction" and "text_config" in config else purpose
    return ""


def _refined(stated: str, purpose: str, config: dict[str, Any], hints: str) -> str:
    """Some kinds of model share a tag and a class. Their names and their cards' tags tell them apart."""
    named = stated or purpose
    task, ranks = _OURS.get(named), "rerank" in hints or "crossencoder" in hints
    if purpose == "fill-mask" and re.search("splade|sparse", hints):
        return _SPARSE
    if _OURS.get(purpose) == "text-generation" and (ranks or task == "reranking"):
        return _RERANKING_BY_PROMPT
    if purpose in ("image-feature-extraction", _CLIP) and (task == "embeddings" or not stated):
        return "image-feature-extraction"
    if task == "text-classification" and _has_one_unnamed_score(config):
        # Reward models and cross-encoders both have one. Most of the first are built on decoders.
        is_encoder = not config.keys() & {"num_key_value_heads", "n_embd", "use_parallel_residual"}
        return "reranking" if ranks or (is_encoder and "reward" not in hints) else named
    return named


def _refusal(label: str, config: dict[str, Any], purpose: str, mismatch: str = "") -> InvalidModel:
    name = _class_of(config)
    what = purpose or f"a task that its {CONFIG} does not name"
    remedy = _REMEDIES.get(purpose) or (
        f"Pass --task {_OURS[purpose]}"
        if purpose in _OURS
        else "It needs a handler of your own: see docs/recipes.md. "
        f"Without one, relight serves {', '.join(get_args(TaskName))}, and --task chooses among them"
    )
    return InvalidModel(f"{label}{f' ({name})' if name else ''} is a model for {what}{mismatch}. {remedy}")


def tag_in_card(folder: Path) -> str:
    return str(_card(folder).get("pipeline_tag") or "")


def _card(folder: Path) -> dict[str, Any]:
    """The front matter of its README."""
    if not (folder / CARD).is_file():
        return {}
    from huggingface_hub import metadata_load

    try:
        return metadata_load(folder / CARD) or {}
    except (ValueError, yaml.YAMLError):  # The model's class still tells its task.
        return {}


def _tag_among(card: dict[str, Any], purpose: str) -> str:
    """The tag that the hub gives a model whose class does not say what it writes, such as a T5."""
    if purpose not in ("text2text-generation", "") or not isinstance(tags := card.get("tags"), list):
        return ""
    return next((tag for tag in ("translation", "summarization") if tag in tags), "")


def _class_of(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _saved_as(folder: Path) -> Any:
    """The class of sentence-transformers that saved it, if one did."""
    return (folder / SENTENCE_CONFIG).is_file() and read_json(folder / SENTENCE_CONFIG).get("model_type")


def _has_one_unnamed_score(config: dict[str, Any]) -> bool:
    return config.get("id2label") == {"0": "LABEL_0"} and config.get("problem_type") != "regression"
