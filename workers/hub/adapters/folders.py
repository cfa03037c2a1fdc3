"""An adapter's folder: whether we can run what it holds, and how its files join those of its base."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workers.errors import InvalidModel
from workers.hub import ADAPTER_CONFIG

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARY = r"tokenizer\.json|.*vocab\.(json|txt)|.*\.(model|tiktoken|spm)"

# We call the model with peft's layers in it, and these methods need peft to make the call.
_NOT_IN_LAYERS = {
    "ADAPTION_PROMPT": "an adaption prompt",
    "CARTRIDGE": "a cartridge",
    "CPT": "context-aware prompt tuning",
    "MULTITASK_PROMPT_TUNING": "multitask prompt tuning",
    "P_TUNING": "P-tuning",
    "POLY": "Polytropon",
    "PREFIX_TUNING": "prefix tuning",
    "PROMPT_TUNING": "prompt tuning",
    "SHADOW": "a shadow network",
    "XLORA": "X-LoRA",
}
_KINDS_OF_LORA = {
    "alora_invocation_tokens": "aLoRA, which some tokens switch on",
    "arrow_config": "Arrow, which routes among other adapters",
    "megatron_config": "LoRA for Megatron",  # peft would import whatever module the file names.
}
# How the class ends that each of peft's task types trains. The others keep their base's head.
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}
_PROCESSOR = r"(pre)?processor_config\.json"
_TEMPLATES = r"chat_template\.(jinja|json)|additional_chat_templates/.*"
# If the adapter has a file of the first kind, the base's files of the second would be read in its place.
_REPLACES = {
    VOCABULARY: rf"{VOCABULARY}|merges\.txt|(tokenizer_config|added_tokens|special_tokens_map)\.json",
    _PROCESSOR: _PROCESSOR,
    _TEMPLATES: _TEMPLATES,
}
_PURPOSE = r"README\.md|modules\.json|config_sentence_transformers\.json"  # They say what a model is for.


def check_adapter(settings: dict[str, Any], label: str) -> None:
    """Raises InvalidModel unless we can run an adapter with these settings."""
    if not isinstance(method := settings.get("peft_type"), str):
        raise InvalidModel(f"{label} is not a peft adapter: its {ADAPTER_CONFIG} has no peft_type")
    kinds = [_NOT_IN_LAYERS.get(method), *(kind for key, kind in _KINDS_OF_LORA.items() if settings.get(key))]
    if kind := next(filter(None, kinds), None):
        raise InvalidModel(
            f"{label} is a peft adapter of a kind that needs a handler of your own: {kind}. "
            "relight runs those that only change a model's layers, such as LoRA, DoRA and IA3"
        )


def new_class(base: Path, adapter: Path) -> str | None:
    """The class that the adapter was trained in, unless its base was saved as that."""
    settings, names = _read(adapter / ADAPTER_CONFIG), _read(base / "config.json").get("architectures")
    saved_as = str(names[0]) if isinstance(names, list) and names else ""
    if head := _HEADS.get(str(settings.get("task_type"))):
        trained_as = re.sub(r"(For[A-Z]\w*|(With)?LMHeadModel|Model)$", "", saved_as) + head
    else:  # peft notes the class only where it was given no task type.
        noted = settings.get("auto_mapping")
        trained_as = str((isinstance(noted, dict) and noted.get("base_model_class")) or saved_as)
    return None if trained_as == saved_as else trained_as


@contextlib.contextmanager
def laid_over(base: Path | None, adapter: Path) -> Iterator[Path]:
    """One folder with links to the files of both, in which the adapter's win. With no base, it is itself."""
    if base is None:
        yield adapter
        return
    own, trained_as = _files_in(adapter), new_class(base, adapter)
    hidden = [
        replaced for kind, replaced in _REPLACES.items() if any(re.fullmatch(kind, each) for each in own)
    ]
    if _read(adapter / "tokenizer_config.json").get("chat_template"):
        hidden.append(_TEMPLATES)
    if trained_as:
        hidden.append(_PURPOSE)
    inherited = _files_in(base).items()
    files = {name: file for name, file in inherited if not re.fullmatch("|".join(hidden), name)} | own
    with tempfile.TemporaryDirectory(prefix="relight-model-") as scratch:
        for name, file in files.items():
            (link := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
            if name == "config.json" and trained_as:
                link.write_text(json.dumps(_read(file) | {"architectures": [trained_as]}))
            else:
                link.symlink_to(file)
        yield Path(scratch)


def _files_in(folder: Path) -> dict[str, Path]:
    folder = folder.absolute()
    return {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}


def _read(file: Path) -> dict[str, Any]:
    """An empty object for a file that is not there."""
    try:
        document = json.loads(file.read_bytes()) if file.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise InvalidModel(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidModel(f"{file.name} must hold a JSON object")
    return document
