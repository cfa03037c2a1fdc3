"""Counts what the server does. Everything here runs on the event loop, so nothing takes a lock."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import anyio.to_thread

from app.config.settings import Settings, TorchServeSettings
from app.config.state import surviving
from app.logfiles.events import AccessLog, worker_name
from app.logfiles.standard_error import output
from app.metrics.declared import read_declared
from app.metrics.logged import MetricLog
from app.metrics.model import ModelMetrics
from app.metrics.series import Count, exposition
from app.metrics.store import Reading, Store
from app.metrics.system import SystemMonitor
from workers.failures import Failure
from workers.job import Job
from workers.manager import PoolManager
from workers.messages import Sample
from workers.outcome import Stages
from workers.pools.observer import Observer
from workers.pools.pool import Pool, Status
from workers.scaling.usage import usage_of
from workers.scheduling.worker import State
from workers.spec import ModelSpec

Counts = tuple[list[Count], dict[tuple[str, str], list[Count]]]  # The host's, and each model version's.


class Metrics(Observer):
    def __init__(self, settings: Settings) -> None:
        declared = read_declared(settings.metrics_config and surviving(settings.metrics_config))
        self._store = store = Store(declared, auto_detect=settings.model_metrics_auto_detect)
        self._models: dict[tuple[str, str], ModelMetrics] = {}
        names = "Requests2XX", "Requests4XX", "Requests5XX", "QueueTime", "WorkerThreadTime"
        self._of_host = [store.built_in(name, store.host_labels) for name in names]
        self._ok, self._client_errors, self._server_errors, self._queue_ms, self._overhead_ms = self._of_host
        self.on_batch: Callable[[ModelSpec, float, Sequence[Job], Stages, str], None] | None = None
        self.on_hang: Callable[[ModelSpec], None] = lambda spec: None
        self._system = None
        if not settings.disable_system_metrics:
            self._system = SystemMonitor(store.host_labels, gpus=settings.number_of_gpu != 0)
        # Scrapes have a thread of their own, so that they never wait behind downloads.
        self._limiter = anyio.CapacityLimiter(1)
        self._access_log: AccessLog | None = None
        self._log: MetricLog | None = None
        if isinstance(settings, TorchServeSettings) and settings.log_dir:
            self._access_log = AccessLog(settings.log_dir)
        if isinstance(settings, TorchServeSettings) and (folder := settings.metrics_log_dir):
            self._log = MetricLog(folder, declared, auto_detect=settings.model_metrics_auto_detect)
            if self._system:
                self._log.follow(self._system.read, settings.metric_time_interval)

    @property
    def logs_access(self) -> bool:
        return self._access_log is not None

    def of(self, spec: ModelSpec) -> ModelMetrics:
        try:
            return self._models[spec.name, spec.version]
        except KeyError:
            return self._models.setdefault((spec.name, spec.version), ModelMetrics(self._store, spec))

    def response_sent(self, status: int, scope: Mapping[str, Any] | None = None) -> None:
        counter = self._ok if status < 400 else self._client_errors if status < 500 else self._server_errors
        counter.value += 1
        if self._access_log and scope:
            self._access_log.add(scope, status)
        if self._log:
            self._log.response_sent(counter.family.name)

    def prediction_finished(
        self, spec: ModelSpec, version_in_url: str | None, total_s: float, queue_s: float | None
    ) -> None:
        """`queue_s` is the job's, which is 0 until a worker takes it, or None if the pool refused it."""
        model = self.of(spec)
        requests, latency_us, queue_us = model.by_version if version_in_url else model.by_default
        requests.value += 1
        latency_us.value += total_s * 1e6
        # Refusals are instant: in the histograms, an overload would look like a speed-up.
        if queue_s is None:
            if self._log:
                self._log.prediction_finished(spec.name, version_in_url)
            return
        queue_s = queue_s or total_s
        queue_us.value += queue_s * 1e6
        model.queue_wait.observe(queue_s)
        overhead_s = max(total_s - queue_s - model.last_batch_s, 0.0)
        self._overhead_ms.value = overhead_s * 1e3
        self._queue_ms.value = queue_s * 1e3
        if self._log:
            self._log.prediction_finished(spec.name, version_in_url, total_s, queue_s, overhead_s)

    def request_answered(
        self, spec: ModelSpec | None, status: int, taken_s: float | None = None, first_piece_s: float = 0
    ) -> None:
        """A refusal has no time: it is instant, and would make an overload look like a speed-up."""
        if spec is None:
            return
        model = self.of(spec)
        model.requests[status].value += 1
        if status >= 400:
            model.note_error(status)
        if taken_s is not None:
            model.response_time.observe(taken_s)
        if first_piece_s:
            model.first_piece_time.observe(first_piece_s)

    def low_priority_accepted(self, spec: ModelSpec) -> None:
        self.of(spec).low_priority.value += 1

    def copy_ended(self, spec: ModelSpec, status: str, taken_s: float | None = None) -> None:
        model = self.of(spec)
        if taken_s is not None:
            model.shadow_time["shadow"].observe(taken_s)
        model.copies[status].value += 1
        if status.isdecimal() and int(status) >= 400:
            model.note_error(int(status))

    def compared(self, shadow: ModelSpec, result: str, live_s: float | None) -> None:
        model = self.of(shadow)
        model.comparisons[result].value += 1
        if live_s is not None:
            model.shadow_time["live"].observe(live_s)

    def worker_loaded(self, spec: ModelSpec, worker_id: int, load_s: float) -> None:
        self.of(spec).loaded(worker_id, load_s)
        if self._log:
            self._log.worker_loaded(spec, worker_id, load_s)

    def worker_restarted(self, spec: ModelSpec) -> None:
        self.of(spec).restarts.value += 1

    def woke(self, spec: ModelSpec) -> None:
        self.of(spec).wakes.value += 1

    def slept(self, spec: ModelSpec) -> None:
        self.of(spec).sleeps.value += 1

    def failed(self, spec: ModelSpec, failure: Failure) -> None:
        self.of(spec).failures[failure.kind].value += 1
        if failure.kind == "timeout":
            self.on_hang(spec)

    def batch_finished(
        self, spec: ModelSpec, size: int, handler_s: float, jobs: Sequence[Job] = (), stages: Stages = ()
    ) -> None:
        self.of(spec).batch_finished(size, handler_s, stages)
        if self.on_batch:
            self.on_batch(spec, handler_s, jobs, stages, "")
        if self._log:
            self._log.batch_finished(spec, handler_s, jobs)

    def batch_lost(self, spec: ModelSpec, handler_s: float, jobs: Sequence[Job], why: str) -> None:
        if self.on_batch:
            self.on_batch(spec, handler_s, jobs, (), why)

    def recorded(self, spec: ModelSpec, samples: Sequence[Sample], jobs: Sequence[Job] = ()) -> None:
        model = self.of(spec)
        for sample in samples:
            model.record(sample)
        if self._log:
            self._log.recorded(samples, jobs)

    def take_counts(self) -> Counts:
        """Hand over what has been counted since the last call, for the owner's process to add up."""
        taken = {key: model.take_counts() for key, model in self._models.items()}
        of_host = [count for series in self._of_host if (count := series.take())]
        return of_host, {key: found for key, found in taken.items() if found}

    def add_counts(self, taken: Counts, pools: Iterable[Pool]) -> None:
        of_host, of_models = taken
        ours = {series.family.name: series for series in self._of_host}
        for count in of_host:
            ours[count.name].add(count)
        for pool in pools if of_models else ():
            if found := of_models.pop((pool.spec.name, pool.spec.version), None):
                self.of(pool.spec).add_counts(found)

    def keep_only(self, pools: Iterable[Pool]) -> None:
        """Drop the series of every model that is no longer registered."""
        for key in self._models.keys() - {(pool.spec.name, pool.spec.version) for pool in pools}:
            self._models.pop(key).release()

    def totals(self) -> Mapping[tuple[str, str], dict[str, Any]]:
        """By name and version. A version that has no series yet has zeros."""
        return self._store.totals()

    async def scrape(
        self, manager: PoolManager, names: Iterable[str] = (), more: Iterable[Reading] = ()
    ) -> bytes:
        """The exposition of the named metrics, or of all of them. `more` are measured elsewhere."""
        readings = [Reading("relight_dropped_log_lines_total", (), output.dropped), *more]
        if self._system:
            readings += await anyio.to_thread.run_sync(self._system.read, limiter=self._limiter)
        self.keep_only(manager.pools)
        for pool in manager.pools:
            readings += self._read(pool)
        families = self._store.snapshot(readings, set(names))
        return await anyio.to_thread.run_sync(exposition, families, limiter=self._limiter)

    def _read(self, pool: Pool) -> Iterator[Reading]:
        spec, model = pool.spec, self.of(pool.spec)
        ready = [worker for worker in pool.all_workers if worker.state is State.READY]
        yield Reading("relight_queue_depth", model.labels, pool.backlog)
        yield Reading("relight_low_priority_queue_depth", model.labels, pool.low_backlog)
        yield Reading("relight_queue_capacity", model.labels, pool.queue.limit)
        yield Reading("relight_ready_workers", model.labels, len(ready))
        yield Reading("relight_busy_workers", model.labels, sum(worker.busy for worker in pool.all_workers))
        usage = usage_of(pool)
        yield Reading("relight_target_workers", model.labels, pool.target)
        yield Reading("relight_model_sleeping", model.labels, int(pool.status is Status.SLEEPING))
        yield Reading("relight_model_memory_bytes", model.labels, usage.memory_bytes)
        yield Reading("relight_model_gpu_memory_bytes", model.labels, usage.gpu_memory_bytes)
        if usage.last_used:
            yield Reading("relight_model_last_used_timestamp_seconds", model.labels, usage.last_used)
        for worker in ready:
            if worker.id in model.load_ms:
                name = ("WorkerName", worker_name(worker.id, spec.label))
                yield Reading("WorkerLoadTime", (name, *self._store.host_labels), model.load_ms[worker.id])
