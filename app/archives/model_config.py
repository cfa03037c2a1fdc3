"""The keys of model-config.yaml that the server acts on. Any other key is the handler's."""

from typing import Any

from pydantic import AliasPath, ConfigDict, Field, PositiveInt, ValidationError, field_validator
from pydantic.alias_generators import to_camel

from app.config.options import OPTIONS, with_options
from app.config.settings import DEVICES, ModelOptions
from app.config.validate import nearest

_AllOptions: Any = with_options(ModelOptions, toml=False)


def _yaml_key(name: str) -> str:
    return (OPTIONS[name].metadata["yaml"] if name in OPTIONS else "") or to_camel(name)


class ModelConfig(_AllOptions, ModelOptions):  # type: ignore[misc]
    """Every option of a `[[models]]` table, and those that only an archive sets."""

    model_config = ConfigDict(extra="ignore", alias_generator=_yaml_key)

    min_workers: PositiveInt | None = None  # To TorchServe, 0 here means unset.
    max_workers: PositiveInt | None = None
    device: str | None = None
    use_venv: bool = False  # Only reported: requirements always get an environment of their own.
    processes: PositiveInt | None = Field(None, validation_alias=AliasPath("torchrun", "nproc-per-node"))

    @field_validator("device", "parallel_type", "isolation", "envelope", "optimize", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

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
KEYS += ["torchrun", "pt2", "handler", "channelsLast", "modelClass"]  # All but the first are for `ts`.


def parse_model_config(document: dict[str, Any]) -> tuple[ModelConfig, list[str]]:
    """Return the options, and a warning for each key that will not do what its author meant.

    A bad value is left out rather than refused, since TorchServe serves such archives.
    """
    values = {key: value for key, value in document.items() if key in KEYS and value is not None}
    warnings = [
        f"{key!r} has no effect on the server; did you mean {meant!r}?"
        for key in document
        if key not in KEYS and (meant := nearest(key, KEYS, cutoff=0.85))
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
