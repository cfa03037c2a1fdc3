"""What a pool needs to know: about its model, and about the server around it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Isolation = Literal["auto", "thread", "process"]
StartMethod = Literal["auto", "forkserver", "spawn"]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """One model version, with its files on disk and every setting resolved."""

    name: str
    version: str = "1.0"
    model_dir: Path  # Absolute.
    handler: str  # A built-in's name, or `module[.py][:name]` inside `model_dir`.
    manifest: dict[str, Any] | None = None  # As the handler sees it.
    yaml_config: dict[str, Any] = field(default_factory=dict)  # The whole model-config.yaml.

    batch_size: int = 1
    max_batch_delay_ms: float = 100
    strict_batch_delay: bool = False  # Always wait for a full batch, even when that has proved useless.
    batch_by_size: bool = True  # With a backlog, batch requests of similar size together.
    split_failed_batches: bool = True
    queue_size: int = 100
    refuse_when_busy: bool = False  # useJobTicket

    response_timeout_s: float = 120
    startup_timeout_s: float = 120
    client_timeout_ms: float = 0  # How long a request may wait in the queue; 0 is no limit.
    max_retry_timeout_s: float = 300

    isolation: Isolation = "auto"
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps.
    device_ids: tuple[int, ...] = ()
    torch_threads: int | None = None  # None is a share of the CPU quota.
    site_dirs: tuple[Path, ...] = ()  # Where the model's own requirements are installed.
    hidden_env: str = ""  # A regex of the environment variables that the handler must not see.

    warmup: tuple[Path, ...] = ()  # Sample request bodies, run before a worker counts as ready.
    recycle_after_requests: int = 0  # 0 is never.
    recycle_above_mb: int = 0

    envelope: str | None = None  # json, body, kserve or kservev2.
    decode_input: bool = True
    max_response_size: int = 6_553_500
    limit_max_image_pixels: bool = True
    trust_pickle: bool = False  # Let checkpoints hold any pickled object, not just weights.
    metrics_config: Path | None = None  # Declares metrics that the handler may look up.

    continuous_batching: bool = False
    async_handler: bool = False
    sequence_batching: bool = False
    sequence_max_idle_ms: float = 0
    sequence_timeout_ms: float = 0
    max_sequences: int = 1
    max_sequence_queue_size: int = 1
    sequence_headers: tuple[str, str, str] = (
        "ts_request_sequence_id",
        "ts_request_sequence_start",
        "ts_request_sequence_end",
    )
    parallel_type: str = ""  # pp, tp, pptp or custom.
    parallel_level: int = 0  # Ranks, and GPUs, in one worker; 0 without a parallel type.

    @property
    def label(self) -> str:
        return f"{self.name}/{self.version}"

    @property
    def ranks(self) -> int:
        """The processes that we start for one worker of a torchrun model. A custom one starts its own."""
        return 0 if self.parallel_type == "custom" else self.parallel_level

    @property
    def call_size(self) -> int:
        """The most requests in one call of the handler."""
        return 1 if self.async_handler else self.batch_size

    @property
    def stateful(self) -> bool:
        """Whether one call builds on the last, so that none may be repeated."""
        return self.sequence_batching or self.continuous_batching


@dataclass(frozen=True, kw_only=True)
class SupervisorOptions:
    """Settings shared by all pools."""

    crash_dir: Path | None = None  # Where a crash of the server leaves its evidence; None keeps none.
    max_gpus: int | None = None
    max_stuck_threads: int = 3
    start_method: StartMethod = "auto"
    first_worker_id: int = 9000
