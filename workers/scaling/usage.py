"""A pool's memory and last use, as the description, the metrics and the console give them."""

from typing import NamedTuple

from workers.policies import sizes
from workers.pools.pool import Pool


class Usage(NamedTuple):
    memory_bytes: int
    gpu_memory_bytes: int  # On all its devices together.
    awake_memory_bytes: int | None  # With its least workers. None until it has loaded.
    last_used: float | None  # In seconds since the epoch.


def usage_of(pool: Pool) -> Usage:
    measured = [(worker.size, worker.device) for worker in pool.all_workers if worker.size]
    return Usage(
        sum(size.own for size, _ in measured) + max((size.shared for size, _ in measured), default=0),
        sum(size.gpu * len(sizes.gpus_of(device)) for size, device in measured),
        sizes.taken(pool.size, ["cpu"] * max(pool.min_workers, 1))[sizes.MEMORY] if pool.size else None,
        pool.used_at,
    )
