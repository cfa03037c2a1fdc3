"""Turn `hf:ORG/NAME`, or a saved model's folder, into a model folder that the registry can resolve."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from app.archives.manifest import Manifest
from app.archives.unpack import Checkpoint
from app.config.extras import install_command
from app.config.settings import ModelSettings, Settings
from app.sources.hub.tasks import detect_task
from workers.errors import InvalidModel
from workers.hub import HANDLER, generation
from workers.hub.options import HubOptions, TaskName

PREFIX = "hf:"

_LIBRARIES = ("transformers", "sentence_transformers")
_BATCH_SIZES = {"embeddings": 32, "text-classification": 32, "token-classification": 32}
_DEFAULT_BATCH_SIZE = 8  # In the other tasks, one request is already much work.
_BATCH_DELAY_MS = 5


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


def fetch(url: str, options: HubOptions, settings: Settings, checkpoint: Checkpoint) -> tuple[Path, TaskName]:
    """The model's folder in the cache, and its task."""
    from app.sources.hub.download import Download

    return Download(url.removeprefix(PREFIX), options, settings).run(checkpoint)


def describe(name: str, saved: Path, task: TaskName | None, options: HubOptions, folder: Path) -> Manifest:
    """Fill the empty `folder`. Serving from `saved` itself would put the repository's code on the path."""
    task = task or options.task or detect_task(name, saved)
    config: dict[str, Any] = {
        "batchSize": _BATCH_SIZES.get(task, _DEFAULT_BATCH_SIZE),
        "maxBatchDelay": _BATCH_DELAY_MS,
        "task": task,
        "hub": {"task": task},
    }
    handler = HANDLER
    if task == "text-generation":
        if options.truncate:
            raise InvalidModel("config.hub.truncate does not go with text-generation: a prompt is never cut")
        handler, config = generation.HANDLER, config | generation.MODEL_CONFIG
    if options.trust_remote_code or options.download_kernels:
        config["isolation"] = "process"  # Placement has not read that code.
    (folder / "model-config.yaml").write_text(json.dumps(config))
    model = {"handler": handler, "serializedFile": str(saved), "configFile": "model-config.yaml"}
    return Manifest.from_document({"runtime": "python", "model": model})
