"""What the management API says about a model: TorchServe's fields, then ours.

`secrets` is for holders of the management key. It adds the server's paths, and whatever comes from an
exception, since that may quote a client's input.
"""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import psutil

from app.failures.stored import describe_cause, timestamp
from app.registry.model import Model
from app.sources.urls import public_url
from workers.description import Description
from workers.failures import Failure, hide_url_secrets
from workers.handling.repeats import may_repeat
from workers.scaling.usage import usage_of
from workers.scheduling.worker import State, WorkerView
from workers.spec import ModelSpec

Document = dict[str, Any]

WITHHELD = "The cause is in the log, and is shown here to the management key"

_SHOWN = (  # Of a description. Its other fields are for the server's own use.
    *("entry", "task", "batches", "doc", "input", "output", "query", "example", "template"),
    *("max_input_tokens", "dimensions", "dtype", "optimizations"),
)
_WORKER_STATUS = {State.LOADING: "LOADING", State.READY: "READY", State.DRAINING: "UNLOADING"}


def describe_model(model: Model, *, is_default: bool, has_gpu: bool, secrets: bool) -> Document:
    spec, pool, config = model.spec, model.pool, model.resolved.config
    on_gpu = spec.device != "cpu" and (has_gpu or spec.device == "mps")
    usage = usage_of(pool)
    return {
        "modelName": spec.name,
        "modelVersion": spec.version,
        "modelUrl": describe_url(model.url, secrets),
        "runtime": model.resolved.manifest.runtime,
        "minWorkers": pool.min_workers,
        "maxWorkers": pool.max_workers,
        "batchSize": spec.batch_size,
        "maxBatchDelay": plain_number(spec.max_batch_delay_ms),
        "responseTimeout": plain_number(spec.response_timeout_s),
        "startupTimeout": plain_number(spec.startup_timeout_s),
        "maxRetryTimeoutInSec": plain_number(spec.max_retry_timeout_s),
        "clientTimeoutInMills": plain_number(spec.client_timeout_ms),
        "parallelType": spec.parallel_type,
        "parallelLevel": config.parallelism,
        "deviceType": "gpu" if on_gpu else "cpu",
        **({"deviceIds": list(spec.device_ids)} if spec.device_ids else {}),
        "continuousBatching": spec.continuous_batching,
        "useJobTicket": spec.refuse_when_busy,
        "useVenv": config.use_venv,
        "stateful": spec.sequence_batching,
        "sequenceMaxIdleMSec": plain_number(spec.sequence_max_idle_ms),
        "sequenceTimeoutMSec": plain_number(spec.sequence_timeout_ms),
        "maxNumSequence": spec.max_sequences if spec.sequence_batching else 0,
        "maxSequenceJobQueueSize": spec.max_sequence_queue_size if spec.sequence_batching else 0,
        "loadedAtStartup": pool.at_startup,
        "workers": [
            _describe_worker(worker) for worker in pool.all_workers if worker.state in _WORKER_STATUS
        ],
        "jobQueueStatus": {
            "remainingCapacity": max(0, pool.queue.limit - pool.backlog),
            "pendingRequests": pool.backlog,
        },
        "status": pool.status.name,
        "defaultVersion": is_default,
        "lazy": spec.lazy,
        "idleTimeout": plain_number(spec.idle_timeout_s),
        "autoscale": spec.autoscale,
        "targetWorkers": pool.target,
        "memoryBytes": usage.memory_bytes,
        "gpuMemoryBytes": usage.gpu_memory_bytes,
        "awakeMemoryBytes": usage.awake_memory_bytes,
        "lastUsed": usage.last_used and timestamp(usage.last_used),
        "handler": _describe_handler(spec, pool.description, secrets),
        "restarts": pool.restarts,
        "failures": [_describe_failure(failure, secrets) for failure in pool.failures],
    }


def _describe_worker(worker: WorkerView) -> Document:
    return {
        "id": str(worker.id),
        "startTime": timestamp(worker.started_at),
        "status": _WORKER_STATUS[worker.state],
        "memoryUsage": _memory_bytes(worker.pid),
        "pid": worker.pid,
        "gpu": worker.device != "cpu",
        "gpuUsage": "N/A",
        "state": worker.state.name,
        "busy": worker.busy,
        "placement": worker.placement.isolation,
        "placementReason": worker.placement.reason,
        "device": worker.device,
    }


def _describe_failure(failure: Failure, secrets: bool) -> Document:
    document: Document = {"time": timestamp(failure.time), "kind": failure.kind, "type": failure.type}
    return document | {"id": failure.id, **describe_cause(failure)} if secrets else document


def _describe_handler(spec: ModelSpec, description: Description | None, secrets: bool) -> Document:
    if description is None:
        return {}
    facts = {name: getattr(description, name) for name in _SHOWN}
    facts["preprocessWorkers"] = description.preprocess_workers
    # These tell a client whether its requests can fail together, and whether it may then send them again.
    facts["repeatable"] = may_repeat(spec)
    facts["overlaps"] = bool(description.is_async or spec.async_handler or description.preprocess_workers)
    document = {name: value for name, value in facts.items() if value not in (None, {})}
    if report := document.get("optimizations"):
        # A fast path may have been dropped for an exception, which its reason then quotes.
        causes = {path: hide_url_secrets(cause) for path, cause in report["notInUse"].items()}
        document["optimizations"] = report | {"notInUse": describe_causes(causes, secrets)}
    return document


def describe_causes(causes: Mapping[str, str], secrets: bool) -> dict[str, str]:
    return dict(causes) if secrets else dict.fromkeys(causes, WITHHELD)


def describe_warnings(warnings: Mapping[str, str], secrets: bool) -> list[str]:
    """`warnings` are by their subjects."""
    return list(warnings.values()) if secrets else [f"Trouble with {each}. {WITHHELD}" for each in warnings]


def describe_url(url: str, secrets: bool) -> str:
    """Nobody is shown a password or a signature. Where the server keeps a file needs the management key."""
    url = public_url(url)
    is_path = url.lower().startswith(("/", "file:"))
    return PurePosixPath(url).name if is_path and not secrets else url


def plain_number(value: float) -> float:
    """Typed clients expect 120, not 120.0."""
    return int(value) if value == int(value) else value


def _memory_bytes(pid: int) -> int:
    """Of the whole server, for a worker that is a thread."""
    try:
        return int(psutil.Process(pid).memory_info().rss) if pid > 0 else 0
    except psutil.Error:
        return 0
