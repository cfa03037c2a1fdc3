"""What every protocol's health checks report: a list of reasons, empty when all is well."""

from app.registry.registry import Registry
from workers.manager import PoolManager
from workers.pools.pool import Pool, Status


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
        pools = [pool for pool in self._answering() if not pool.healthy]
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
            if pool.starved
        ]
        return reasons + self.failed_models()

    def _answering(self) -> list[Pool]:
        """A shadow's trouble must not take the server out of a load balancer."""
        is_shadow = self._registry.is_shadow
        return [pool for pool in self._manager.pools if not is_shadow(pool.spec.name, pool.spec.version)]
