"""Which task a model is for, going by its tag on the hub and its own files."""

import re
from pathlib import Path
from typing import Any, get_args

from app.archives.manifest import read_json
from workers.errors import InvalidModel
from workers.hub.options import TaskName

CONFIG = "config.json"
CARD = "README.md"

_OURS: dict[str, TaskName] = {name: name for name in get_args(TaskName)} | {
    "sentence-similarity": "embeddings",
    "feature-extraction": "embeddings",
    "text-ranking": "reranking",
    "text2text-generation": "text-generation",
}
_BY_CLASS_NAME = {
    "ForSequenceClassification": "text-classification",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "T5ForConditionalGeneration": "text2text-generation",
    "ForMaskedLM": "fill-mask",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "Model": "feature-extraction",
}


def is_saved_model(folder: Path) -> bool:
    """Whether `save_pretrained` wrote it."""
    weights = ("model*.safetensors", "pytorch_model*.bin")
    return (folder / CONFIG).is_file() and any(any(folder.glob(pattern)) for pattern in weights)


def detect_task(label: str, folder: Path, tag: str | None = None) -> TaskName:
    """Needs no weights. Raises InvalidModel, naming the task, for one that we do not serve."""
    config = read_json(folder / CONFIG)
    named = tag or _card_tag(folder / CARD) or _class_tag(config)
    task = _OURS.get(named)
    if task in ("text-generation", None) and not tag and (folder / "modules.json").is_file():
        task = "embeddings"
    if task == "embeddings" and ("image_size" in config or "vision_config" in config):
        named, task = "image-feature-extraction", None
    if task is None:
        raise InvalidModel(
            f"{label} is a model for {named}, which needs a handler of your own. "
            f"Without one, relight serves {', '.join(get_args(TaskName))}"
        )
    return "reranking" if task == "text-classification" and _is_cross_encoder(config) else task


def _card_tag(card: Path) -> str:
    if not card.is_file():
        return ""
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.read(2**22).partition("\n---")[0]
    found = re.search(r"^pipeline_tag:\s*['\"]?([\w-]+)", header, re.MULTILINE)
    return found[1] if found and header.startswith("---") else ""


def _class_tag(config: dict[str, Any]) -> str:
    if "pretrained_cfg" in config:  # timm's.
        return "image-classification" if config.get("num_classes") else "image-feature-extraction"
    name = str((config.get("architectures") or [""])[0])
    unknown = f"the task of {name}" if name else f"a task that its {CONFIG} does not name"
    return next((tag for ending, tag in _BY_CLASS_NAME.items() if name.endswith(ending)), unknown)


def _is_cross_encoder(config: dict[str, Any]) -> bool:
    """Many are tagged as classifiers, and have one score with no name."""
    return config.get("id2label") == {"0": "LABEL_0"} and config.get("problem_type") != "regression"
