"""What a pool needs to know: about its model, and about the server around it."""

# ruff: noqa: RUF009

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

T = TypeVar("T")

Envelope = Literal["json", "body", "kserve", "kservev2"]
Isolation = Literal["auto", "thread", "process"]
Optimize = Literal["off", "exact", "fast"]
StartMethod = Literal["auto", "forkserver", "spawn"]

PLACEHOLDER = re.compile(r"\{(port|socket|key|name)\}")  # In an engine's command. Other braces are its own.


def option(
    default: T, name: str = "", *, yaml: str = "", toml: bool = True, server: str = "", **limits: int
) -> T:
    """Declare a field that users set for each model. The settings' schemas are made from these.

    `name` is its key in a `[[models]]` table, if that is not the field's own. `yaml` is its key in
    model-config.yaml, if that is not the name in camelCase. `server` is the setting that gives every
    model's default, if there is one. `limits` are pydantic's, such as `gt=0`.

    Keep the options in their order, since stored snapshots hold digests that depend on it.
    """
    about = {"name": name, "yaml": yaml, "toml": toml, "server": server, "limits": limits}
    return field(default=default, metadata=about)


def setting(default: T, server: str) -> T:
    """Declare a field that takes its value from one of the server's settings."""
    return field(default=default, metadata={"server": server})


