"""Every setting, with its default. TOML, the environment and TorchServe's files are readers for this."""

import re
import shlex
import sys
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    StringConstraints,
    TypeAdapter,
    create_model,
    field_validator,
)

from app.config.address import Address
from app.config.split import Split, TrafficChoice
from workers.spec import Envelope, Isolation, ModelSpec, Optimize, StartMethod

# For a server that lives for one test or one replay. It would end before a model was converted for an engine.
THROWAWAY = {"serve_example": False, "snapshots": False, "engine_cache_size": 0}

# These are never shown or written down. Each may come from a file, which the setting `NAME_file` gives.
SECRETS = ("inference_key", "management_key", "api_key", "webhook_key", "job_database")
DEVICES = re.compile(r"auto|cpu|mps|cuda(:\d+)?")
MAX_PROCESSES = 64
# The spec's fields, by the names that users know them by.
OPTIONS = {each.metadata["name"] or each.name: each for each in fields(ModelSpec) if "name" in each.metadata}
ELASTIC_OPTIONS = ("lazy", "idle_timeout", "autoscale", "scale_down_after")  # A running model takes them.
ENGINE_SETTINGS = ("command", "engine", "env", "cwd")  # Only the configuration may give a model these.
# The settings whose value is one of a few words.
_CHOICES = (
    *("authorization", "device", "engine", "envelope", "isolation", "log_format", "log_level"),
    *("optimize", "parallel_type", "service_envelope", "start_method"),
)


class SettingsError(Exception):
    """The configuration cannot be used. The message names the setting, where it came from and the remedy."""


def install_command(extra: str) -> str:
    """The remedy for a setting that needs an optional part. A bare `pip` may be another environment's."""
    return f"{shlex.quote(sys.executable)} -m pip install 'relight[{extra}]'"


def _device(text: str) -> str:
    if not DEVICES.fullmatch(text):
        raise ValueError("expected auto, cpu, cuda, cuda:N or mps")
    return text


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _names(text: str) -> str:
    """No variable's name has a comma, so a list would hide nothing unless it became alternatives."""
    return _regex(re.sub(r"\s*,\s*(?![^{\[]*[}\]])", "|", text))


def _host(text: str) -> str:
    if not re.fullmatch(r"(\*|(\*\.)?[\w.-]+|\[[\w:.]+\])(:\d+)?", text, re.ASCII):
        raise ValueError("expected a name such as models.example.com, *.example.com or *")
    return text


def _header_value(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("an HTTP header takes one line of ASCII")
    return text


def _host_and_port(text: str) -> str:
    if "/" in text or not re.search(r":\d+$", text):
        raise ValueError("expected host:port")
    Address.parse(text)
    return text


def _budget(size: object) -> int:
    try:
        count = int(TypeAdapter(ByteSize).validate_python(size))
    except (ValueError, OverflowError):
        count = -1
    if count and count < 10**6:  # Such as 8, from someone who meant gigabytes.
        raise ValueError('expected a size of at least 1MB with its unit, such as "8GB" or "512MiB", or 0')
    return count


Engine = Literal["llama.cpp", "vllm"]
Budget = Annotated[int, BeforeValidator(_budget)]  # In bytes; 0 is no limit.
Device = Annotated[str, AfterValidator(_device)]
Regex = Annotated[str, AfterValidator(_regex)]
HeaderValue = Annotated[str, AfterValidator(_header_value)]
HttpAddress = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False, pattern=r"^[^\x00]*$")]
GrpcAddress = Annotated[str, AfterValidator(_host_and_port)]


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), allow_inf_nan=False, str_strip_whitespace=True
    )

    @field_validator(*_CHOICES, mode="before", check_fields=False)
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value


def with_options(base: type[BaseModel], *, toml: bool) -> Any:
    """Extend `base` with the options of a `[[models]]` table, or with those that only an archive sets."""
    added: dict[str, Any] = {
        name: (_limited(field.type, field.metadata["limits"]) | None, None)
        for name, field in OPTIONS.items()
        if field.metadata["toml"] == toml
    }
    return create_model("Options", __base__=base, **added)


def _limited(kind: Any, limits: dict[str, Any]) -> Any:
    if get_origin(kind) is tuple:
        return list[_limited(get_args(kind)[0], limits)]  # type: ignore[misc]
    return Annotated[kind, Field(**limits)]


_SpecOptions: Any = with_options(_Section, toml=True)


