"""Load one model in a real pool with no server around it, try it, and report."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import psutil

from app.cli.check.report import CheckReport, shown, value_of
from app.cli.check.speed import compare_with_exact, report_paths, settled_paths
from app.cli.output.samples import SampleInput, find_sample
from app.registry.resolve import Resolved
from app.service.predictions import join
from workers.errors import ServingError, TimedOut
from workers.failures import Failure, LoadFailed
from workers.handling.modes import choose_mode
from workers.handling.repeats import REMEDY
from workers.manager import PoolManager
from workers.messages import Reply
from workers.pools.observer import Observer
from workers.pools.pool import Pool
from workers.spec import ModelSpec

_HANG_REPORT_S = 30
_STOP_S = 10
_PAIR_DELAY_MS = 60_000  # The second request is there at once; this only keeps the first from leaving alone.
_SPLITS = "fails alone, since a failed batch is run again in halves (splitFailedBatches)"
_FAILS_WHOLE = f"fails its whole batch, if the handler raises. {REMEDY}"


class Events(Observer):
    """What the pool has reported since the last `reset`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.largest_batch = 0
        self.failure: Failure | None = None
        self.has_failed = anyio.Event()

    def failed(self, spec: ModelSpec, failure: Failure) -> None:
        self.failure = failure
        self.has_failed.set()

    def batch_finished(self, spec: ModelSpec, size: int, *_: Any, **__: Any) -> None:
        self.largest_batch = max(self.largest_batch, size)


