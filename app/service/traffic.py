"""Following a model's split: which version answers a request, and the copy that its shadow gets."""

import random
import time
from dataclasses import replace
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from app.config.split import Split
from app.metrics.collector import Metrics
from app.registry.model import Model
from app.registry.registry import Registry
from app.service.rollouts.comparing import Comparisons, Recording, Verdict
from app.service.rollouts.tally import Answered, Compared, Diverted
from app.service.rollouts.watch import Rollouts
from workers import clock
from workers.errors import Preempted, QueueFull, ServingError, TimedOut
from workers.job import Job
from workers.messages import InSequence, Request
from workers.pools.pool import REFUSING, Pool, Status
from workers.spec import ModelSpec

MAX_WAITING_COPIES = 16  # Or one batch, if that is larger; and never more than half of the queue.

_random = random.Random()  # A handler's `random.seed` must not steer traffic.


def choose(rollouts: Rollouts, default: Model, split: Split) -> Model:
    """The share of a version that is missing, has failed to load or has no workers goes to the others."""
    weights = {version: weight for version, weight in split.weights.items() if weight}
    while weights:
        (version,) = _random.choices(list(weights), list(weights.values()))
        model = rollouts.registry.listed(default.name, version)
        if model and model.pool.status not in REFUSING:
            return model
        del weights[version]
        # It would otherwise never have an error. Scaling it to zero was somebody's choice, and is none.
        if model is None or (model.pool.status is Status.FAILED and (weights or model is not default)):
            rollouts.note(default.name, time.monotonic(), Diverted(version))
    return default


def keep_sequence(registry: Registry, chosen: Pool, request: Request) -> Pool:
    """The pool that has the state of the request's sequence, whatever the weights have become since."""
    pools = (model.pool for model in registry.listed_versions(chosen.spec.name))
    return next((pool for pool in (chosen, *pools) if pool.has_sequence_of(request)), chosen)


class _Pair(NamedTuple):
    """A request and its copy."""

    split: Split
    live: str  # The version that answers the client.
    shadow: ModelSpec
    request_id: str
    began: float
    aliases: list[tuple[str, str]]  # Each id of the copy's, with the request's own.


class Shadows:
    """Copies are background requests. No client waits for anything here, and nothing here raises to one."""

    _tasks: TaskGroup

    def __init__(self, rollouts: Rollouts, metrics: Metrics) -> None:
        self._registry = rollouts.registry
        self._rollouts = rollouts
        self._metrics = metrics
        self._comparisons = Comparisons()

    async def run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            await anyio.sleep_forever()

    def copy(self, answering: Pool, job: Job) -> None:
        split, request = self._registry.traffic.get(answering.spec.name), job.request
        model = split and split.shadow and self._registry.listed(answering.spec.name, split.shadow)
        # A shadow may call the version that answers, and must get no copy of its own call.
        if not (split and model) or (pool := model.pool) is answering or request.background:
            return
        pair = _Pair(split, answering.spec.version, pool.spec, request.id, time.monotonic(), [])
        placements = [pool.builder.placement, *(worker.placement for worker in pool.all_workers)]
        room = min(max(MAX_WAITING_COPIES, pool.spec.batch_size), max(pool.queue.limit // 2, 1))
        if pool.backlog >= room or pool.status is Status.IDLE or any(each.in_server for each in placements):
            self._skip(pair)
            return
        # With ids of its own, the copy's state is never taken for that of the real request or sequence.
        copy = replace(request, id=f"{request.id}-shadow", background=True)
        pair.aliases.append((copy.id, request.id))
        if sequence_id := pool.queue.sequence_id(request) or (request.sequence and request.sequence.id):
            copy.sequence = (request.sequence or InSequence())._replace(id=b"shadow-" + sequence_id)
            pair.aliases.append((copy.sequence.id.decode("latin-1"), sequence_id.decode("latin-1")))
        try:
            copied: Job | ServingError = pool.submit(copy)
        except QueueFull:
            self._skip(pair)
            return
        except ServingError as error:
            copied = error
        live, shadow = Recording(job, self._comparisons), Recording(copied, self._comparisons)
        self._tasks.start_soon(self._follow, pair, copied, live, shadow, name="shadow")

    async def _follow(
        self, pair: _Pair, copied: Job | ServingError, live: Recording, shadow: Recording
    ) -> None:
        spec = pair.shadow
        try:
            if isinstance(copied, Job):
                try:
                    await _read_to_the_end(copied, spec)
                except TimeoutError:
                    shadow.status = TimedOut.status
                except ServingError as error:
                    if isinstance(error, Preempted | QueueFull):
                        return self._skip(pair)
            self._metrics.copy_ended(spec, str(shadow.status), shadow.taken_s)
            self._rollouts.note(
                spec.name, pair.began, Answered(spec.version, shadow.status >= 500, shadow.taken_s)
            )
            del copied  # It holds the request's body, which no limit of the comparison counts.
            await live.ended.wait()
            verdict = await self._comparisons.verdict(live, shadow, pair.split, pair.aliases)
        finally:
            live.drop("skipped")
            shadow.drop("skipped")
        if live.taken_s is None or shadow.taken_s is None or verdict.result == "client_left":
            return self._count(pair, verdict)
        return self._count(pair, verdict, (live.taken_s, shadow.taken_s))

    def _skip(self, pair: _Pair) -> None:
        self._metrics.copy_ended(pair.shadow, "skipped")
        self._count(pair, Verdict("skipped"))

    def _count(self, pair: _Pair, verdict: Verdict, taken_s: tuple[float, float] | None = None) -> None:
        self._metrics.compared(pair.shadow, verdict.result, taken_s and taken_s[0])
        self._rollouts.note(
            pair.shadow.name, pair.began, Compared(pair.live, pair.request_id, verdict, taken_s)
        )


async def _read_to_the_end(job: Job, spec: ModelSpec) -> None:
    """A copy that clients keep overtaking, or an endless stream, has no client to end it."""
    with clock.fail_after(spec.startup_timeout_s + spec.response_timeout_s):
        piece = await job.next_reply()
    with clock.fail_after(spec.response_timeout_s):
        while piece.more:
            piece = await job.next_reply()
