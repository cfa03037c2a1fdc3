"""What every protocol's health checks report: a list of reasons, empty when all is well."""

from app.registry.registry import Registry
from workers.pools.pool import Status
from workers.supervisor import Supervisor


class Health:
    def __init__(self, registry: Registry, supervisor: Supervisor) -> None:
        self.draining = False
        self.dead_tasks: list[str] = []
        self._registry = registry
        self._supervisor = supervisor

    def why_not_live(self) -> list[str]:
        reasons = [f"the background task {name} has died" for name in self.dead_tasks]
        return [*reasons, self._supervisor.fatal] if self._supervisor.fatal else reasons

    def failed_models(self) -> list[str]:
        pools = [pool for pool in self._supervisor.pools if not pool.healthy]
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
            for pool in self._supervisor.pools
            if pool.at_startup and not pool.has_loaded and pool.status is Status.LOADING
        ]
        return reasons + self.failed_models()
