"""Turn a declared model into the spec that a pool runs. None of this needs a server.

One order holds for every option: the declaration or request, then model-config.yaml, then
`model_overrides`, then the server's settings.
"""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.archives import formats
from app.archives.folders import scripts_of
from app.archives.manifest import FILE_FIELDS, MANIFEST_PATH, Manifest, file_inside, read_model_config
from app.archives.model_config import Mistake, ModelConfig, parse_model_config
from app.config.settings import OPTIONS, ModelOptions, ModelSettings, Settings, TorchServeSettings
from app.config.state import state_dir
from app.config.validate import nearest
from app.failures.origin import describe_origin
from app.registry import limits
from app.sources import engines, requirements, vllm
from app.sources.opener import ModelFiles, NoPreview, Opener, fallback_name, legal_name
from app.sources.scratch import Scratch
from app.sources.unmet import unmet_requirements
from workers.errors import InvalidModel
from workers.spec import ModelSpec

log = logging.getLogger("relight.registry")


@dataclass(frozen=True)
class Resolved:
    spec: ModelSpec
    manifest: Manifest
    config: ModelConfig
    layers: Sequence[ModelOptions]  # The weakest first.
    warnings: list[str]
    partial: bool = False  # Only its documents were read, and `spec.model_dir` is gone.

    def worker_counts(self, default: int, autoscale_to: int = 0) -> tuple[int, int]:
        """The least and the most workers. Where two layers' bounds conflict, the stronger layer wins."""
        least, most = default, None
        for layer in self.layers:
            if layer.max_workers is not None:
                least, most = min(least, layer.max_workers), layer.max_workers
            if layer.min_workers is not None:
                least = layer.min_workers
        if most is None and least and self.spec.autoscale:
            most = min(autoscale_to, limits.MAX_WORKERS)
        most = max(least, most or 0)
        limits.check_workers(least, most)
        return least, most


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
    handler = _handler(declared, files, opener)
    scripts = scripts_of(files.folder, files.manifest.fields | {"handler": handler})
    config, mistakes, warnings = parse_model_config(document, scripts)
    if opener.partial and mistakes:
        raise NoPreview  # Only its code can tell whether a key is the handler's own.
    config = _in_server_terms(config, files.folder, settings)
    if not opener.partial:
        mistakes += _lacking(files, config, settings)
    # The torchserve command serves whatever TorchServe serves.
    lenient = isinstance(settings, TorchServeSettings)
    if fatal := [each.text for each in mistakes if not (lenient and each.torchserve_serves)]:
        raise InvalidModel(f"Cannot serve {name}/{version}: {'; '.join(fatal)}")
    warnings += [f"served as TorchServe would, although {mistake.text}" for mistake in mistakes]
    overrides = settings.model_overrides.get(name, {}).get(version, ModelOptions())
    if not opener.at_startup:  # As in TorchServe, where scripts register with 0 workers and scale later.
        overrides = overrides.model_copy(update={"min_workers": None, "max_workers": None})
        if (named := settings.model_overrides.get(name)) and version not in named:
            warnings.append(f"the settings for its version {', '.join(named)} do not apply to {version}")
    layers = [overrides, config, declared]
    if is_vllm_archive := not files.command and vllm.is_its_handler(handler, files.folder):
        files = dataclasses.replace(files, defaults=engines.defaults(settings, is_vllm=True))

    fields = _server_fields(settings)
    fields["weights_dir"] = None if opener.partial else opener.scratch.new_name(opener.cleanup)
    spec = ModelSpec(
        name=name,
        version=version,
        model_dir=files.folder,
        handler=handler,
        manifest=files.manifest.document,
        yaml_config=document,
        engines_dir=_engines_dir(opener),
        origin=describe_origin(declared, name, version, settings, opener.copy.path if opener.copy else None),
        **fields | files.defaults | _option_fields(layers),
    )
    if (task := files.defaults.get("task")) and spec.task != task:
        raise InvalidModel(f"Cannot serve {spec.label}: task is {spec.task}, but the hub model's is {task}")
    if is_vllm_archive:
        spec = engines.for_vllm_archive(spec)
    elif files.command:
        spec = engines.completed(spec, files.command)
    spec = _with_copies(spec, opener.scratch)
    limits.check_spec(spec)
    for warning in () if opener.partial else warnings:  # Opening it will give them.
        log.warning("%s: %s", spec.label, warning)
    return Resolved(spec, files.manifest, config, layers, warnings, opener.partial)


def unmatched_overrides(settings: Settings, served: Mapping[str, Collection[str]]) -> list[str]:
    """A warning for each per-model setting that fits none of these names and versions."""
    warnings = []
    for name, versions in settings.model_overrides.items():
        if name in served:
            hint = f"{name} has version {', '.join(served[name])}"
        elif meant := nearest(name, served, cutoff=0.7):
            hint = f"did you mean {meant}?"
        else:
            hint = "they apply if it is registered later"
        warnings += [
            f"The settings for model {name!r} version {version!r} match no model; {hint}"
            for version in versions
            if version not in served.get(name, ())
        ]
    return warnings


