"""Counts what the server does. Everything here runs on the event loop, so nothing takes a lock."""

from collections.abc import Iterable, Iterator, Sequence

import anyio.to_thread

from app.config.settings import Settings
from app.metrics.declared import read_declared
from app.metrics.model import ModelMetrics
from app.metrics.series import exposition
from app.metrics.store import Reading, Store
from app.metrics.system import SystemMonitor
from workers.failures import Failure
from workers.messages import Sample
from workers.pools.observer import Observer
from workers.pools.pool import Pool
from workers.scheduling.worker import State
from workers.spec import ModelSpec
from workers.supervisor import Supervisor


class Metrics(Observer):
    def __init__(self, settings: Settings) -> None:
        declared = read_declared(settings.metrics_config)
        self._store = store = Store(declared, auto_detect=settings.model_metrics_auto_detect)
        self._models: dict[tuple[str, str], ModelMetrics] = {}
        self._ok, self._client_errors, self._server_errors, self._queue_ms, self._overhead_ms = (
            store.built_in(name, store.host_labels)[1]
            for name in ("Requests2XX", "Requests4XX", "Requests5XX", "QueueTime", "WorkerThreadTime")
        )
        self._system = None
        if not settings.disable_system_metrics:
            self._system = SystemMonitor(store.host_labels, gpus=settings.number_of_gpu != 0)
        # Scrapes take turns in one thread, and never wait behind a download for it.
        self._limiter = anyio.CapacityLimiter(1)

    def of(self, spec: ModelSpec) -> ModelMetrics:
        model = self._models.get((spec.name, spec.version))
        if model is None:
            model = self._models[spec.name, spec.version] = ModelMetrics(self._store, spec)
        return model

    def response_sent(self, status: int) -> None:
        counter = self._ok if status < 400 else self._client_errors if status < 500 else self._server_errors
        counter.value += 1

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
            model.refused.value += 1
            return
        queue_s = queue_s or total_s
        queue_us.value += queue_s * 1e6
        model.latency.observe(total_s)
        model.queue_wait.observe(queue_s)
        overhead_s = total_s - queue_s - model.last_batch_s
        self._overhead_ms.value = overhead_s * 1e3 if overhead_s > 0 else 0.0
        self._queue_ms.value = queue_s * 1e3

    def worker_loaded(self, spec: ModelSpec, worker_id: int, load_s: float) -> None:
        self.of(spec).loaded(worker_id, load_s)

    def worker_restarted(self, spec: ModelSpec) -> None:
        self.of(spec).restarts.value += 1

    def failed(self, spec: ModelSpec, failure: Failure) -> None:
        model = self.of(spec)
        model.failures[failure.kind].value += 1
        if failure.kind == "timeout":
            model.timeouts.value += 1

    def batch_finished(self, spec: ModelSpec, size: int, handler_s: float) -> None:
        self.of(spec).batch_finished(size, handler_s)

    def recorded(self, spec: ModelSpec, samples: Sequence[Sample]) -> None:
        model = self.of(spec)
        for sample in samples:
            model.record(sample)

    def keep_only(self, pools: Iterable[Pool]) -> None:
        """Drop the series of every model that is no longer registered."""
        for key in self._models.keys() - {(pool.spec.name, pool.spec.version) for pool in pools}:
            self._models.pop(key).release()

    async def scrape(self, supervisor: Supervisor, names: Iterable[str] = ()) -> bytes:
        """The exposition of the named metrics, or of all of them."""
        readings: list[Reading] = []
        if self._system:
            readings += await anyio.to_thread.run_sync(self._system.read, limiter=self._limiter)
        self.keep_only(supervisor.pools)
        for pool in supervisor.pools:
            readings += self._read(pool)
        families = self._store.snapshot(readings, set(names))
        return await anyio.to_thread.run_sync(exposition, families, limiter=self._limiter)

    def _read(self, pool: Pool) -> Iterator[Reading]:
        spec, model = pool.spec, self.of(pool.spec)
        ready = [worker for worker in pool.workers if worker.state is State.READY]
        yield Reading("relight_queue_depth", model.labels, len(pool.queue))
        yield Reading("relight_queue_capacity", model.labels, pool.queue.limit)
        yield Reading("relight_ready_workers", model.labels, len(ready))
        yield Reading("relight_busy_workers", model.labels, sum(worker.busy for worker in pool.workers))
        for worker in ready:
            if worker.id in model.load_ms:
                name = ("WorkerName", f"W-{worker.id}-{spec.name}_{spec.version}")
                yield Reading("WorkerLoadTime", (name, *self._store.host_labels), model.load_ms[worker.id])
