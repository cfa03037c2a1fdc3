"""Following a model's split: which version answers a request, and the copy that its shadow gets."""

import random
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from app.config.split import Split
from app.metrics.collector import Metrics
from app.registry.model import Model
from app.registry.registry import Registry
from workers import clock
from workers.errors import Preempted, ServingError, TimedOut
from workers.job import Job
from workers.messages import InSequence, Request
from workers.pools.pool import REFUSING, Pool

MAX_WAITING_COPIES = 16  # Or one batch, if that is larger; and never more than half of the queue.

_random = random.Random()  # A handler's `random.seed` must not steer traffic.


def choose(registry: Registry, default: Model, split: Split) -> Model:
    """The share of a version that is missing, has failed to load or has no workers goes to the others."""
    listed = (registry.listed(default.name, version) for version, weight in split.weights.items() if weight)
    able = [model for model in listed if model and model.pool.status not in REFUSING]
    return _random.choices(able, [split.weights[model.version] for model in able])[0] if able else default


def keep_sequence(registry: Registry, chosen: Pool, request: Request) -> Pool:
    """The pool that has the state of the request's sequence, whatever the weights have become since."""
    pools = (model.pool for model in registry.listed_versions(chosen.spec.name))
    return next((pool for pool in (chosen, *pools) if pool.has_sequence_of(request)), chosen)


class Shadows:
    """Copies are background requests. No client waits for anything here, and nothing here raises to one."""

    _tasks: TaskGroup

    def __init__(self, registry: Registry, metrics: Metrics) -> None:
        self._registry = registry
        self._metrics = metrics

    async def run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            await anyio.sleep_forever()

    def copy(self, answering: Pool, request: Request) -> None:
        split = self._registry.traffic.get(answering.spec.name)
        model = split and split.shadow and self._registry.listed(answering.spec.name, split.shadow)
        # A shadow may call the version that answers, and must get no copy of its own call.
        if not model or (pool := model.pool) is answering or request.background:
            return
        placements = [pool.builder.placement, *(worker.placement for worker in pool.all_workers)]
        room = min(max(MAX_WAITING_COPIES, pool.spec.batch_size), max(pool.queue.limit // 2, 1))
        if pool.backlog >= room or any(placement.in_server for placement in placements):
            self._metrics.copy_ended(pool.spec, "skipped")
            return
        # With ids of its own, the copy's state is never taken for that of the real request or sequence.
        sequence = request.sequence
        if sequence_id := pool.queue.sequence_id(request) or (sequence and sequence.id):
            sequence = (sequence or InSequence())._replace(id=b"shadow-" + sequence_id)
        try:
            job = pool.submit(replace(request, id=f"{request.id}-shadow", sequence=sequence, background=True))
        except ServingError as error:
            self._metrics.copy_ended(pool.spec, str(error.status))
        else:
            self._tasks.start_soon(self._drop_reply, pool, job, name="shadow")

    async def _drop_reply(self, pool: Pool, job: Job) -> None:
        spec = pool.spec
        try:
            # A copy that clients keep overtaking, or an endless stream, has no client to end it.
            with clock.fail_after(spec.startup_timeout_s + spec.response_timeout_s):
                piece = await job.next_reply()
            with clock.fail_after(spec.response_timeout_s):
                while piece.more:
                    piece = await job.next_reply()
            status = str(job.status)
        except ServingError as error:
            status = "skipped" if isinstance(error, Preempted) else str(error.status)
        except TimeoutError:
            status = str(TimedOut.status)
        self._metrics.copy_ended(spec, status)
