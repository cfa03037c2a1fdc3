"""Turn a declared model into the spec that a pool runs. None of this needs a server.

One order holds for every option: the declaration or request, then model-config.yaml, then
`model_overrides`, then the server's settings.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.archives.manifest import MANIFEST_PATH, Manifest, file_inside, read_model_config
from app.archives.model_config import ModelConfig, parse_model_config
from app.config.settings import ModelOptions, ModelSettings, Settings
from app.config.state import state_dir
from app.registry import limits
from app.sources import requirements
from app.sources.opener import ModelFiles, Opener, fallback_name, legal_name
from app.sources.scratch import Scratch
from workers.errors import InvalidModel
from workers.spec import ModelSpec

log = logging.getLogger("relight.registry")

_SPEC_NAMES = {  # Where a spec's field is not named like its option.
    "job_queue_size": "queue_size",
    "response_timeout": "response_timeout_s",
    "startup_timeout": "startup_timeout_s",
}


@dataclass(frozen=True, kw_only=True)
class Resolved:
    spec: ModelSpec
    manifest: Manifest
    config: ModelConfig
    layers: Sequence[ModelOptions]  # The weakest first.
    warnings: list[str]

    def worker_counts(self, default: int) -> tuple[int, int]:
        """The least and the most workers. A stronger layer's bound moves a weaker one's out of its way."""
        least, most = default, None
        for layer in self.layers:
            if layer.max_workers is not None:
                least, most = min(least, layer.max_workers), layer.max_workers
            if layer.min_workers is not None:
                least = layer.min_workers
        most = max(least, most or 0)
        limits.check_workers(least, most)
        return least, most


@contextlib.contextmanager
def resolved(declared: ModelSettings, settings: Settings) -> Iterator[Resolved]:
    """A model ready to load, for as long as the block lasts. It blocks, and raises ServingError."""
    with contextlib.closing(Scratch()) as scratch:
        opener = Opener(settings=settings, scratch=scratch, at_startup=True)
        try:
            yield with_requirements(resolve(declared, opener), opener)
        finally:
            opener.close(for_good=False)


def resolve(declared: ModelSettings, opener: Opener) -> Resolved:
    """Open the model's files and settle its options."""
    settings = opener.settings
    files = opener.open(declared)
    name = declared.name or files.manifest.name or legal_name(fallback_name(declared))
    version = declared.version or files.manifest.version or "1.0"
    limits.check_name(name)
    limits.check_version(version)
    if declared.min_workers is not None and declared.max_workers is not None:
        limits.check_workers(declared.min_workers, declared.max_workers)

    document = _merged(read_model_config(files.folder, files.manifest), declared.config)
    config, warnings = parse_model_config(document)
    config = _in_server_terms(config, files.folder, settings, warnings)
    overrides = settings.model_overrides.get(name, {}).get(version, ModelOptions())
    if not opener.at_startup:  # As in TorchServe, where scripts register with 0 workers and scale later.
        overrides = overrides.model_copy(update={"min_workers": None, "max_workers": None})
    layers = [overrides, config, declared]

    spec = ModelSpec(
        name=name,
        version=version,
        model_dir=files.folder,
        handler=_handler(declared, files, settings),
        manifest=files.manifest.document,
        yaml_config=document,
        **_server_fields(settings) | _option_fields(layers) | _archive_fields(config),
    )
    limits.check_spec(spec)
    if files.manifest.requirements_file and not settings.install_py_dep_per_model:
        warnings.append(
            f"{files.manifest.requirements_file!r} is not installed: install_py_dep_per_model is off"
        )
    for warning in warnings:
        log.warning("%s: %s", spec.label, warning)
    return Resolved(spec=spec, manifest=files.manifest, config=config, layers=layers, warnings=warnings)


