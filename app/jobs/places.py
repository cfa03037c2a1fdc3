"""How many jobs a model or a workflow can start at once, and why it can start none.

A job that is handed to a pool counts as running, and a crash may then fail it. So a pool gets no more jobs
than its workers can begin, and the rest stay in the store.
"""

from dataclasses import dataclass

from app.jobs.job import Target
from app.registry.registry import Registry
from app.workflows.registry import Workflows
from workers.errors import BadRequest, ServingError, Unavailable
from workers.handling.modes import choose_mode
from workers.pools.pool import Pool, Status
from workers.scheduling.worker import State

AHEAD_S = 0.05  # How much more work a pool is handed, if its handler may be repeated.


@dataclass(frozen=True)
class Places:
    count: int
    pool: Pool | None = None  # The jobs of every target with this pool share the places.
    repeatable: bool = False
    version: str | None = None  # The one that will answer, if only one can.
    obstacle: ServingError | None = None  # Why the jobs wait, if it is not for their turn.

    @property
    def is_occupied(self) -> bool:
        """Whether a job would have to wait for online requests."""
        if not (self.pool and self.pool.queue.load(low=False)):
            return False
        ready = [worker for worker in self.pool.workers if worker.state is State.READY]
        return bool(ready) and all(
            worker.busy and worker.in_flight.mode.executor in ("inline", "staged") for worker in ready
        )


class Targets:
    def __init__(self, registry: Registry, workflows: Workflows) -> None:
        self._registry = registry
        self._workflows = workflows

    def check(self, target: Target) -> None:
        """Raises ServingError if it is not there, or takes no jobs."""
        for pool in self._pools(target):
            if pool.spec.sequence_batching:
                raise BadRequest(
                    f"Model {pool.spec.label} has sequenceBatching, which cannot go with jobs "
                    "(Prefer: respond-async): a sequence's state does not outlast a restart"
                )

    def places(self, target: Target) -> Places:
        try:
            if not self._registry.started:
                raise Unavailable("The models are being opened")
            pools = self._pools(target)
        except ServingError as error:
            return Places(0, obstacle=error)
        # A workflow needs each of its nodes, and a split any one of its versions.
        counts = {pool: _places_of(pool) for pool in pools}
        pool = (min if target.is_workflow else max)(counts, key=counts.__getitem__)
        repeatable = all(each.builder.mode.repeatable for each in pools)
        version = pool.spec.version if len(pools) == 1 and not target.is_workflow else None
        return Places(counts[pool], pool, repeatable, version, _obstacle(pool))

    def _pools(self, target: Target) -> list[Pool]:
        if target.is_workflow:
            return [model.pool for model in self._workflows.get(target.name).models.values()]
        registry, default = self._registry, self._registry.get(target.name, target.version)
        split = registry.traffic.get(target.name) if target.version is None else None
        weights = split.weights if split else {}
        weighted = [model for model in registry.listed_versions(target.name) if weights.get(model.version)]
        return [model.pool for model in weighted or [default]]


def _places_of(pool: Pool) -> int:
    status, spec = pool.status, pool.spec
    if status is not Status.READY:  # A model that is asleep, or that failed to wake, waits to be asked for.
        return int(status is Status.SLEEPING or (status is Status.FAILED and not pool.target))
    # Choosing a mode reads the disk, so that is left for a model whose workers are all in other processes.
    modes = (worker.in_flight.mode for worker in pool.workers if worker.state is State.READY)
    mode = next(modes, None) or choose_mode(spec, pool.description)
    workers = sum(worker.state is State.READY for worker in pool.all_workers)
    if spec.autoscale and workers < pool.max_workers:
        workers += 1  # It grows only while requests wait.
    each = mode.low_slots if mode.executor == "stepped" else mode.low_slots * mode.call_size
    if mode.repeatable and pool.handler_s:  # A crash costs these nothing, so quick ones share their commits.
        each *= 1 + int(AHEAD_S * pool.batches / pool.handler_s)
    return min(workers * each, pool.queue.limit)


def _obstacle(pool: Pool) -> ServingError | None:
    if pool.status in (Status.IDLE, Status.FAILED):
        return pool.refusal()
    return Unavailable(f"Model {pool.spec.label} is loading") if pool.status is Status.LOADING else None
