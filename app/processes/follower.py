"""A process that runs the workers that the owner gives it, and answers predictions for every model."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import anyio

from app.config.settings import Settings
from app.http.routing import Endpoint
from app.processes import proxy
from app.processes.link import Link
from app.processes.member import Member, SpreadManager
from app.processes.pool import SpreadPool
from app.processes.shares import OWNER
from app.processes.snapshot import PoolConfig, RegistrySnapshot
from app.registry.model import Model
from app.registry.registry import Registry
from app.server import manager_options
from app.service.access import Keys
from app.sources.scratch import SharedLocks, sweep
from app.supervision.plan import ProcessSlot
from workers.errors import Unavailable
from workers.manager import PoolManager
from workers.pools.builder import Builder
from workers.pools.monitor import CrashMonitor
from workers.pools.pool import Pool

log = logging.getLogger("relight")

COUNTS_EVERY_S = 1.0  # This much of its metrics is lost if the process dies.
OWNER_WAIT_S = 60.0  # How long a call that only the owner can answer waits for it to come back.
RETRY_S = 1.0
RELEASE_EVERY_S = 1.0


class _FollowingManager(SpreadManager):
    runs_policies = False  # Only the owner puts models to sleep and scales them.
    next_key = ""  # Pools are made one at a time.

    def _new_pool(self, builder: Builder, *, at_startup: bool) -> Pool:
        mesh, key = self._mesh, self.next_key
        pool = mesh.pools[key] = SpreadPool(builder, self._shared, at_startup, mesh, key, mesh.parts_of(key))
        return pool


class Mirror(Registry):
    """The owner's catalog. Only the owner opens files or changes anything."""

    def show(self, edition: RegistrySnapshot, pools: list[tuple[Pool, PoolConfig]]) -> None:
        self._versions, self._defaults = {}, {}
        opener = self.opener(from_api=False, at_startup=False)
        for pool, blueprint in pools:
            if blueprint.listing:
                url, declared, resolved, hidden, workflow, is_default = blueprint.listing
                self._list(
                    Model(url, pool, declared, resolved, opener, hidden, workflow), as_default=is_default
                )
        self.startup_errors, self.traffic = edition.startup_errors, edition.traffic
        if edition.started:
            self.started = True
            self._startup_ended.set()


class Follower(Member):
    manager: _FollowingManager
    registry: Mirror

    def __init__(self, settings: Settings, monitor: CrashMonitor, slot: ProcessSlot) -> None:
        owners_alone = {"disable_system_metrics": True, "model_memory": 0, "gpu_memory": 0}
        super().__init__(settings.model_copy(update=owners_alone), monitor, slot)
        self._edition: RegistrySnapshot | None = None
        self._blueprints: dict[str, PoolConfig] = {}
        self._pools: dict[str, SpreadPool] = {}
        self._behind, self._in_step, self._has_owner = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._scratch_locks = SharedLocks()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with contextlib.closing(self._scratch_locks):
            async with super().running():
                yield

    def adapt(self, routes: list[Endpoint]) -> list[Endpoint]:
        return [proxy.to_owner(route, number, self._owner) for number, route in enumerate(routes)]

    def _new_keys(self) -> Keys:
        return Keys(Settings(authorization="off"))  # It takes no connection before it has the owner's.

    def _new_manager(self, monitor: CrashMonitor | None) -> PoolManager:
        return _FollowingManager(manager_options(self.settings), self.metrics, monitor, self.mesh)

    def _new_registry(self) -> Registry:
        return Mirror(self.settings, self.manager)

    @contextlib.contextmanager
    def _deploying(self) -> Iterator[None]:
        self.spawn("mirror", self._follow)
        self.spawn("counts", self._send_counts_regularly)
        self.spawn("scratch folders", self._release_old_folders)
        yield

    def _on_link(self, link: Link) -> None:
        super()._on_link(link)
        if link.index == OWNER:
            link.handlers |= {"edition": self._on_edition, "catch up": self._catch_up}
            self._has_owner.set()

    def _on_loss(self, link: Link) -> None:
        super()._on_loss(link)
        if link.index == OWNER:
            self._has_owner.clear()

    async def _owner(self) -> Link:
        with anyio.move_on_after(OWNER_WAIT_S):
            while OWNER not in self.mesh.links:
                await self._has_owner.wait()
            return self.mesh.links[OWNER]
        raise Unavailable(f"The server process that manages the models has been away for {OWNER_WAIT_S:g} s")

    def _on_edition(self, edition: RegistrySnapshot) -> None:
        known = self._blueprints | edition.changed
        self._edition, self._blueprints = edition, {key: known[key] for key in edition.keys}
        self.keys = edition.access
        self._scratch_locks.acquire(edition.scratch)
        self._in_step.clear()
        self._behind.set()

    async def _catch_up(self) -> None:
        await self._in_step.wait()
        self.mesh.report()
        self._send_counts()

    async def _follow(self) -> None:
        while True:
            await self._behind.wait()
            self._behind.clear()
            assert self._edition is not None
            await self._apply(self._edition, self._blueprints)
            self.caught_up.set()
            if not self._behind.is_set():
                self._in_step.set()

    async def _apply(self, edition: RegistrySnapshot, blueprints: dict[str, PoolConfig]) -> None:
        for key, blueprint in blueprints.items():
            try:
                await self._obey(key, blueprint)
            except Exception as error:  # The owner could do it, so its files have probably just gone.
                log.warning("Cannot set it up here, and will try again: %s", error, extra={"model": key})
                asyncio.get_running_loop().call_later(RETRY_S, self._behind.set)
        if self.registry.started and not edition.started:
            return  # A new owner is still opening the models, and we go on serving what the last one had.
        pools = self._pools
        self.registry.show(edition, [(pools[key], each) for key, each in blueprints.items() if key in pools])
        for key in pools.keys() - blueprints.keys():
            (pool := pools.pop(key)).leaving = True
            self.spawn("removal", self.manager.remove, pool, self.settings.unregister_model_timeout)

    async def _obey(self, key: str, blueprint: PoolConfig) -> None:
        if (pool := self._pools.get(key)) is None:
            self.manager.next_key = key
            await self.manager.add(blueprint.spec, at_startup=blueprint.at_startup, opened=blueprint.opened)
            pool = self._pools[key] = self.mesh.pools[key]
        elif pool.orders.code != blueprint.orders.code:
            await self.manager.replace(pool, blueprint.spec)
        if pool.orders != blueprint.orders:
            pool.configure(blueprint.spec)
            pool.follow(blueprint.orders)
            pool.hear()

    async def _release_old_folders(self) -> None:
        """A dead owner's files stay until every worker here runs from those of its successor."""
        while True:
            await anyio.sleep(RELEASE_EVERY_S)
            if self._edition and (old := self._scratch_locks.folders.difference(self._edition.scratch)):
                self._scratch_locks.release(unused := old - self._folders_in_use())
                await anyio.to_thread.run_sync(sweep, unused)

    def _folders_in_use(self) -> set[Path]:
        pools = self.mesh.pools.values()
        specs = [pool.spec for pool in pools] + [worker.spec for pool in pools for worker in pool.workers]
        return {folder for spec in specs for path in spec.paths for folder in (path, *path.parents)}

    async def _send_counts_regularly(self) -> None:
        while True:
            await anyio.sleep(COUNTS_EVERY_S)
            self._send_counts()

    def _send_counts(self) -> None:
        if OWNER in self.mesh.links:
            self.mesh.tell_owner("counts", self.metrics.take_counts())
            self.metrics.keep_only(self.mesh.pools.values())