def with_requirements(model: Resolved, opener: Opener) -> Resolved:
    """Install the model's own packages, where it has any and the server allows it."""
    settings, spec = opener.settings, model.spec
    if not (model.manifest.requirements_file and settings.install_py_dep_per_model):
        return model
    cache = state_dir(settings) / "environments"
    with contextlib.suppress(OSError):
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        cache.mkdir(exist_ok=True)
    site_dirs = requirements.install(
        file_inside(spec.model_dir, model.manifest.requirements_file),
        spec.model_dir,
        cache if os.access(cache, os.W_OK) else opener.scratch.path / "environments",
        timeout_s=settings.install_timeout,
        hidden_env=spec.hidden_env,
        checkpoint=opener.checkpoint,
    )
    return dataclasses.replace(model, spec=dataclasses.replace(spec, site_dirs=site_dirs))


def _handler(declared: ModelSettings, files: ModelFiles, settings: Settings) -> str:
    handler = files.handler or declared.handler or files.manifest.handler or settings.default_service_handler
    if not handler:
        lack = "Its manifest names no handler" if files.manifest.document else f"It has no {MANIFEST_PATH}"
        raise InvalidModel(
            f"Cannot tell how to run {fallback_name(declared)!r}. {lack}; "
            "pack it with one, give a handler, or set default_service_handler"
        )
    return handler


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = base | over
    for key in base.keys() & over.keys():
        if isinstance(base[key], dict) and isinstance(over[key], dict):
            merged[key] = _merged(base[key], over[key])
    return merged


def _in_server_terms(
    config: ModelConfig, folder: Path, settings: Settings, warnings: list[str]
) -> ModelConfig:
    changes: dict[str, Any] = {}
    if config.device == "gpu":  # To TorchServe this is a wish: without a GPU it means the CPU.
        changes["device"] = "auto" if settings.device == "cpu" else settings.device
    if config.warmup:
        samples = [file_inside(folder, str(name)) for name in config.warmup]
        missing = [path.name for path in samples if not os.path.isfile(path)]
        changes["warmup"] = None if missing else samples
        warnings += [f"warmup is ignored: the model has no file {name!r}" for name in missing]
    return config.model_copy(update=changes)


def _server_fields(settings: Settings) -> dict[str, Any]:
    return {
        "queue_size": settings.job_queue_size,
        "response_timeout_s": settings.default_response_timeout,
        "startup_timeout_s": settings.default_startup_timeout,
        "isolation": settings.isolation,
        "device": settings.device,
        "hidden_env": settings.blacklist_env_vars,
        "metrics_config": settings.metrics_config,
        "envelope": settings.service_envelope,
        "decode_input": settings.decode_input_request,
        "max_response_size": settings.max_response_size,
        "limit_max_image_pixels": settings.limit_max_image_pixels,
        "sequence_headers": (
            settings.sequence_id_header,
            settings.sequence_start_header,
            settings.sequence_end_header,
        ),
    }


def _option_fields(layers: Sequence[ModelOptions]) -> dict[str, Any]:
    names = ModelOptions.model_fields.keys() - {"min_workers", "max_workers"}
    return {
        _SPEC_NAMES.get(name, name): tuple(value) if isinstance(value, list) else value
        for layer in layers
        for name in names
        if (value := getattr(layer, name)) is not None
    }


def _archive_fields(config: ModelConfig) -> dict[str, Any]:
    return {
        "max_retry_timeout_s": config.max_retry_timeout_s,
        "refuse_when_busy": config.use_job_ticket,
        "continuous_batching": config.continuous_batching,
        "async_handler": config.async_communication,
        "sequence_batching": config.sequence_batching,
        "sequence_max_idle_ms": config.sequence_max_idle_ms,
        "sequence_timeout_ms": config.sequence_timeout_ms,
        "max_sequences": config.max_num_sequence,
        "max_sequence_queue_size": config.max_sequence_job_queue_size,
        "parallel_type": config.parallel_type,
        "parallel_level": config.parallelism,
    }
