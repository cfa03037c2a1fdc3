"""A pool, as the policies see it."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from workers.policies import growth, sizes
from workers.policies.room import Resident
from workers.policies.sizes import Amounts, Size
from workers.pools.pool import Pool, Status
from workers.scheduling.worker import State, Worker
from workers.spec import ModelSpec


@dataclass(eq=False)
class Tenant:
    pool: Pool
    file_bytes: int = 0
    pinned: Amounts = field(default_factory=dict)  # What models that never sleep held when it last woke.
    woken_at: float = -math.inf
    busy_at: float = -math.inf  # When it was last seen with a request.
    measured_at: float = -math.inf
    batches_when_measured: int = 0
    opening: anyio.CancelScope | None = None
    memory: growth.Memory | None = None
    _loads: list[float] = field(default_factory=list)
    _window: tuple[list[int], float, int, int] = field(default_factory=lambda: ([], 0, 0, 0))

    @property
    def busy(self) -> bool:
        return self.pool.queue.in_use or any(worker.busy for worker in self.pool.workers)

    @property
    def last_used(self) -> float:
        return max(self.pool.last_used, self.pool.ready_since, self.busy_at)

    @property
    def oldest_request(self) -> float | None:
        """A management call that waits for its workers counts as one."""
        return min([*(job.arrived for job in self.pool.queue.unanswered), *self.pool.claims], default=None)

    @property
    def on_cuda(self) -> bool:
        return self.pool.builder.devices[0].startswith("cuda")

    @property
    def size(self) -> Size:
        return self.pool.size or sizes.guess(self.file_bytes, on_gpu=self.on_cuda)

    @property
    def devices(self) -> list[str]:
        """One for each worker of its target, whether that has started or not."""
        pool = self.pool
        started = [worker.device for worker in self._staying()]
        if pool.status is Status.FAILED:  # It may never load, so no room is kept for it.
            return started
        planned = list((Counter(pool.builder.planned) - Counter(started)).elements())
        return [*started, *planned, *pool.builder.devices * pool.target][: pool.target]

    def holds(self) -> Counter[str]:
        """Once its target is met."""
        loaded = sum(worker.loaded for worker in self._staying())
        return sizes.taken(self.size, self.devices, loading=len(self.devices) - loaded)

    def at_least(self) -> Counter[str]:
        return sizes.taken(self.size, self.devices[: self.pool.least])

    def returning(self) -> Counter[str]:
        """What its departing workers have yet to give back."""
        pool, staying = self.pool, self._staying()
        leaving = [w for w in [*pool.workers, *pool.stopped] if w not in staying and w.thread.is_alive()]
        kept = self.devices
        return sizes.taken(self.size, kept + [w.device for w in leaving]) - sizes.taken(self.size, kept)

    def as_resident(self) -> Resident:
        pool = self.pool
        oldest = self.oldest_request
        if self.busy and (oldest is None or pool.spec.sequence_batching):
            oldest = -math.inf  # An open sequence is lost with its worker, so it never gives way.
        scales = pool.spec.autoscale and pool.target > pool.least
        return Resident(
            name=pool.spec.label,
            holds=self.holds(),
            surplus=self.holds() - self.at_least() if scales else {},
            may_sleep=pool.may_sleep,
            last_used=self.last_used,
            oldest_request=oldest,
            ready_since=pool.ready_since if pool.status is Status.READY else math.inf,
            load_s=pool.load_s,
        )

    def sample(self, now: float) -> growth.Window | None:
        """Note its load. Returns a window when one is complete."""
        pool = self.pool
        ready = [worker for worker in pool.workers if worker.state is State.READY and not worker.outdated]
        ids, started, answered, batches = self._window
        window = None
        if len(ready) == len(pool.workers) == pool.target and ids == [worker.id for worker in ready]:
            self._loads.append(len(pool.queue.unanswered) / _capacity(ready[0]))
            window = growth.Window(
                self._loads, pool.answered - answered, pool.batches - batches, now - started
            )
            if not growth.is_complete(window, pool.target) and window.seconds < pool.spec.scale_down_after_s:
                return None
        self._loads, self._window = [], ([worker.id for worker in ready], now, pool.answered, pool.batches)
        return window

    def _staying(self) -> list[Worker]:
        staying = [w for w in self.pool.workers if w.state is not State.DRAINING and not w.outdated]
        return staying[: self.pool.target]


def _capacity(worker: Worker) -> int:
    """The requests that it can have in hand."""
    return worker.call_size * max(worker.in_flight.mode.depth, 1)


def file_bytes(spec: ModelSpec) -> int:
    """The size of the model's weights on the disk, or else of its whole folder. It blocks."""
    weights = ((spec.manifest or {}).get("model") or {}).get("serializedFile")
    root = spec.model_dir / weights if isinstance(weights, str) else spec.model_dir
    files = [root, *(Path(folder, name) for folder, _, names in os.walk(root) for name in names)]
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
