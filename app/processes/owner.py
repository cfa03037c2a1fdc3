"""The process that holds the registry, the snapshots and the keys, and tells the others what to run."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import anyio

from app.config.settings import Settings
from app.http.routing import Endpoint
from app.processes import proxy
from app.processes.link import Link, ProcessLost
from app.processes.member import Member, SpreadManager
from app.processes.pool import OwnedPool
from app.processes.snapshot import Listing, PoolConfig, RegistrySnapshot
from app.registry.model import Model
from app.server import manager_options
from app.service.access import Access
from app.supervision.plan import ProcessSlot
from workers.errors import ServingError
from workers.failures import Failure
from workers.manager import PoolManager
from workers.pools.builder import Builder
from workers.pools.monitor import CrashMonitor
from workers.pools.pool import Pool

# How long a call waits for a follower. One that was frozen catches up as soon as it runs again.
READ_TIMEOUT_S, CHANGE_TIMEOUT_S = 2.0, 10.0

T = TypeVar("T")


class _OwningManager(SpreadManager):
    registrations: Counter[str]

    def _new_pool(self, builder: Builder, *, at_startup: bool) -> Pool:
        mesh, label = self._mesh, builder.spec.label
        self.registrations[label] += 1
        # The next owner counts the same way, and so finds the pools that the followers have kept.
        key = f"{label}#{self.registrations[label]}"
        pool = mesh.pools[key] = OwnedPool(builder, self._shared, at_startup, mesh, key, mesh.parts_of(key))
        pool.code = time.monotonic_ns()
        pool.kept_whole = bool(self._options.model_memory)  # One process keeps the budget's books.
        pool.preferred_home = (self.registrations.total() - 1) % mesh.processes
        return pool


class Owner(Member):
    def __init__(self, settings: Settings, monitor: CrashMonitor, slot: ProcessSlot) -> None:
        super().__init__(settings, monitor, slot)
        self.mesh.before_reports = self._publish_if_changed
        self.caught_up.set()
        self._published: dict[Link, dict[str, PoolConfig]] = {}
        self._orders: list[object] = []
        self._routes: list[Endpoint] = []

    def adapt(self, routes: list[Endpoint]) -> list[Endpoint]:
        self._routes = [proxy.in_step(route, self) for route in routes]
        return self._routes

    async def in_step(self, access: Access, call: Callable[[], Awaitable[T]]) -> T:
        if access in (Access.READ, Access.METRICS):
            self._publish_if_changed()
            await self._hear_from_all(READ_TIMEOUT_S)
        try:
            return await call()
        finally:
            if access in (Access.CHANGE, Access.TOKEN):
                self._publish()
                await self._hear_from_all(CHANGE_TIMEOUT_S)

    async def _hear_from_all(self, timeout_s: float) -> None:
        with anyio.move_on_after(timeout_s):
            await asyncio.gather(*map(self._catch_up, self.mesh.links.values()))

    async def _catch_up(self, link: Link) -> None:
        with contextlib.suppress(ProcessLost):
            await link.ask("catch up")

    def _new_manager(self, monitor: CrashMonitor | None) -> PoolManager:
        manager = _OwningManager(manager_options(self.settings), self.metrics, monitor, self.mesh)
        manager.registrations = Counter()
        return manager

    def _registry_changed(self) -> None:
        super()._registry_changed()
        self._orders = []
        self.mesh.wake()

    def _on_link(self, link: Link) -> None:
        super()._on_link(link)
        link.handlers |= {
            "http": lambda *request: proxy.answer(self, self._routes, *request),
            "failure": self._on_failure,
            "restart": self._on_restart,
            "counts": lambda counts: self.metrics.add_counts(counts, self.manager.pools),
        }
        self._published[link] = {}
        self._publish()

    def _on_loss(self, link: Link) -> None:
        super()._on_loss(link)
        del self._published[link]

    def _on_failure(self, key: str, failure: Failure) -> None:
        if pool := self.mesh.pools.get(key):
            pool.failures.append(failure)

    def _on_restart(self, key: str) -> None:
        if pool := self.mesh.pools.get(key):
            pool.restarts += 1

    def _publish_if_changed(self) -> None:
        if self._orders != (
            orders := [len(self.manager.pools), *(p.orders for p in self.mesh.pools.values())]
        ):
            self._orders = orders
            self._publish()

    def _publish(self) -> None:
        registry, current = self.registry, set(self.manager.pools)
        listings = {model.pool: listing for model, listing in self._listings()}
        pools = {pool: pool for pool in self.mesh.pools.values() if pool in current and pool.orders.revision}
        blueprints = {
            pool.key: PoolConfig(
                pool.spec, pool.at_startup, pool.builder.opened, pool.orders, listings.get(pool)
            )
            for pool in [*(pools[listed] for listed in listings if listed in pools), *pools.values()]
        }
        for link, known in self._published.items():
            changed = {key: blueprint for key, blueprint in blueprints.items() if known.get(key) != blueprint}
            whole = registry.started, registry.startup_errors, registry.traffic, self.keys
            link.send(
                "edition", RegistrySnapshot(list(blueprints), changed, *whole, registry.scratch.folders)
            )
            self._published[link] = blueprints

    def _listings(self) -> Iterator[tuple[Model, Listing]]:
        for model in self.registry.models(hidden=True):
            with contextlib.suppress(ServingError):  # Start-up has yet to settle its default version.
                is_default = self.registry.get(model.name) is model
                yield (
                    model,
                    Listing(
                        model.url, model.declared, model.resolved, model.hidden, model.workflow, is_default
                    ),
                )
