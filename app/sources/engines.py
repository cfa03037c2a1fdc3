"""The command of a model that another engine serves: the configuration's own, or one that we write."""

import logging
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.archives import formats
from app.config.settings import ModelSettings, Settings
from app.sources import vllm
from app.sources.hub.describe import PREFIX
from workers.errors import InvalidModel
from workers.handling.engine import TASK_ROUTES
from workers.handling.modes import MAX_ASYNC_CALLS
from workers.spec import PLACEHOLDER, Command, ModelSpec

log = logging.getLogger("relight.registry")

HANDLER = "workers.handling.engine"  # It stands in the spec. No handler is imported.
VLLM_STARTUP_S = 1800  # vLLM may download and compile before it listens.

_HOW_TO_INSTALL = {
    "llama-server": "run `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`",
    "vllm": "run `pip install vllm` in an environment of its own, and add that one's bin folder to the PATH",
}
_LLAMA_TASKS = {"embeddings": ["--embeddings"], "reranking": ["--reranking"]}
_FOR_GGUF = "It is a GGUF model, which llama.cpp serves"
_MODEL_FILES = (".gguf", ".safetensors", ".bin", ".onnx", ".pt", ".py")


def engine_for(declared: ModelSettings, path: Path | None) -> str | None:
    """The engine that it names, or that its file needs."""
    is_gguf = path and not (declared.handler or declared.model_file) and formats.GGUF.fits(path)
    return declared.engine or ("llama.cpp" if is_gguf else None)


def defaults(settings: Settings, *, is_vllm: bool) -> dict[str, Any]:
    """Fields of the spec. Each request is a call of its own, and `batch_size` of them run at once."""
    fields = {"async_batching": True, "batch_size": MAX_ASYNC_CALLS}
    slow = {"startup_timeout_s": max(settings.default_startup_timeout, VLLM_STARTUP_S)} if is_vllm else {}
    return fields | slow | {"max_batch_delay_ms": 0, "isolation": "auto", "envelope": None}


def given_command(declared: ModelSettings, settings: Settings) -> Command:
    arguments, cwd = declared.command or [], declared.cwd or Path("/")
    named = [cwd / each.rpartition("=")[2] for each in arguments[1:] if each]
    files = [path for path in named if _is_model_file(path) or os.path.isfile(path / "config.json")]
    command = Command(tuple(arguments), declared.env, cwd, tuple(files))
    name = declared.name or command.program
    if command.uses("port") == command.uses("socket"):
        raise InvalidModel(
            f"The command of {name} needs either {{port}} or {{socket}}, to know where to listen"
        )
    has_keys = settings.inference_key or settings.inference_key_file or settings.authorization == "tokens"
    in_sight = any("{key}" in argument for argument in arguments)
    if has_keys and command.uses("port") and (in_sight or not command.uses("key")):
        why = "`ps` shows them its {key}" if in_sight else "it has no {key}"
        message = "Other users of this machine can call the engine of %s directly, since %s. %s"
        log.warning(message, name, why, "Use {socket}, or give it {key} through `env`")
    return command


def written_command(engine: str, declared: ModelSettings, path: Path | None, settings: Settings) -> Command:
    """For the file or folder at `path`, or else for the hub model that the url names."""
    task, url = declared.task or "", declared.url or ""
    if engine == "vllm":
        if not (path or url.startswith(PREFIX)):
            raise InvalidModel("The engine vllm needs a saved model's folder, or hf:ORG/NAME")
        command = vllm.for_model(path or url.removeprefix(PREFIX), task, declared.config.get("hub"))
    elif path is None or not formats.GGUF.fits(path):
        raise InvalidModel("The engine llama.cpp needs a GGUF file; for anything else, write its `command`")
    elif formats.LFS_POINTER.fits(path):
        raise InvalidModel(formats.LFS_POINTER.explain(path.name))
    else:
        arguments = ["llama-server", "--model", str(path), "--alias", "{name}", "--host", "{socket}"]
        arguments += _LLAMA_TASKS.get(task, [])
        arguments += ["--device", "none"] if (declared.device or settings.device) == "cpu" else []
        command = Command(tuple(arguments), {"LLAMA_API_KEY": "{key}"}, path.parent, (path,), _FOR_GGUF)
    if found := PLACEHOLDER.search(str(path or url)):
        raise InvalidModel(f"The path of an engine's model cannot hold {found[0]}")
    log.info("The engine's command is: %s", shlex.join(command.arguments))
    return replace(command, variables=declared.env | command.variables, cwd=declared.cwd or command.cwd)


def for_vllm_archive(spec: ModelSpec) -> ModelSpec:
    """As in TorchServe, its `batchSize` limits nothing, and vLLM starts the processes for several GPUs."""
    command, gpus = vllm.for_archive(spec.yaml_config, spec.model_dir, spec.task or "")
    if gpus > 1 and not spec.ranks:
        spec = replace(spec, parallel_type="custom", parallel_level=gpus)
    return completed(replace(spec, async_batching=False), command)


def completed(spec: ModelSpec, command: Command) -> ModelSpec:
    """The spec with its command, whose program has been found. Raises InvalidModel."""
    if (task := spec.task or "text-generation") not in TASK_ROUTES:
        raise InvalidModel(f"{spec.label}: an engine's task is one of {', '.join(TASK_ROUTES)}, not {task}")
    command = replace(command, arguments=(_find_program(spec, command), *command.arguments[1:]))
    return replace(spec, handler=HANDLER, task=task, command=command, async_handler=True)


def _find_program(spec: ModelSpec, command: Command) -> str:
    """It may be beside our Python, in an environment that was never activated."""
    name = os.path.expanduser(command.arguments[0])
    path: Sequence[str] = command.variables.get("PATH", "").split(os.pathsep) + os.get_exec_path()
    folders = [*filter(os.path.isabs, path), os.path.dirname(sys.executable)]
    if found := shutil.which(command.cwd / name if "/" in name else name, path=os.pathsep.join(folders)):
        return os.fspath(found)
    problem = "is not a file that can be run" if "/" in name else "is not on the PATH"
    remedy = _HOW_TO_INSTALL.get(command.program, "")
    if " " in name:
        remedy = "no shell reads the command, so make each word an item of the list"
    message = f"Cannot serve {spec.label}: {name!r} {problem}; {remedy}".removesuffix("; ")
    raise InvalidModel(f"{message}. {command.reason}".removesuffix(". "))


def _is_model_file(path: Path) -> bool:
    """Not every file that it names, since the engine may write to some."""
    return path.suffix.lower() in _MODEL_FILES and os.path.isfile(path)
