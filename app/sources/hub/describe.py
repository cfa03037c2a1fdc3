"""Turn `hf:ORG/NAME`, or a saved model's folder, into the handler and the settings that serve it."""

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from app.archives.unpack import Checkpoint
from app.config.settings import ModelSettings, Settings, install_command
from relight.tasks import TaskName
from workers.errors import InvalidModel
from workers.hub.options import HubOptions

PREFIX = "hf:"

_LIBRARIES = ("transformers", "sentence_transformers")
# Each has a module of its own, so that a model imports only the libraries of its task.
_HANDLERS: dict[TaskName, str] = {
    "embeddings": "text.embed:Embeddings",
    "reranking": "text.rerank:Reranking",
    "text-generation": "generation.handler:TextGeneration",
    "text-classification": "text.classify:TextClassification",
    "zero-shot-classification": "text.classify:ZeroShotClassification",
    "token-classification": "text.entities:TokenClassification",
    "question-answering": "text.questions:QuestionAnswering",
    "summarization": "text.rewrite:Summarization",
    "translation": "text.rewrite:Translation",
    "automatic-speech-recognition": "speech.handler:SpeechRecognition",
    "image-classification": "vision:ImageClassification",
    "object-detection": "vision:ObjectDetection",
    "image-feature-extraction": "vision:ImageFeatures",
}
_BATCH_SIZES = {"embeddings": 32, "text-classification": 32, "token-classification": 32}
_DEFAULT_BATCH_SIZE = 8  # In the other tasks, one request is already much work.
_BATCH_DELAY_MS = 5
# Each request is a call of its own, and `batch_size` of them generate together.
_GENERATION = {"async_handler": True, "async_batching": True, "batch_size": 32, "max_batch_delay_ms": 0}


class SavedModel(NamedTuple):
    label: str  # Its hf: URL, or its folder's name.
    folder: Path
    tag: str | None = None  # The hub's, as `detect_task` takes it.


def options_of(declared: ModelSettings) -> HubOptions:
    if not all(map(importlib.util.find_spec, _LIBRARIES)):
        raise InvalidModel(f"Hub models need an extra: {install_command('hub')}")
    table = declared.config.get("hub", {})
    try:
        if declared.task and isinstance(table, dict):
            table = {"task": declared.task} | table
        return HubOptions.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(["config.hub", *map(str, problem["loc"])])
        raise InvalidModel(
            f"{name}: {problem['msg']}; it takes {', '.join(HubOptions.model_fields)}"
        ) from None


def fetch(
    url: str, options: HubOptions, settings: Settings, checkpoint: Checkpoint, *, is_part: bool = False
) -> SavedModel:
    """Into the cache. One that `is_part` of another model, as a base is, need not have a task of its own."""
    from app.sources.hub.download import Download

    download = Download(url.removeprefix(PREFIX), options, settings, is_part=is_part)
    return SavedModel(url, *download.run(checkpoint))


def handler_for(task: TaskName) -> str:
    return f"workers.hub.{_HANDLERS[task]}"


def defaults_for(saved: Path | None, task: TaskName, options: HubOptions) -> dict[str, Any]:
    """Fields of the model's spec. Its own settings may override them. `saved` is None before a download."""
    defaults: dict[str, Any] = {
        "task": task,
        "saved_model": saved,
        "batch_size": _BATCH_SIZES.get(task, _DEFAULT_BATCH_SIZE),
        "max_batch_delay_ms": _BATCH_DELAY_MS,
    }
    if task == "text-generation":
        if options.truncate:
            raise InvalidModel("config.hub.truncate does not go with text-generation: a prompt is never cut")
        defaults |= _GENERATION
    elif options.adapters:
        raise InvalidModel(
            f"config.hub.adapters does not go with {task}, but only with text-generation; "
            "serve each adapter as a model of its own"
        )
    if options.trust_remote_code or options.download_kernels:
        defaults["isolation"] = "process"  # Placement has not read that code.
    return defaults
