"""What every protocol's health checks report: a list of reasons, empty when all is well."""

from app.registry.registry import Registry
from workers import clock
from workers.manager import PoolManager
from workers.pools.pool import Pool, Status
from workers.scaling.tenant import loads_to_wake


def can_answer(pool: Pool) -> bool:
    """Whether a model counts as ready: it has a ready worker, or is asleep or waking as it was meant to."""
    status = pool.status
    return status in (Status.READY, Status.SLEEPING) or (status is Status.LOADING and loads_to_wake(pool))


def is_healthy(pool: Pool) -> bool:
    """A model that failed to wake may be fine at its next request, so requests must keep coming."""
    expected = pool.target and (pool.has_loaded or pool.at_startup) and not loads_to_wake(pool)
    return pool.status is not Status.FAILED or not expected


def _is_starved(pool: Pool) -> bool:
    """Requests wait, and it has had no ready worker for as long as a load may take."""
    too_long = clock.now() - pool.unready_since > pool.spec.startup_timeout_s
    return too_long and bool(pool.queue) and pool.status is not Status.READY


class Health:
    def __init__(self, registry: Registry, manager: PoolManager) -> None:
        self.draining = False
        self.dead_tasks: list[str] = []
        self.elsewhere: dict[int, list[str]] = {}  # The troubles of the server's other processes.
        self._registry = registry
        self._manager = manager

    def why_not_live(self) -> list[str]:
        return [reason for troubles in (self.own_troubles(), *self.elsewhere.values()) for reason in troubles]

    def own_troubles(self) -> list[str]:
        reasons = [f"the background task {name} has died" for name in self.dead_tasks]
        return [*reasons, self._manager.fatal] if self._manager.fatal else reasons

    def failed_models(self) -> list[str]:
        pools = [pool for pool in self._answering() if not is_healthy(pool)]
        return [
            *(f"model {name} could not be opened" for name in self._registry.startup_errors),
            *(f"model {pool.spec.label} has no worker, and its last load failed" for pool in pools),
        ]

    def why_not_ready(self) -> list[str]:
        if self.draining:
            return ["the server is shutting down"]
        reasons = [] if self._registry.started else ["the models are being opened"]
        reasons += [
            f"model {pool.spec.label} is loading"
            for pool in self._answering()
            if pool.at_startup
            and not pool.has_loaded
            and pool.status is Status.LOADING
            and not pool.spec.lazy
        ]
        reasons += [
            f"model {pool.spec.label} has had no ready worker for its startupTimeout, and requests wait"
            for pool in self._answering()
            if _is_starved(pool)
        ]
        return reasons + self.failed_models()

    def _answering(self) -> list[Pool]:
        """Neither a shadow nor a version that was rolled back may take the server out of a load balancer."""
        registry = self._registry
        return [
            pool
            for pool in self._manager.pools
            if not registry.is_shadow(pool.spec.name, pool.spec.version)
            and all(each.version != pool.spec.version for each in registry.rollbacks.get(pool.spec.name, ()))
        ]
