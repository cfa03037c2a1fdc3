"""vLLM's command line, for a model or for an archive with TorchServe's `vllm_handler`."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from workers.errors import InvalidModel
from workers.spec import PLACEHOLDER, Command

_HANDLERS = ("vllm_handler", "ts.torch_handler.vllm_handler")
# With PYTHONSAFEPATH, the Python programs that vLLM starts import nothing from their working directory.
_VARIABLES = {"VLLM_API_KEY": "{key}", "PYTHONSAFEPATH": "1"}
# The keys of `vllm_engine_config` that are passed on. Among vLLM's others are some that name code to run.
_OPTIONS = {
    *("block_size", "code_revision", "config_format", "cpu_offload_gb", "disable_custom_all_reduce"),
    *("disable_log_stats", "disable_sliding_window", "download_dir", "dtype", "enable_chunked_prefill"),
    *("enable_expert_parallel", "enable_lora", "enable_prefix_caching", "enforce_eager"),
    *("fully_sharded_loras", "generation_config", "gpu_memory_utilization", "kv_cache_dtype"),
    *("limit_mm_per_prompt", "load_format", "lora_dtype", "max_cpu_loras", "max_logprobs", "max_lora_rank"),
    *("max_loras", "max_model_len", "max_num_batched_tokens", "max_num_seqs"),
    *("max_parallel_loading_workers", "num_gpu_blocks_override", "pipeline_parallel_size", "quantization"),
    *("revision", "scheduling_policy", "seed", "skip_tokenizer_init", "swap_space", "tensor_parallel_size"),
    *("tokenizer", "tokenizer_mode", "tokenizer_revision"),
}
# vLLM does these anyway, and has no flag for some of them.
_DEFAULTS = {"trust_remote_code": False, "disable_log_requests": True, "disable_log_stats": False}
_OWN_COMMAND = "give vLLM a `command` in config.toml instead"


def for_model(model: Path | str, task: str, hub: Any) -> Command:
    """`model` is a path, or ORG/NAME[@REVISION] on the hub. `hub` is the table config.hub."""
    table = dict(hub) if isinstance(hub, dict) else {}
    options = ["--trust-remote-code"] if table.pop("trust_remote_code", False) is True else []
    if table:
        raise InvalidModel(f"config.hub.{next(iter(table))} does not go with the engine vllm; {_OWN_COMMAND}")
    if isinstance(model, Path):
        return _command(str(model), [], options, task, model if model.is_dir() else model.parent)
    name, _, revision = model.partition("@")
    options += [f"--revision={revision}"] if revision else []
    return _command(name, [name], options, task, Path("/"))


def is_its_handler(handler: str, folder: Path) -> bool:
    """An archive's own file of that name is a handler like any other."""
    name = PurePath(handler.partition(":")[0]).name.removesuffix(".py")
    return name in _HANDLERS and not os.path.exists(folder / f"{name}.py")


def for_archive(document: dict[str, Any], folder: Path, task: str) -> tuple[Command, int]:
    """The command for its model-config.yaml, and the number of GPUs that a worker needs."""
    handler = _table(document, "handler")
    config = {key: each for key, each in _table(handler, "vllm_engine_config").items() if each is not None}
    if not (model := config.pop("model", None) or handler.get("model_path")):
        raise InvalidModel("vllm_handler needs handler.model_path, or a model in handler.vllm_engine_config")
    names = config.pop("served_model_name", None) or model
    options = [flag for key, value in config.items() for flag in _flags(key, value)]
    if template := handler.get("chat_template"):
        options.append(f"--chat-template={_text(template)}")
    if adapters := _table(handler, "adapters"):
        options += ["--lora-modules", *_words(f"{name}={path}" for name, path in adapters.items())]
    sizes = [config.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline")]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise InvalidModel("tensor_parallel_size and pipeline_parallel_size take a whole number above 0")
    inside = folder / _text(model)
    model = str(inside) if os.path.exists(inside) else _text(model)
    names = _words(names if isinstance(names, list) else [names])
    return _command(model, names, options, task, folder), sizes[0] * sizes[1]


def _command(model: str, names: list[str], options: list[str], task: str, cwd: Path) -> Command:
    """vLLM refuses a request for a model that it does not know, so it is told each of this one's names."""
    arguments = ["vllm", "serve", *_words([model]), "--uds", "{socket}", "--disable-uvicorn-access-log"]
    arguments += ["--served-model-name", "{name}", *names, *options]
    arguments += ["--runner", "pooling"] if task in ("embeddings", "reranking") else []
    return Command(tuple(arguments), _VARIABLES, cwd, (Path(model),) if os.path.isabs(model) else ())


def _flags(key: Any, value: Any) -> Iterator[str]:
    """A value is joined to its flag, so that it cannot pass for another flag."""
    if key in _DEFAULTS and value is _DEFAULTS[key]:
        return
    if key not in _OPTIONS:
        raise InvalidModel(
            f"vllm_engine_config has {key!r:.80}, which an archive may not set; {_OWN_COMMAND}"
        )
    name = key.replace("_", "-")
    if isinstance(value, bool):
        yield f"--{name}" if value else f"--no-{name}"
    else:
        yield f"--{name}={_text(json.dumps(value, default=str) if isinstance(value, dict) else value)}"


def _words(values: Iterable[Any]) -> list[str]:
    """Values that stand alone on the command line."""
    words = list(map(_text, values))
    if flag := next((word for word in words if word.startswith("-")), None):
        raise InvalidModel(f"vLLM would take {flag!r:.80} for a flag")
    return words


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float) or "\0" in str(value) or PLACEHOLDER.search(str(value)):
        raise InvalidModel(
            f"vLLM cannot be given {value!r:.80}: expected a number, or text with no placeholder"
        )
    return str(value)


def _table(holder: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := holder.get(key) or {}, dict):
        raise InvalidModel(f"For vllm_handler, {key} in model-config.yaml must be a mapping")
    return table