class ModelOptions(_SpecOptions, _Section):  # type: ignore[misc]
    """How one model is served. None leaves the choice to its model-config.yaml, then to the server."""

    min_workers: NonNegativeInt | None = None
    max_workers: NonNegativeInt | None = None
    device: Device | None = None


class ModelSettings(ModelOptions):
    """One model to serve: a `[[models]]` table, a snapshot's entry, or a registration."""

    url: str | None = None  # An archive or a folder. Without it, `handler` is a file or a built-in.
    name: str | None = None
    version: str | None = None
    default_version: bool = False
    handler: str | None = None
    weights: Path | None = None
    model_file: Path | None = None
    config: dict[str, Any] = {}  # Merged over model-config.yaml, for the handler to read.
    command: Annotated[list[Verbatim], Field(min_length=1)] | None = (
        None  # It starts another engine's server.
    )
    engine: Engine | None = None  # We write the command that serves the url with this one.
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Verbatim] = {}  # Variables for the engine.
    cwd: Path | None = None  # The engine's working directory.

    @property
    def engine_settings(self) -> list[str]:
        return [name for name in ENGINE_SETTINGS if getattr(self, name)]


class Settings(_Section):
    """The defaults are those of `uvicorn app.main:app`; the `torchserve` command brings its own."""

    # Models
    model_store: Path | None = None
    load_models: list[str] | None = None  # `[name=]url` or `all`. None is all, unless `models` has any.
    models: list[ModelSettings] = []
    model_overrides: dict[str, dict[str, ModelOptions]] = {}  # By name and version; loads nothing.
    traffic: dict[str, Split] = {}  # By name.
    serve_example: bool = True  # When no store and no model is configured.
    workflow_store: Path | None = None
    load_workflows: list[str] = []
    reload: bool = False

    # Defaults for every model
    default_workers_per_model: PositiveInt | None = None
    default_response_timeout: PositiveFloat = 120
    default_startup_timeout: PositiveFloat = 120
    default_service_handler: str | None = None
    job_queue_size: PositiveInt = 100
    isolation: Isolation = "auto"
    device: Device = "auto"
    optimize: Optimize = "exact"
    service_envelope: Envelope | None = None
    decode_input_request: bool = True
    limit_max_image_pixels: bool = True
    install_py_dep_per_model: bool = False
    blacklist_env_vars: Annotated[str, AfterValidator(_names)] = ""
    sequence_id_header: HeaderValue = "ts_request_sequence_id"
    sequence_start_header: HeaderValue = "ts_request_sequence_start"
    sequence_end_header: HeaderValue = "ts_request_sequence_end"
    lazy: bool = False
    idle_timeout: NonNegativeFloat = 0
    autoscale: bool = False
    scale_down_after: PositiveFloat = 60
    keep_failed_requests: bool | None = None  # None is on under `reload`, and otherwise off.

    # Workers
    model_memory: Budget = 0
    gpu_memory: Budget = 0  # For each device.
    engine_cache_size: Budget = 10 * 10**9  # With 0, no model is converted for a compiled engine.
    processes: Annotated[int, Field(ge=1, le=MAX_PROCESSES)] = 1  # Server processes that act as one.
    number_of_gpu: NonNegativeInt | None = None
    max_stuck_threads: PositiveInt = 3
    start_method: StartMethod = "auto"
    initial_worker_port: PositiveInt = 9000  # Only the first worker's id: workers open no port.
    unregister_model_timeout: PositiveFloat = 120
    shutdown_timeout: NonNegativeFloat = 25

    # Listeners. An address is http://host:port, https://host:port or unix:/path.
    inference_address: HttpAddress = "http://127.0.0.1:8000"  # For our own commands; uvicorn binds its own.
    management_address: HttpAddress | None = None  # None shares the inference listener.
    metrics_address: HttpAddress | None = None
    grpc_inference_address: GrpcAddress | None = None  # host:port. None is off.
    grpc_management_address: GrpcAddress | None = None
    grpc_max_connection_age_ms: dict[Literal["inference", "management"], PositiveInt] = {}
    grpc_max_connection_age_grace_ms: dict[Literal["inference", "management"], PositiveInt] = {}
    enable_grpc_ssl: bool = False
    private_key_file: Path | None = None
    certificate_file: Path | None = None
    cors_allowed_origin: HeaderValue = ""
    cors_allowed_methods: HeaderValue = ""
    cors_allowed_headers: HeaderValue = ""

    # Access
    authorization: Literal["keys", "tokens", "off"] = "keys"  # Tokens are TorchServe's expiring keys.
    inference_key: SecretStr | None = None
    management_key: SecretStr | None = None
    api_key: SecretStr | None = None  # Renews tokens.
    inference_key_file: Path | None = None
    management_key_file: Path | None = None
    api_key_file: Path | None = None
    token_file: Path | None = None  # None is key_file.json in the state folder.
    token_expiration_min: Annotated[PositiveFloat, Field(le=100 * 365 * 24 * 60)] = 60
    enable_model_api: bool = True
    api_initial_workers: NonNegativeInt | None = None  # For a registration that names no number.
    allowed_hosts: list[Annotated[str, AfterValidator(_host)]] = []  # Besides localhost and IP addresses.
    allowed_urls: list[Regex] = []
    allow_absolute_paths: bool = False  # The API may register a folder outside the store.

    # Limits
    max_request_size: PositiveInt = 6_553_500
    max_response_size: PositiveInt = 256 * 2**20
    upload_timeout: PositiveFloat = 60  # For a whole request body.
    max_archive_size: PositiveInt = 64 * 2**30  # As downloaded, and as unpacked.
    max_archive_entries: PositiveInt = 100_000
    download_timeout: PositiveFloat = 1800
    install_timeout: PositiveFloat = 1800

    # Jobs
    job_database: SecretStr | None = None  # PostgreSQL's URL. None is SQLite in the state folder.
    job_database_file: Path | None = None
    max_jobs: NonNegativeInt = 1_000_000  # Those that have ended count too. With 0, none is taken.
    max_job_storage: PositiveInt = 10 * 2**30
    job_timeout: PositiveFloat = 7 * 86_400  # From a job's submission to its end.
    job_retention: PositiveFloat = 7 * 86_400  # From its end to its removal.
    job_takeover_after: Annotated[float, Field(ge=2)] = 15  # For a replica that has fallen silent.
    webhook_urls: list[str] = []  # A job's webhook may go to these addresses, and to the paths below them.
    webhook_key: SecretStr | None = None
    webhook_key_file: Path | None = None

    # Metrics and logs
    enable_metrics_api: bool = True
    metrics_config: Path | None = None
    model_metrics_auto_detect: bool = True
    disable_system_metrics: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    access_log: bool = False  # A line for each request.

    # State
    state_dir: Path | None = None  # None is a folder for this deployment under the user's state folder.
    snapshots: bool = True
    max_failed_request_storage: PositiveInt = 2**28
    failed_request_retention: Annotated[float, Field(ge=1)] = 7 * 86_400

    @property
    def keeps_failed_requests(self) -> bool:
        return self.reload if self.keep_failed_requests is None else self.keep_failed_requests


