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
from app.registry.errors import DownloadFailed
from app.sources.abandonable import run_abandonable
from app.sources.hub.tasks import detect_task
from workers.errors import InvalidModel
from workers.hub import HANDLER
from workers.hub.options import HubOptions, TaskName

PREFIX = "hf:"

_BATCH_SIZES = {"text-generation": 8, "image-classification": 8, "reranking": 8}
_DEFAULT_BATCH_SIZE = 32
_BATCH_DELAY_MS = 5


def options_of(declared: ModelSettings) -> HubOptions:
    if importlib.util.find_spec("transformers") is None:
        raise InvalidModel(f"Hub models need an extra: {install_command('hub')}")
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
    from app.sources.hub.download import Download

    download = Download(url.removeprefix(PREFIX), options, settings.max_archive_size)
    timeout_s = settings.download_timeout
    too_slow = DownloadFailed(f"{url} took more than {timeout_s:g} s (download_timeout)")
    return run_abandonable(download.run, timeout_s=timeout_s, too_slow=too_slow, checkpoint=checkpoint)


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