@dataclass(frozen=True)
class Command:
    """What starts another engine's server. Its arguments and variables may hold placeholders."""

    arguments: tuple[str, ...]
    variables: dict[str, str]
    cwd: Path
    files: tuple[Path, ...] = ()  # The model's, as far as the command shows them.
    reason: str = ""  # Why this engine is used, for a user who only named a file and has seen it fail.
    # A worker's runner sets these two.
    key: str = field(default="", repr=False)
    inherited: dict[str, str] = field(default_factory=dict, repr=False)  # The rest of its environment.

    @property
    def program(self) -> str:
        return Path(self.arguments[0]).name

    def uses(self, placeholder: str) -> bool:
        return any(f"{{{placeholder}}}" in text for text in (*self.arguments, *self.variables.values()))


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """One model version, with its files on disk and every setting resolved."""

    name: str
    version: str = "1.0"
    model_dir: Path  # Absolute.
    handler: str  # A built-in's name, or `module[.py][:name]` inside `model_dir`.
    manifest: dict[str, Any] | None = None  # As the handler sees it.
    yaml_config: dict[str, Any] = field(default_factory=dict)  # The whole model-config.yaml.
    saved_model: Path | None = None  # A hub model's folder. Its `model_dir` is empty.
    command: Command | None = None  # Of the engine that answers in place of a handler. It is no option.
    base_model: Path | None = None  # The folder of its base, if `saved_model` is an adapter alone.
    adapters: dict[str, Path] = field(default_factory=dict)  # Those that requests may choose, by name.
    origin: str = field(default="", compare=False, repr=False)  # As JSON, how to load it again for a replay.
    task: str | None = option(None)  # What the handler does, such as text-generation.

    batch_size: int = option(1, gt=0)
    max_batch_delay_ms: float = option(100, yaml="maxBatchDelay", ge=0)
    strict_batch_delay: bool = option(False)  # Wait for a full batch even when that has proved useless.
    batch_by_size: bool = option(True)  # With a backlog, batch requests of similar size together.
    # Whether the handler may be given a request twice. None allows that for our own handlers only.
    split_failed_batches: bool | None = option(None)
    queue_size: int = option(100, "job_queue_size", server="job_queue_size", gt=0)
    refuse_when_busy: bool = option(False, "use_job_ticket", toml=False)

    response_timeout_s: float = option(120, "response_timeout", server="default_response_timeout", gt=0)
    startup_timeout_s: float = option(120, "startup_timeout", server="default_startup_timeout", gt=0)
    # How long a request may wait in the queue; 0 is no limit.
    client_timeout_ms: float = option(0, yaml="clientTimeoutInMills", ge=0)
    max_retry_timeout_s: float = option(300, yaml="maxRetryTimeoutInSec", toml=False, gt=0)

    isolation: Isolation = option("auto", server="isolation")
    device: str = option("auto", yaml="deviceType", server="device")  # auto, cpu, cuda, cuda:N or mps.
    device_ids: tuple[int, ...] = option((), ge=0)
    torch_threads: int | None = option(None, gt=0)  # None is a share of the CPU quota.
    optimize: Optimize = option("exact", server="optimize")
    preprocess_workers: int | None = option(None, ge=0)  # None leaves the number to the worker.
    share_weights: bool = option(True)
    weights_dir: Path | None = None  # Where its workers keep the weights that they share. It may not exist.
    engines_dir: Path | None = None  # The cache of converted models. It may not exist.
    engine_cache_size: int = setting(0, "engine_cache_size")  # In bytes. With 0, no model is converted.
    site_dirs: tuple[Path, ...] = ()  # Where the model's own requirements are installed.
    hidden_env: str = setting("", "blacklist_env_vars")  # Matches the variables that a handler must not see.

    warmup: tuple[Path, ...] = option(())  # Sample request bodies, run before a worker counts as ready.
    recycle_after_requests: int = option(0, ge=0)  # 0 is never.
    recycle_above_mb: int = option(0, ge=0)

    lazy: bool = option(False, server="lazy")  # It is not opened or loaded until its first request.
    idle_timeout_s: float = option(0, "idle_timeout", server="idle_timeout", ge=0)  # 0 is never.
    autoscale: bool = option(False, server="autoscale")
    scale_down_after_s: float = option(60, "scale_down_after", server="scale_down_after", gt=0)

    envelope: Envelope | None = option(None, server="service_envelope")
    decode_input: bool = setting(True, "decode_input_request")
    max_response_size: int = setting(256 * 2**20, "max_response_size")
    limit_max_image_pixels: bool = setting(True, "limit_max_image_pixels")
    exif_orientation: bool = option(True)  # Turn a picture as its EXIF tag says, as a viewer does.
    trust_pickle: bool = option(False)  # Let checkpoints hold any pickled object, not just weights.
    metrics_config: Path | None = setting(None, "metrics_config")  # Declares the handler's metrics.

    continuous_batching: bool = option(False, toml=False)
    async_handler: bool = option(False, "async_communication", toml=False)
    async_batching: bool = option(False, toml=False)  # An async handler has `batch_size` calls at once.
    sequence_batching: bool = option(False, toml=False)
    sequence_max_idle_ms: float = option(0, yaml="sequenceMaxIdleMSec", toml=False, ge=0)
    sequence_timeout_ms: float = option(0, yaml="sequenceTimeoutMSec", toml=False, ge=0)
    max_sequences: int = option(1, "max_num_sequence", toml=False, gt=0)
    max_sequence_queue_size: int = option(1, "max_sequence_job_queue_size", toml=False, gt=0)
    sequence_headers: tuple[str, str, str] = (
        "ts_request_sequence_id",
        "ts_request_sequence_start",
        "ts_request_sequence_end",
    )
    parallel_type: Literal["", "pp", "tp", "pptp", "custom"] = option("", toml=False)
    # Ranks, and GPUs, in one worker; 0 without a parallel type.
    parallel_level: int = option(0, toml=False, ge=0)

    keep_failed_requests: bool = option(False, server="keeps_failed_requests")  # On the disk, for a replay.

    @property
    def label(self) -> str:
        return f"{self.name}/{self.version}"

    @property
    def paths(self) -> list[Path]:
        """The files and folders that its workers use."""
        named = self.model_dir, self.weights_dir, self.metrics_config, *self.site_dirs, *self.warmup
        return [path for path in named if path]

    @property
    def may_sleep(self) -> bool:
        return self.lazy or self.idle_timeout_s > 0

    @property
    def elastic(self) -> bool:
        """Whether the server changes its number of workers unasked."""
        return self.may_sleep or self.autoscale

    @property
    def ranks(self) -> int:
        """The processes that we start for one worker of a torchrun model. A custom one starts its own."""
        return 0 if self.parallel_type == "custom" else self.parallel_level


@dataclass(frozen=True, kw_only=True)
class ManagerOptions:
    """Settings shared by all pools."""

    max_gpus: int | None = None
    max_stuck_threads: int = 3
    start_method: StartMethod = "auto"
    first_worker_id: int = 9000
    model_memory: int = 0  # In bytes; 0 is no limit.
    gpu_memory: int = 0  # For each device.
