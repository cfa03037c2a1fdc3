"""Turn `hf:ORG/NAME`, or a saved model's folder, into a model folder that the registry can resolve."""

import importlib.util
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from time import monotonic
from typing import Any

from pydantic import ValidationError

from app.config.settings import ModelSettings, Settings
from app.hub.tasks import detect_task
from app.registry.errors import DownloadFailed
from workers.errors import InvalidModel
from workers.hub import HANDLER
from workers.hub.options import HubOptions, TaskName
from workers.loading.archive import Checkpoint
from workers.loading.manifest import Manifest

PREFIX = "hf:"

_BATCH_SIZES = {"text-generation": 8, "image-classification": 8, "reranking": 8}
_DEFAULT_BATCH_SIZE = 32
_BATCH_DELAY_MS = 5


def options_of(declared: ModelSettings) -> HubOptions:
    if importlib.util.find_spec("transformers") is None:
        raise InvalidModel("Hub models need an extra: pip install 'relight[hub]'")
    try:
        return HubOptions.model_validate(declared.config.get("hub", {}))
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(["config.hub", *map(str, problem["loc"])])
        raise InvalidModel(
            f"{name}: {problem['msg']}; it takes {', '.join(HubOptions.model_fields)}"
        ) from None


def fetch(url: str, options: HubOptions, settings: Settings, checkpoint: Checkpoint) -> tuple[Path, TaskName]:
    """The model's folder in the cache, and its task."""
    from app.hub.download import Download

    download = Download(url.removeprefix(PREFIX), options, settings.max_archive_size)
    outcome: Future[tuple[Path, TaskName]] = Future()
    abandoned = threading.Event()
    # The library cannot be interrupted while it waits, and Ctrl+C should not wait with it.
    threading.Thread(target=_settle, args=(outcome, lambda: download.run(abandoned)), daemon=True).start()
    deadline = monotonic() + settings.download_timeout
    try:
        while monotonic() < deadline:
            if wait([outcome], timeout=0.1).done:
                return outcome.result()
            checkpoint()
        raise DownloadFailed(f"{url} took more than {settings.download_timeout:g} s (download_timeout)")
    finally:
        abandoned.set()


def describe(name: str, saved: Path, task: TaskName | None, options: HubOptions, folder: Path) -> Manifest:
    """Fill the empty `folder`. Serving from `saved` itself would put the repository's code on the path."""
    task = task or options.task or detect_task(name, saved)
    config: dict[str, Any] = {
        "batchSize": _BATCH_SIZES.get(task, _DEFAULT_BATCH_SIZE),
        "maxBatchDelay": _BATCH_DELAY_MS,
        "hub": {"task": task},
    }
    if options.trust_remote_code:
        config["isolation"] = "process"  # Placement has not read that code.
    (folder / "model-config.yaml").write_text(json.dumps(config))
    model = {"handler": HANDLER, "serializedFile": str(saved), "configFile": "model-config.yaml"}
    return Manifest.from_document({"runtime": "python", "model": model})


def _settle(outcome: Future[Any], work: Callable[[], Any]) -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)