class ModelCheck:
    def __init__(self, model: Resolved, manager: PoolManager, events: Events, report: CheckReport) -> None:
        self._spec = dataclasses.replace(model.spec, client_timeout_ms=0, refuse_when_busy=False)
        self._manager = manager
        self._events = events
        self._report = report

    async def run(self, sample: SampleInput | None, before_load: Callable[[], None]) -> None:
        mode = choose_mode(spec := self._spec)
        # Splitting a failed batch would hide the very thing that we look for. Helpers may need the setting.
        spec = spec if spec.preprocess_workers else dataclasses.replace(spec, split_failed_batches=False)
        pool = await self._manager.add(spec, at_startup=True, before_load=before_load)
        try:
            if await self._load(pool):
                answered = await self._try(pool, sample := sample or await find_sample(pool))
                if pool.workers and pool.workers[-1].call_size > 1 and not mode.stateful:
                    self._report.add("bad input", _SPLITS if mode.repeatable else _FAILS_WHOLE)
                if self._report.passed:
                    await check_rebuild([pool], self._report)
                if self._report.passed and sample and answered:
                    await self._try_again(pool, sample)
        finally:
            await self._manager.remove(pool, 0)
        if self._report.passed and self._spec.optimize == "fast":
            await compare_with_exact(self._manager, self._spec, sample, before_load, self._report)

    async def _load(self, pool: Pool) -> bool:
        started, before = time.monotonic(), _resident_mb(os.getpid())
        pool.scale(1, 1)
        try:
            await pool.wait_settled()
        except LoadFailed as error:
            self._report.fail("load", error.failure.summary, error.failure, self._spec.model_dir)
            return False
        worker = pool.workers[-1]
        isolation, reason = worker.placement
        memory = _resident_mb(worker.pid)
        self._report.add("entry", (await pool.described()).entry)
        self._report.add("runs", f"on {worker.device}, in a {isolation}, because {reason}")
        self._report.add("load", f"{time.monotonic() - started:.2f} s, imports included")
        if isolation == "thread":
            self._report.add("memory", f"{max(memory - before, 0):.0f} MB, imports included")
        else:
            self._report.add("memory", f"{memory:.0f} MB, for its whole process")
        return True

    async def _try(self, pool: Pool, sample: SampleInput | None) -> bool:
        """Whether the sample alone was answered."""
        self._report.add_sample(sample)
        if sample is None:
            return False
        placement, started = pool.builder.placement, time.monotonic()
        try:
            alone = await self._send_first(pool, sample)
        except ServingError as error:
            if self._events.failure is None and (excuse := sample.excuse_for(error)):
                self._report.add("answer", excuse, "yellow")
            else:
                self._report.fail("answer", *await self._cause(error), self._spec.model_dir)
            return False
        self._report.add("answer", f"{shown(alone)}  ({(time.monotonic() - started) * 1000:.0f} ms)")
        if pool.builder.placement != placement:
            advice = "Set `isolation: process`, so that the move costs no request"
            reason = pool.builder.placement.reason
            self._report.add("moved", f"to a process, because {reason}. {advice}", "yellow")
        mode = choose_mode(dataclasses.replace(self._spec, batch_size=2), await pool.described())
        if mode.stateful or mode.call_size < 2:
            self._report.add("batch of 2", "not tried, since this model does not take plain batches", "dim")
        else:
            await self._try_pair(pool, sample, alone)
        return True

    async def _send_first(self, pool: Pool, sample: SampleInput) -> Reply:
        """A move to a process costs the request in hand, so the sample is then sent once more."""
        placement = pool.builder.placement
        try:
            return (await self._send(pool, sample, 1))[0]
        except ServingError:
            if pool.builder.placement == placement:
                raise
        return (await self._send(pool, sample, 1))[0]

    async def _try_again(self, pool: Pool, sample: SampleInput) -> None:
        """A second load can skip a step that the first one did, and fail only on a request."""
        try:
            await (send := functools.partial(self._send, pool, sample, 1))()
            if self._spec.optimize == "exact":  # For `fast`, the comparison with `exact` says this.
                record = await settled_paths(pool, send)
                if record["inUse"] or record["notInUse"]:
                    report_paths(record, self._report)
        except ServingError as error:
            cause, failure = await self._cause(error)
            cause = f"{self._spec.name} fails on the sample after its second load: {cause}"
            self._report.fail("rebuild", cause, failure, self._spec.model_dir)

    async def _try_pair(self, pool: Pool, sample: SampleInput, alone: Reply) -> None:
        try:
            if self._spec.batch_size == 1:
                for worker in pool.workers:
                    worker.in_flight.mode = dataclasses.replace(worker.in_flight.mode, call_size=2)
                await self._send(pool, sample, 1)  # A waiting worker has read the old limit already.
            pair = await self._send(pool, sample, 2)
        except ServingError as error:
            cause, failure = await self._cause(error)
            if self._spec.batch_size > 1:
                self._report.fail("batch of 2", cause, failure, self._spec.model_dir)
                return
            if failure and failure.type == "WrongResults":
                cause = "the handler does not give one result for each request"
            cause = cause.replace(f"{self._spec.model_dir}{os.sep}", "")
            self._report.add("batch of 2", f"no, so keep batch_size at 1: {cause}", "yellow")
            return
        if self._events.largest_batch < 2:
            self._report.add("batch of 2", "not tried, since the requests ran apart", "dim")
        elif all(_alike(value_of(alone), value_of(reply)) for reply in pair):
            self._report.add("batch of 2", "yes, with the same answers")
        else:
            self._report.add("batch of 2", "yes, but the answers differ from the one alone", "yellow")

    async def _send(self, pool: Pool, sample: SampleInput, count: int) -> Sequence[Reply]:
        """As one batch, whatever the model's batch size."""
        self._events.reset()
        strict = dataclasses.replace(self._spec, max_batch_delay_ms=_PAIR_DELAY_MS, strict_batch_delay=True)
        pool.queue.configure(dataclasses.replace(strict, batch_size=count, queue_size=count))
        requests = [sample.request(f"sample-{number + 1}") for number in range(count)]
        jobs = [pool.submit(request) for request in requests]
        replies = [await join(job, await job.next_reply(), self._spec.max_response_size) for job in jobs]
        for reply in replies:
            if reply.status >= 400:
                raise ServingError(shown(reply), status=reply.status)
        return replies

    async def _cause(self, error: ServingError) -> tuple[str, Failure | None]:
        if isinstance(error, TimedOut):  # Clients are answered first, and the line it hung on comes after.
            with anyio.move_on_after(_HANG_REPORT_S):
                await self._events.has_failed.wait()
        failure = self._events.failure
        return failure.summary if failure else f"status {error.status}: {error.message}", failure


async def check_rebuild(pools: Sequence[Pool], report: CheckReport) -> None:
    """Load again where the first load ran, as the server does after a timeout or a crash."""
    started = time.monotonic()
    for pool in pools:
        placement, old = pool.builder.placement, list(pool.workers)
        pool.scale(0, 0)
        with anyio.move_on_after(_STOP_S):
            await pool.wait_settled()
        for worker in old:  # Until it has gone, it holds its memory and its ports.
            await anyio.to_thread.run_sync(worker.thread.join, _STOP_S)
        pool.scale(1, 1)
        try:
            await pool.wait_settled()
        except LoadFailed as error:
            cause = f"{pool.spec.name} loads only once, so a failed worker would not come back: "
            report.fail("rebuild", cause + error.failure.summary, error.failure, pool.spec.model_dir)
            return
        if pool.builder.placement != placement:
            report.add("moved", f"to a process, because {pool.builder.placement.reason}", "yellow")
    report.add("rebuild", f"{time.monotonic() - started:.2f} s")


def _resident_mb(pid: int) -> float:
    try:
        return psutil.Process(pid).memory_info().rss / 1e6
    except psutil.Error:
        return 0


def _alike(one: Any, other: Any) -> bool:
    """Batching changes the last digits of floats."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-3, abs_tol=1e-4) or (math.isnan(one) and math.isnan(other))
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_alike, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_alike(one[key], other[key]) for key in one)
    return bool(one == other)
