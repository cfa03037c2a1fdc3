"""The keys of model-config.yaml that the server acts on. Any other key is the handler's."""

import difflib
import re
from typing import Any, Literal

from pydantic import (
    AliasPath,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)
from pydantic.alias_generators import to_camel

from app.config.settings import DEVICES, ModelOptions

_SPELLINGS = {  # Where a key is not just its option's name in camelCase.
    "max_batch_delay_ms": "maxBatchDelay",
    "client_timeout_ms": "clientTimeoutInMills",
    "device": "deviceType",
    "max_retry_timeout_s": "maxRetryTimeoutInSec",
    "sequence_max_idle_ms": "sequenceMaxIdleMSec",
    "sequence_timeout_ms": "sequenceTimeoutMSec",
}


class ModelConfig(ModelOptions):
    """Every option of a `[[models]]` table, and those that only an archive sets."""

    model_config = ConfigDict(
        extra="ignore", allow_inf_nan=False, alias_generator=lambda name: _SPELLINGS.get(name, to_camel(name))
    )

    min_workers: PositiveInt | None = None  # To TorchServe, 0 here means unset.
    max_workers: PositiveInt | None = None
    device: str | None = None
    max_retry_timeout_s: PositiveFloat = 300
    use_job_ticket: bool = False
    use_venv: bool = False  # Only reported: requirements always get an environment of their own.
    continuous_batching: bool = False
    async_communication: bool = False
    sequence_batching: bool = False
    sequence_max_idle_ms: NonNegativeFloat = 0
    sequence_timeout_ms: NonNegativeFloat = 0
    max_num_sequence: PositiveInt = 1
    max_sequence_job_queue_size: PositiveInt = 1
    parallel_type: Literal["", "pp", "tp", "pptp", "custom"] = ""
    parallel_level: NonNegativeInt = 0
    processes: PositiveInt | None = Field(None, validation_alias=AliasPath("torchrun", "nproc-per-node"))

    @field_validator("device", "parallel_type", "isolation", "envelope", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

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
KEYS += ["torchrun", "pt2", "handler", "channelsLast", "modelClass"]  # All but the first are for `ts`.


def parse_model_config(document: dict[str, Any]) -> tuple[ModelConfig, list[str]]:
    """Return the options, and a warning for each key that will not do what its author meant.

    A bad value is left out rather than refused, since TorchServe serves such archives.
    """
    values = {key: value for key, value in document.items() if key in KEYS and value is not None}
    warnings = [
        f"{key!r} has no effect on the server; did you mean {meant!r}?"
        for key in document
        if key not in KEYS and (meant := _resembles(str(key)))
    ]
    try:
        config = ModelConfig.model_validate(values)
    except ValidationError as error:
        for key, problem in {str(found["loc"][0]): found["msg"] for found in error.errors()}.items():
            problem = (problem[0].lower() + problem[1:]).removeprefix("value error, ")
            warnings.append(f"{key} is ignored: {problem}, not {values.pop(key)!r:.80}")
        config = ModelConfig.model_validate(values)
    if config.min_workers and config.max_workers and config.max_workers < config.min_workers:
        warnings.append("maxWorkers is ignored: it is below minWorkers")
    return config, warnings


def _resembles(key: str) -> str | None:
    known = {name.lower(): name for name in KEYS}
    close = difflib.get_close_matches(re.sub(r"[\W_]", "", key[:100]).lower(), known, n=1, cutoff=0.85)
    return known[close[0]] if close else None
