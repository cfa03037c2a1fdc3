"""The keys of model-config.yaml that the server acts on. Any other key is the handler's."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasPath, ConfigDict, Field, PositiveInt, StrictBool, ValidationError, field_validator
from pydantic.alias_generators import to_camel

from app.archives.folders import needs_of
from app.config.settings import DEVICES, OPTIONS, ModelOptions, with_options
from app.config.validate import nearest
from workers.placement.source import Script

_AllOptions: Any = with_options(ModelOptions, toml=False)


def _yaml_key(name: str) -> str:
    return (OPTIONS[name].metadata["yaml"] if name in OPTIONS else "") or to_camel(name)


class ModelConfig(_AllOptions, ModelOptions):  # type: ignore[misc]
    """Every option of a `[[models]]` table, and those that only an archive sets."""

    model_config = ConfigDict(extra="ignore", alias_generator=_yaml_key)

    min_workers: PositiveInt | None = None
    max_workers: PositiveInt | None = None
    device: str | None = None
    use_venv: bool = False  # Only reported: requirements always get an environment of their own.
    processes: PositiveInt | None = Field(None, validation_alias=AliasPath("torchrun", "nproc-per-node"))
    torchrun: dict[Any, Any] | None = None
    # These two are for `ts`, which reads them as they are written.
    channels_last: StrictBool | None = None
    model_class: str | None = None

    @field_validator("min_workers", "max_workers", mode="before")
    @classmethod
    def _zero_is_unset(cls, value: object) -> object:
        return None if type(value) is int and value == 0 else value  # As in TorchServe.

    @field_validator("optimize", mode="before")
    @classmethod
    def _bare_off(cls, value: object) -> object:
        return "off" if value is False else value  # YAML reads an unquoted `off` as false.

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if value != "gpu" and not DEVICES.fullmatch(value):
            raise ValueError("expected cpu, gpu, auto, cuda, cuda:N or mps")
        return value

    @field_validator("warmup", "device_ids", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if type(value) in (str, int) else value

    @property
    def parallelism(self) -> int:
        return (self.processes or self.parallel_level or 1) if self.parallel_type else 0


KEYS = [field.alias or name for name, field in ModelConfig.model_fields.items() if name != "processes"]
KEYS += ["pt2", "handler", "tensorSignature"]  # Read beside the handler.
_THEIR_KEYS = {  # TorchServe has these too, and serves an archive that gets them wrong.
    *("minWorkers", "maxWorkers", "batchSize", "maxBatchDelay", "responseTimeout", "startupTimeout"),
    *("jobQueueSize", "useJobTicket", "clientTimeoutInMills", "maxRetryTimeoutInSec", "useVenv"),
    *("deviceType", "deviceIds", "parallelType", "parallelLevel", "torchrun", "pt2", "handler"),
    *("continuousBatching", "asyncCommunication", "sequenceBatching", "sequenceMaxIdleMSec"),
    *("sequenceTimeoutMSec", "maxNumSequence", "maxSequenceJobQueueSize"),
}


class Mistake(NamedTuple):
    """Something that a model asks for, and would not get."""

    text: str
    torchserve_serves: bool = True


def parse_model_config(
    document: dict[str, Any], scripts: Iterable[Path] = ()
) -> tuple[ModelConfig, list[Mistake], list[str]]:
    """The good values, the mistakes and the warnings. A key that the model's `scripts` mention is theirs."""
    values = {key: value for key, value in document.items() if key in KEYS and value is not None}
    config, problems = _validated(values)
    if config.min_workers and config.max_workers and config.max_workers < config.min_workers:
        problems["maxWorkers"] = f"expected at least minWorkers, which is {config.min_workers}"
    if not config.parallel_type and "parallelType" not in problems:
        ranks = {"parallelLevel": config.parallel_level, "torchrun": config.processes}
        problems |= {key: "it needs a parallelType" for key, count in ranks.items() if (count or 0) > 1}
    misspelt = _near_misses(document)
    code = [file for script in scripts for file in needs_of(script).scripts] if problems or misspelt else []
    words = {word for file in code for word in Script(file).words()}
    # A handler that was written for TorchServe may have a `warmup` or a `task` of its own.
    mistakes = [
        Mistake(f"{key} is {values[key]!r:.80}: {problem}", key in _THEIR_KEYS or key in words)
        for key, problem in problems.items()
    ]
    warnings = []
    for key, meant in misspelt.items():
        if key in words:
            warnings.append(f"{key!r} is left to the handler; the server's own key is {meant!r}")
        else:
            text = f"{key!r} is not a setting; write {meant!r}, or put a key of your own under 'handler'"
            mistakes.append(Mistake(text, meant in _THEIR_KEYS))
    return config, mistakes, warnings


def _near_misses(document: dict[str, Any]) -> dict[str, str]:
    """The keys that look like a misspelling of one of ours, each with ours."""
    found = {key: nearest(key, KEYS, cutoff=0.85) for key in document if key not in KEYS}
    return {key: meant for key, meant in found.items() if meant and not _is_another_word(str(key), meant)}


def _is_another_word(key: str, ours: str) -> bool:
    """Such as `optimizer` beside `optimize`, or `max_batch_size` beside `batchSize`."""
    bare = key.replace("_", "").replace("-", "").lower()
    before, found, after = bare.partition(ours.lower())
    return bool(found) and (len(before) > 1 or (bool(after) and ours.islower()))


def _validated(values: dict[str, Any]) -> tuple[ModelConfig, dict[str, str]]:
    """The good values, and what is wrong with each of the others."""
    problems: dict[str, str] = {}
    try:
        ModelConfig.model_validate(values)
    except ValidationError as error:
        for found in error.errors():
            problem = found["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
            problems[str(found["loc"][0])] = problem
    good = {key: value for key, value in values.items() if key not in problems}
    # YAML reads `yes` and `off` as booleans, which pydantic would take for 1 and 0.
    read = ModelConfig.model_validate(good).model_dump(by_alias=True)
    for key in [key for key in good if isinstance(good[key], bool) and type(read.get(key)) in (int, float)]:
        problems[key] = "expected a number"
        del good[key]
    return ModelConfig.model_validate(good), problems
