"""Load one model in a real pool with no server around it, try it, and report."""

import dataclasses
import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anyio
import psutil
from rich.text import Text

from app.cli.output.hints import hint_for
from app.cli.output.samples import Sample, find_sample
from app.cli.output.terminal import plain, row
from app.registry.resolve import Resolved
from workers.errors import ServingError, TimedOut
from workers.failures import Failure, LoadFailed
from workers.messages import Reply
from workers.pools.observer import Observer
from workers.pools.pool import Pool
from workers.spec import ModelSpec
from workers.supervisor import Supervisor

MAX_SHOWN_CHARS = 400
_HANG_REPORT_S = 30
_PAIR_DELAY_MS = 60_000  # The second request is there at once; this only keeps the first from leaving alone.


class Report:
    def __init__(self, title: str) -> None:
        self.title = title
        self.passed = True
        self._rows: list[Text] = []

    def add(self, label: str, text: object, style: str = "") -> None:
        self._rows.append(row(label, text, style))

    def fail(
        self, label: str, text: object, failure: Failure | None = None, folder: Path | None = None
    ) -> None:
        """`folder` is left out of paths, since it is usually temporary."""
        self.passed = False
        prefix = f"{folder}{os.sep}"
        self.add(label, str(text).replace(prefix, ""), "red")
        if failure and failure.traceback:
            self.add("traceback", failure.traceback.rstrip().replace(prefix, ""))
        if failure and (hint := hint_for(failure)):
            self.add("hint", hint, "yellow")

    def render(self) -> Text:
        verdict = ("passed", "green") if self.passed else ("FAILED", "bold red")
        return Text("\n").join([Text.assemble(plain(self.title, "bold"), " ", verdict), *self._rows])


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

    def batch_finished(self, spec: ModelSpec, size: int, handler_s: float) -> None:
        self.largest_batch = max(self.largest_batch, size)


class Trial:
    def __init__(self, model: Resolved, supervisor: Supervisor, events: Events, report: Report) -> None:
        # Splitting a failed batch would hide the very thing that we look for.
        self._spec = dataclasses.replace(
            model.spec, split_failed_batches=False, client_timeout_ms=0, refuse_when_busy=False
        )
        self._supervisor = supervisor
        self._events = events
        self._report = report

    async def run(self, sample: Sample | None) -> None:
        pool = await self._supervisor.add(self._spec, at_startup=True)
        try:
            if await self._load(pool):
                await self._try(pool, sample or await find_sample(pool))
        finally:
            await self._supervisor.remove(pool, 0)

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
        self._report.add("entry", worker.entry)
        self._report.add("runs", f"on {worker.device}, in a {isolation}, because {reason}")
        self._report.add("load", f"{time.monotonic() - started:.2f} s, imports included")
        if isolation == "thread":
            self._report.add("memory", f"{max(memory - before, 0):.0f} MB, imports included")
        else:
            self._report.add("memory", f"{memory:.0f} MB, for its whole process")
        return True

    async def _try(self, pool: Pool, sample: Sample | None) -> None:
        if sample is None:
            self._report.add("sample", "none sent; give one with --sample FILE", "dim")
            return
        self._report.add("sample", sample.label)
        placement, started = pool.builder.placement, time.monotonic()
        try:
            (alone,) = await self._send(pool, sample, 1)
        except ServingError as error:
            self._report.fail("answer", *await self._cause(error), self._spec.model_dir)
            return
        self._report.add("answer", f"{_shown(alone)}  ({(time.monotonic() - started) * 1000:.0f} ms)")
        if pool.builder.placement != placement:
            self._report.add("moved", f"to a process, because {pool.builder.placement.reason}", "yellow")
        if self._spec.sequence_batching or self._spec.continuous_batching or self._spec.async_handler:
            self._report.add("batch of 2", "not tried, since this model does not take plain batches", "dim")
        else:
            await self._try_pair(pool, sample, alone)

    async def _try_pair(self, pool: Pool, sample: Sample, alone: Reply) -> None:
        try:
            await self._allow_pairs(pool, sample)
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
        elif all(_alike(_value(alone), _value(reply)) for reply in pair):
            self._report.add("batch of 2", "yes, with the same answers")
        else:
            self._report.add("batch of 2", "yes, but the answers differ from the one alone", "yellow")

    async def _allow_pairs(self, pool: Pool, sample: Sample) -> None:
        """A worker read its limit when it began to wait, so it sees a new one only after another request."""
        if self._spec.batch_size == 1:
            for worker in pool.workers:
                worker.call_size = 2
            await self._send(pool, sample, 1)

    async def _send(self, pool: Pool, sample: Sample, count: int) -> Sequence[Reply]:
        """As one batch, whatever the model's batch size."""
        self._events.reset()
        strict = dataclasses.replace(self._spec, max_batch_delay_ms=_PAIR_DELAY_MS, strict_batch_delay=True)
        pool.queue.configure(dataclasses.replace(strict, batch_size=count, queue_size=count))
        requests = [sample.request(f"sample-{number + 1}") for number in range(count)]
        jobs = [pool.submit(request) for request in requests]
        replies = [await job.result() for job in jobs]
        for reply in replies:
            if reply.status >= 400:
                raise ServingError(_shown(reply), status=reply.status)
        return replies

    async def _cause(self, error: ServingError) -> tuple[str, Failure | None]:
        if isinstance(error, TimedOut):  # Clients are answered first, and the line it hung on comes after.
            with anyio.move_on_after(_HANG_REPORT_S):
                await self._events.has_failed.wait()
        failure = self._events.failure
        return failure.summary if failure else f"status {error.status}: {error.message}", failure


def _resident_mb(pid: int) -> float:
    try:
        return psutil.Process(pid).memory_info().rss / 1e6
    except psutil.Error:
        return 0


def _value(reply: Reply) -> Any:
    try:
        return json.loads(reply.body)
    except (ValueError, RecursionError):
        return reply.body


def _shown(reply: Reply) -> str:
    value = _value(reply)
    try:
        text = value.decode() if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False)
    except UnicodeDecodeError:
        return f"{len(reply.body)} bytes of {reply.content_type or 'binary data'}"
    return text if len(text) <= MAX_SHOWN_CHARS else f"{text[:MAX_SHOWN_CHARS]}... ({len(reply.body)} bytes)"


def _alike(one: Any, other: Any) -> bool:
    """Batching changes the last digits of floats."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-3, abs_tol=1e-4) or (math.isnan(one) and math.isnan(other))
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_alike, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_alike(one[key], other[key]) for key in one)
    return bool(one == other)