def with_requirements(model: Resolved, opener: Opener) -> Resolved:
    """Install the model's own packages, where it has any and the server allows it."""
    settings, spec = opener.settings, model.spec
    if not (model.manifest.requirements_file and settings.install_py_dep_per_model):
        return model
    cache = state_dir(settings) / "environments"
    with contextlib.suppress(OSError):
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        cache.mkdir(exist_ok=True)
    if not os.access(cache, os.W_OK):
        cache = opener.scratch.path / "environments"
    install = functools.partial(
        requirements.install,
        file_inside(spec.model_dir, model.manifest.requirements_file),
        spec.model_dir,
        cache,
        timeout_s=settings.install_timeout,
        hidden_env=spec.hidden_env,
    )

    def restore(_thorough: bool) -> bool:
        if vanished := not all(folder.exists() for folder in site_dirs):
            if cache.is_relative_to(opener.scratch.path):
                opener.scratch.ensure(cache)
            install()
        return vanished

    site_dirs = install(checkpoint=opener.checkpoint)
    opener.on_restore(restore)
    return dataclasses.replace(model, spec=dataclasses.replace(spec, site_dirs=site_dirs))


def _with_copies(spec: ModelSpec, scratch: Scratch) -> ModelSpec:
    """Each worker reads these files as it loads, which may be long after the originals have gone."""
    try:
        return dataclasses.replace(
            spec,
            metrics_config=spec.metrics_config and scratch.copy_of(spec.metrics_config),
            warmup=tuple(f if f.is_relative_to(spec.model_dir) else scratch.copy_of(f) for f in spec.warmup),
        )
    except OSError as error:
        raise InvalidModel(f"{spec.label}: cannot read {error.filename}: {error.strerror}") from None


def _handler(declared: ModelSettings, files: ModelFiles, opener: Opener) -> str:
    default = opener.settings.default_service_handler
    if handler := files.handler or declared.handler or files.manifest.handler or default:
        return handler
    name = fallback_name(declared)
    if not files.manifest.document and opener.partial:
        raise NoPreview  # Only its other files can tell what it is.
    if not files.manifest.document and (other := formats.explain(files.folder, name)):
        raise InvalidModel(other)
    lack = "Its manifest names no handler" if files.manifest.document else f"It has no {MANIFEST_PATH}"
    raise InvalidModel(
        f"Cannot tell how to run {name!r}. {lack}; "
        "pack it with one, give a handler, or set default_service_handler"
    )


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = base | over
    for key in base.keys() & over.keys():
        if isinstance(base[key], dict) and isinstance(over[key], dict):
            merged[key] = _merged(base[key], over[key])
    return merged


def _lacking(files: ModelFiles, config: ModelConfig, settings: Settings) -> list[Mistake]:
    """The files and packages that the model names, and would have to do without."""
    folder, listing = files.folder, files.manifest.requirements_file
    missing = files.manifest.missing_files(folder)
    mistakes = [
        Mistake(f"the manifest's {field} is {name!r}, which the model lacks")
        for field, name in missing.items()
    ]
    weights = str(files.manifest.fields.get("serializedFile") or "")
    if formats.LFS_POINTER.fits(folder / weights):
        mistakes.append(Mistake(formats.LFS_POINTER.explain(weights)))
    mistakes += [
        Mistake(f"the manifest's {key!r} is not a field; write {meant!r}")
        for key in files.manifest.fields
        if key not in FILE_FIELDS and (meant := nearest(key, FILE_FIELDS, cutoff=0.9))
    ]
    mistakes += [
        Mistake(f"warmup names {sample.name!r}, which the model lacks", torchserve_serves=False)
        for sample in config.warmup or ()
        if not os.path.isfile(sample)
    ]
    must_be_met = listing and "requirementsFile" not in missing and not settings.install_py_dep_per_model
    if must_be_met and (unmet := unmet_requirements(listing, folder)):
        remedy = "pass --install-requirements or set install_py_dep_per_model to install them for this model"
        mistakes.append(Mistake(f"{listing} asks for {', '.join(unmet)}; {remedy}"))
    return mistakes


def _in_server_terms(config: ModelConfig, folder: Path, settings: Settings) -> ModelConfig:
    changes: dict[str, Any] = {"parallel_level": config.parallelism}
    if config.device == "gpu":  # As in TorchServe, this means the CPU where there is no GPU.
        changes["device"] = "auto" if settings.device == "cpu" else settings.device
    if config.warmup:
        changes["warmup"] = [file_inside(folder, str(name)) for name in config.warmup]
    return config.model_copy(update=changes)


def _engines_dir(opener: Opener) -> Path | None:
    """Where the state folder cannot be written, the cache lasts as long as the server."""
    if opener.partial:
        return None
    folder = state_dir(opener.settings).absolute() / "engines"
    nearest_existing = next(filter(os.path.exists, (folder, *folder.parents)))
    return folder if os.access(nearest_existing, os.W_OK) else opener.scratch.path / "engines"


def _server_fields(settings: Settings) -> dict[str, Any]:
    headers = settings.sequence_id_header, settings.sequence_start_header, settings.sequence_end_header
    fields = dataclasses.fields(ModelSpec)
    given = {field.name: getattr(settings, key) for field in fields if (key := field.metadata.get("server"))}
    return given | {"sequence_headers": headers}


def _option_fields(layers: Sequence[ModelOptions]) -> dict[str, Any]:
    return {
        field.name: tuple(value) if isinstance(value, list) else value
        for layer in layers
        for name, value in vars(layer).items()
        if value is not None and (field := OPTIONS.get(name))
    }