class WorkflowSettings(_Section):
    """One workflow to serve: a registration, or a snapshot's entry."""

    name: str = ""  # Empty is the manifest's.
    url: str
    response_timeout: PositiveFloat | None = None  # For each of its nodes.
    startup_timeout: PositiveFloat | None = None


class DefaultChoice(_Section):
    """A default version that the API chose for a configured model."""

    version: str
    configuration: str  # A digest of what the configuration then said about the model.


class SnapshotNotes(_Section):
    """What a snapshot in TorchServe's format holds for relight alone."""

    registered: list[str] | None = None  # The urls that came through the API. None where nobody noted them.
    choices: dict[str, DefaultChoice] = {}
    traffic: dict[str, TrafficChoice] = {}


class TorchServeSettings(Settings):
    """The settings of the `torchserve` command, with what its log files and snapshots need."""

    log_dir: Path | None = None  # For ts_log.log, model_log.log and access_log.log. None writes none.
    metrics_log_dir: Path | None = None  # For ts_metrics.log and model_metrics.log.
    metric_time_interval: Annotated[float, Field(ge=1, le=10**9)] = 60  # Between logged system metrics.

    snapshot_dir: Path
    # Written beside the models, so that a snapshot can start a server.
    snapshot_properties: dict[str, str] = {}
    snapshot_workflows: list[WorkflowSettings] = []
    snapshot_notes: SnapshotNotes = SnapshotNotes()
    left_over: list[str] = []  # The urls in the snapshot that only an earlier start asked for.
    restored_from: Path | None = None
    warnings: list[str] = []
    no_effect: list[str] = []  # Keys that were set, and only mean something to TorchServe's insides.
