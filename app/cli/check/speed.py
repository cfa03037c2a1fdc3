"""The fast paths in `relight check`: which are in use, and what `fast` gains and changes beside `exact`."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio

from app.cli.bench.timing import time_clients
from app.cli.check.report import CheckReport, value_of
from app.cli.output.samples import SampleInput
from app.service.predictions import join
from app.service.rollouts.differences import Comparer
from ts._optimize.optimizer import COLLECTING, ON_TRIAL, PREPARING
from workers.errors import ServingError
from workers.failures import LoadFailed
from workers.handling.modes import choose_mode
from workers.manager import PoolManager
from workers.messages import Reply
from workers.pools.pool import Pool
from workers.spec import ModelSpec

WARM_UP_CALLS = 6  # The first calls choose the fast paths, record graphs, and run both ways to compare.
MAX_CALIBRATION_CALLS = 40  # By then int8 has taken the one sample, or never will.
POLL_S = 0.5
MIN_CALLS = 3
TIMING_S = 0.5
BATCHES_IN_FLIGHT = 4  # So that the stages overlap, as they do under load.
_STOP_S = 10


class _Measured(NamedTuple):
    answers: tuple[Any, Any]  # The last two.
    alone_s: float
    batched_s: float | None  # For each request.
    optimizations: dict[str, Any]


async def settled_paths(pool: Pool, send: Callable[[], Awaitable[object]]) -> dict[str, Any]:
    """The model's record once its engines are made. A worker takes those up, and says so, only on a call."""
    calls_left = MAX_CALIBRATION_CALLS
    while True:
        record = (await pool.described()).optimizations
        reasons = record["notInUse"].values()
        if PREPARING in reasons:
            await anyio.sleep(POLL_S)
        elif not (calls_left and (COLLECTING in reasons or ON_TRIAL in reasons)):
            return record
        else:
            calls_left -= 1
        await send()


def report_paths(record: dict[str, Any], report: CheckReport) -> None:
    gains = {path: f"{path} ({gain:.2f} times as fast)" for path, gain in record.get("gains", {}).items()}
    report.add("in use", ", ".join(gains.get(path, path) for path in record["inUse"]) or "no fast path")
    for path, reason in record["notInUse"].items():
        report.add("not in use", f"{path}: {reason}", "dim")


async def compare_with_exact(
    manager: PoolManager,
    spec: ModelSpec,
    sample: SampleInput | None,
    before_load: Callable[[], None],
    report: CheckReport,
) -> None:
    """The two are loaded one after the other, so that each has all the cores and all the memory."""
    if sample is None:
        return report.add("speed-up", "not measured; give a request with --sample FILE", "dim")
    if choose_mode(spec).stateful:
        return report.add("speed-up", "not measured, since this model does not take plain batches", "dim")
    try:
        exact = await _measure(manager, dataclasses.replace(spec, optimize="exact"), sample, before_load)
        fast = await _measure(manager, spec, sample, before_load)
    except LoadFailed as error:
        return report.fail("speed-up", error.failure.summary, error.failure, spec.model_dir)
    except ServingError as error:
        return report.fail("speed-up", f"a repeated request got status {error.status}: {error.message}")
    report_paths(fast.optimizations, report)
    report.add("speed-up", _speed_up(exact.alone_s, fast.alone_s, "for one client"))
    if exact.batched_s and fast.batched_s:
        report.add("", _speed_up(exact.batched_s, fast.batched_s, f"in batches of {spec.batch_size}"))
    if difference(*exact.answers) != "none":
        return report.add("difference", "not measured, since the answer changes with every call", "dim")
    return report.add("difference", difference(exact.answers[1], fast.answers[1]))


def difference(exact: Any, fast: Any) -> str:
    """How far apart two answers are, in words."""
    # A classifier's labels are in the order of their scores.
    found = list(Comparer(key_order=True).differences(exact, fast))
    gaps = [each.amount for each in found if each.amount and each.kind != "integer"]
    others = [each for each in found if each.amount is None or each.kind == "integer"]
    parts = [f"numbers differ by at most {max(gaps):.2g}"] if gaps else []
    if cosines := [each.cosine for each in found if each.cosine is not None]:
        parts.append(f"the lowest cosine is {min(cosines):.4f}")
    if others:
        parts.append(f"{others[0].one!r:.80} became {others[0].other!r:.80}")
    if len(others) > 1:
        parts.append(f"{len(others) - 1} more values changed")
    return "; ".join(parts) or "none"


def _speed_up(exact_s: float, fast_s: float, how: str) -> str:
    times = f"{fast_s * 1000:.3g} ms a request, and {exact_s * 1000:.3g} with exact"
    return f"{exact_s / fast_s:.2f} times {how} ({times})"


async def _measure(
    manager: PoolManager, spec: ModelSpec, sample: SampleInput, before_load: Callable[[], None]
) -> _Measured:
    crowd = spec.batch_size * BATCHES_IN_FLIGHT
    spec = dataclasses.replace(spec, queue_size=crowd, max_batch_delay_ms=0)  # A backlog fills the batches.
    pool = await manager.add(spec, at_startup=True, before_load=before_load)

    async def client() -> Reply:
        job = pool.submit(sample.request("speed"))
        reply = await join(job, await job.next_reply(), spec.max_response_size)
        if reply.status >= 400:
            raise ServingError(reply.body[:200].decode(errors="replace"), status=reply.status)
        return reply

    try:
        pool.scale(1, 1)
        await pool.wait_settled()
        await client()
        await settled_paths(pool, client)
        await time_clients([client], 0, WARM_UP_CALLS)
        alone_s = (await time_clients([client], TIMING_S, MIN_CALLS)).percentile_ms(0.5) / 1000
        answers, batched_s = (value_of(await client()), value_of(await client())), None
        if spec.batch_size > 1:
            await time_clients([client] * crowd, 0)
            batched_s = 1 / (await time_clients([client] * crowd, TIMING_S, MIN_CALLS)).requests_per_s
        return _Measured(answers, alone_s, batched_s, (await pool.described()).optimizations)
    finally:
        workers = list(pool.workers)
        await manager.remove(pool, 0)
        for worker in workers:
            await anyio.to_thread.run_sync(worker.thread.join, _STOP_S)
