"""Which task a model is for, going by its tag on the hub and its own files."""

from pathlib import Path
from typing import Any, get_args

import yaml

from app.archives.manifest import read_json
from app.sources.hub.files import CARD, CONFIG, MODULES, WEIGHTS
from relight.tasks import TaskName
from workers.errors import InvalidModel

_OURS: dict[str, TaskName] = {name: name for name in get_args(TaskName)} | {
    "sentence-similarity": "embeddings",
    "feature-extraction": "embeddings",
    "text-ranking": "reranking",
    "text2text-generation": "text-generation",
}
_BY_CLASS_NAME = {  # The first ending that matches.
    "ForSequenceClassification": "text-classification",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "T5ForConditionalGeneration": "text2text-generation",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
    "ForCTC": "automatic-speech-recognition",
    "MarianMTModel": "translation",
    "M2M100ForConditionalGeneration": "translation",
    "MBartForConditionalGeneration": "translation",
    "BartForConditionalGeneration": "summarization",
    "PegasusForConditionalGeneration": "summarization",
    "ForMaskedLM": "fill-mask",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "Model": "feature-extraction",
}


def is_saved_model(folder: Path) -> bool:
    """Whether transformers or sentence-transformers saved it."""
    if (folder / MODULES).is_file() and (folder / "config_sentence_transformers.json").is_file():
        return True
    return (folder / CONFIG).is_file() and any((folder / name).is_file() for name in WEIGHTS)


def detect_task(label: str, folder: Path, tag: str | None = None) -> TaskName:
    """Needs no weights. Raises InvalidModel, naming the task, for one that we do not serve."""
    has_modules = (folder / MODULES).is_file()
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() or not has_modules else {}
    named = tag or str(_card(folder).get("pipeline_tag") or _class_tag(config))
    task = _OURS.get(named)
    if _saved_by(folder) == "CrossEncoder" and _class_tag(config) != "text-classification":
        task = "reranking"  # Such as a language model that answers yes or no.
    elif has_modules and not tag and task not in ("text-classification", "reranking"):
        task = "embeddings"
    if task == "embeddings" and ("image_size" in config or "vision_config" in config):
        task = "image-feature-extraction"
    if task is None:
        raise InvalidModel(
            f"{label} is a model for {named}, which needs a handler of your own. "
            f"Without one, relight serves {', '.join(get_args(TaskName))}"
        )
    return "reranking" if task == "text-classification" and _is_cross_encoder(config) else task


def likely_tag(folder: Path) -> str:
    """The hub's tag for a T5 whose card has no `pipeline_tag`. Its class does not say what it is for."""
    card, config = _card(folder), folder / CONFIG
    is_t5 = config.is_file() and _class_tag(read_json(config)) == "text2text-generation"
    if not is_t5 or card.get("pipeline_tag") or not isinstance(tags := card.get("tags"), list):
        return ""
    return next((tag for tag in ("translation", "summarization") if tag in tags), "")


def _card(folder: Path) -> dict[str, Any]:
    """The front matter of its README."""
    if not (folder / CARD).is_file():
        return {}
    from huggingface_hub import metadata_load

    try:
        return metadata_load(folder / CARD) or {}
    except (ValueError, yaml.YAMLError):  # The model's class still tells its task.
        return {}


def _class_tag(config: dict[str, Any]) -> str:
    if "pretrained_cfg" in config:  # timm's.
        return "image-classification" if config.get("num_classes") else "image-feature-extraction"
    name = str((config.get("architectures") or [""])[0])
    unknown = f"the task of {name}" if name else f"a task that its {CONFIG} does not name"
    return next((tag for ending, tag in _BY_CLASS_NAME.items() if name.endswith(ending)), unknown)


def _saved_by(folder: Path) -> Any:
    settings = folder / "config_sentence_transformers.json"
    return settings.is_file() and read_json(settings).get("model_type")


def _is_cross_encoder(config: dict[str, Any]) -> bool:
    """Many are tagged as classifiers, and have one score with no name."""
    return config.get("id2label") == {"0": "LABEL_0"} and config.get("problem_type") != "regression"
