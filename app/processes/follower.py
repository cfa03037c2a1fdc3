"""A process that runs the workers that the owner gives it, and answers predictions for every model."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import anyio

from app.config.settings import Settings
from app.http.routing import Endpoint
from app.processes import proxy
from app.processes.link import PeerLink
from app.processes.member import Member
from app.processes.owner import PoolConfig, RegistrySnapshot
from app.processes.parts import OWNER
from app.registry.model import Model
from app.service.access import Keys
from app.service.rollouts.tally import Event
from app.sources.scratch import SharedLocks
from app.supervision.folders import sweep
from app.supervision.plan import ProcessSlot
from workers import clock
from workers.errors import Unavailable
from workers.pools.monitor import CrashMonitor
from workers.pools.pool import Pool

log = logging.getLogger("relight")

OWNER_WAIT_S = 60.0  # How long a call that only the owner can answer waits for it to come back.
RETRY_S = 1.0
SPLIT_EVENTS_S = 0.02  # How long they gather, so that the owner is not woken for each request.


class Follower(Member):
    def __init__(self, settings: Settings, monitor: CrashMonitor, slot: ProcessSlot) -> None:
        left_to_owner = {"disable_system_metrics": True, "model_memory": 0, "gpu_memory": 0}
        no_keys = Keys(Settings(authorization="off"))  # It takes no connection before it has the owner's.
        super().__init__(settings.model_copy(update=left_to_owner), monitor, slot, no_keys)
        self._snapshot: RegistrySnapshot | None = None
        self._configs: dict[str, PoolConfig] = {}
        self._following: set[str] = set()  # The keys of its pools that are not being removed.
        self._behind, self._in_step, self._has_owner = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._scratch_locks = SharedLocks()
        self._split_events: list[tuple[str, float, Event]] = []
        self.predictions.rollouts.deliver = self._gather_split_event

    def adapt(self, routes: list[Endpoint]) -> list[Endpoint]:
        return [proxy.to_owner(route, number, self._owner) for number, route in enumerate(routes)]

    @contextlib.contextmanager
    def deploying(self) -> Iterator[None]:
        self.spawn("mirror", self._follow)
        self.spawn("housekeeping", self._every_second)
        with contextlib.closing(self._scratch_locks):
            yield

    def on_link(self, link: PeerLink) -> None:
        super().on_link(link)
        if link.index == OWNER:
            link.handlers |= {"snapshot": self._on_snapshot, "catch up": self._catch_up}
            self._has_owner.set()

    def on_loss(self, link: PeerLink) -> None:
        super().on_loss(link)
        if link.index == OWNER:
            self._has_owner.clear()

    async def _owner(self) -> PeerLink:
        with clock.move_on_after(OWNER_WAIT_S):
            while OWNER not in self.mesh.links:
                await self._has_owner.wait()
            return self.mesh.links[OWNER]
        raise Unavailable(f"The server process that manages the models has been away for {OWNER_WAIT_S:g} s")

    def _on_snapshot(self, snapshot: RegistrySnapshot) -> None:
        known = self._configs | snapshot.changed
        self._snapshot, self._configs = snapshot, {key: known[key] for key in snapshot.keys}
        self.keys, self.predictions.without_keys = snapshot.access, snapshot.access.without_keys
        self._scratch_locks.acquire(snapshot.scratch)
        self._in_step.clear()
        self._behind.set()

    async def _catch_up(self) -> None:
        await self._in_step.wait()
        self.mesh.report()
        self._send_counts()
        self._send_split_events()

    def _gather_split_event(self, name: str, began: float, event: Event) -> None:
        if not self._split_events:
            asyncio.get_running_loop().call_later(SPLIT_EVENTS_S, self._send_split_events)
        self._split_events.append((name, began, event))

    def _send_split_events(self) -> None:
        events, self._split_events = self._split_events, []
        if events:
            self.mesh.tell_owner("split events", events)

    async def _follow(self) -> None:
        while True:
            await self._behind.wait()
            self._behind.clear()
            assert self._snapshot is not None
            await self._apply(self._snapshot, self._configs)
            self.caught_up.set()
            if not self._behind.is_set():
                self._in_step.set()

    async def _apply(self, snapshot: RegistrySnapshot, configs: dict[str, PoolConfig]) -> None:
        for key, config in configs.items():
            try:
                await self._set_up(key, config)
            except Exception as error:  # The owner could do it, so its files have probably just gone.
                log.warning("Cannot set it up here, and will try again: %s", error, extra={"model": key})
                asyncio.get_running_loop().call_later(RETRY_S, self._behind.set)
        if self.registry.started and not snapshot.started:
            return  # A new owner is still opening the models, and we go on serving what the last one had.
        pools, models = self.manager.spread, []
        opener = self.registry.opener(from_api=False, at_startup=False)
        for key, config in configs.items():
            if config.listing and key in pools:
                url, declared, resolved, hidden, workflow, is_default = config.listing
                pool = cast(Pool, pools[key])
                models.append((Model(url, pool, declared, resolved, opener, hidden, workflow), is_default))
        self.registry.mirror(
            models,
            startup_errors=snapshot.startup_errors,
            traffic=snapshot.traffic,
            periods=snapshot.periods,
            rollbacks=snapshot.rollbacks,
            started=snapshot.started,
        )
        for key in self._following - configs.keys():
            self._following.remove(key)
            self.spawn("removal", self.manager.remove, pools[key], self.settings.unregister_model_timeout)

    async def _set_up(self, key: str, config: PoolConfig) -> None:
        if key not in self._following:
            await self.manager.add(config.spec, key=key, at_startup=config.at_startup, opened=config.opened)
            self._following.add(key)
        elif self.manager.spread[key].assignment.code != config.assignment.code:
            await self.manager.replace(self.manager.spread[key], config.spec)
        if (pool := self.manager.spread[key]).assignment != config.assignment:
            pool.configure(config.spec)
            pool.follow(config.assignment)
            pool.on_report()

    async def _every_second(self) -> None:
        while True:
            await anyio.sleep(1)
            self._send_counts()  # So a second of its metrics is lost if the process dies.
            # A dead owner's files stay until every worker here runs from those of its successor.
            if self._snapshot and (old := self._scratch_locks.folders.difference(self._snapshot.scratch)):
                self._scratch_locks.release(unused := old - self._folders_in_use())
                await anyio.to_thread.run_sync(sweep, unused)

    def _folders_in_use(self) -> set[Path]:
        pools = self.mesh.pools.values()
        specs = [pool.spec for pool in pools] + [worker.spec for pool in pools for worker in pool.workers]
        return {folder for spec in specs for path in spec.paths for folder in (path, *path.parents)}

    def _send_counts(self) -> None:
        if OWNER in self.mesh.links:
            self.mesh.tell_owner("counts", self.metrics.take_counts())
            self.metrics.keep_only(cast(Iterable[Pool], self.mesh.pools.values()))
