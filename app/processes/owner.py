"""The process that holds the registry, the snapshots and the keys, and tells the others what to run."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from app.config.settings import ModelSettings, Settings
from app.config.split import Rollback, Split
from app.http.routing import Endpoint
from app.processes import proxy
from app.processes.link import PeerLink
from app.processes.member import Member
from app.processes.parts import Assignment
from app.processes.pool import SpreadPool
from app.registry.resolve import Resolved
from app.registry.traffic import Period
from app.service.access import Access, Keys
from app.service.rollouts.tally import Event
from app.supervision.plan import ProcessSlot
from workers import clock
from workers.errors import ProcessLost, ServingError
from workers.failures import Failure
from workers.pools.monitor import CrashMonitor
from workers.spec import ModelSpec

# How long a call waits for a follower. One that was frozen catches up as soon as it runs again.
READ_TIMEOUT_S, CHANGE_TIMEOUT_S = 2.0, 10.0

T = TypeVar("T")


class Listing(NamedTuple):
    """A model's entry in the registry."""

    url: str
    declared: ModelSettings
    resolved: Resolved
    hidden: bool
    workflow: str
    is_default: bool


class PoolConfig(NamedTuple):
    spec: ModelSpec
    at_startup: bool
    opened: bool
    assignment: Assignment
    listing: Listing | None  # It is None while the model is being registered.


class RegistrySnapshot(NamedTuple):
    """What the owner publishes, so that a follower can mirror its registry."""

    keys: list[str]  # Of the pools that there are, in the registry's order.
    changed: dict[str, PoolConfig]  # Since the snapshot that this follower got last.
    started: bool
    startup_errors: dict[str, str]
    traffic: dict[str, Split]
    periods: dict[str, Period]
    rollbacks: dict[str, list[Rollback]]
    access: Keys
    scratch: list[Path]  # The owner's scratch folders, which a follower locks too.


class Owner(Member):
    def __init__(self, settings: Settings, monitor: CrashMonitor, slot: ProcessSlot) -> None:
        super().__init__(settings, monitor, slot)
        self.mesh.before_reports = self._publish_if_changed
        self.caught_up.set()
        self._published: dict[PeerLink, dict[str, PoolConfig]] = {}
        self._assignments: list[Assignment] | None = None  # Those published, unless the registry has changed.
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
        with clock.move_on_after(timeout_s):
            await asyncio.gather(*map(self._catch_up, self.mesh.links.values()))

    async def _catch_up(self, link: PeerLink) -> None:
        with contextlib.suppress(ProcessLost):
            await link.ask("catch up")

    def on_registry_change(self) -> None:
        super().on_registry_change()
        self._assignments = None
        self.mesh.wake()

    def on_link(self, link: PeerLink) -> None:
        super().on_link(link)
        link.handlers |= {
            "http": lambda *request: proxy.answer(self, self._routes, *request),
            "failures": self._on_failures,
            "counts": lambda counts: self.metrics.add_counts(counts, self.manager.pools),
            "split events": self._on_split_events,
        }
        self._published[link] = {}
        self._publish()

    def on_loss(self, link: PeerLink) -> None:
        super().on_loss(link)
        del self._published[link]

    def _on_failures(self, key: str, failures: list[Failure], restarts: int) -> None:
        if pool := self.mesh.pools.get(key):
            pool.note_failures(failures, restarts)

    def _on_split_events(self, events: list[tuple[str, float, Event]]) -> None:
        for event in events:
            self.predictions.rollouts.count(*event)

    def _publish_if_changed(self) -> None:
        assignments = [pool.assignment for pool in self.manager.spread.values()]
        if assignments != self._assignments:
            self._assignments = assignments
            self._publish()

    def _publish(self) -> None:
        registry, listings = self.registry, dict(self._listings())
        pools = {key: pool for key, pool in self.manager.spread.items() if pool.assignment.revision}
        configs = {
            key: PoolConfig(
                pool.spec, pool.at_startup, pool.builder.opened, pool.assignment, listings.get(key)
            )
            for key in [*listings, *pools]
            if (pool := pools.get(key))
        }
        for link, known in self._published.items():
            changed = {key: config for key, config in configs.items() if known.get(key) != config}
            splits = registry.traffic, registry.periods, registry.rollbacks
            rest = registry.started, registry.startup_errors, *splits, self.keys
            link.send("snapshot", RegistrySnapshot(list(configs), changed, *rest, registry.scratch.folders))
            self._published[link] = configs

    def _listings(self) -> Iterator[tuple[str, Listing]]:
        for model in self.registry.models(hidden=True):
            with contextlib.suppress(ServingError):  # Start-up has yet to settle its default version.
                is_default = self.registry.get(model.name) is model
                listing = Listing(
                    model.url, model.declared, model.resolved, model.hidden, model.workflow, is_default
                )
                yield cast(SpreadPool, model.pool).key, listing
