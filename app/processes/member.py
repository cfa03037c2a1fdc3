"""What the owner and a follower have in common: each is a whole server, joined to the others."""

import abc
import asyncio
import contextlib
import itertools
import signal
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, cast

import anyio

from app.config.settings import Settings
from app.http.routing import Endpoint
from app.processes.link import PeerLink
from app.processes.mesh import ProcessMesh
from app.processes.parts import OWNER
from app.processes.pool import SpreadPool
from app.server import Server
from app.service.access import Keys
from app.supervision.plan import ALIVE, ProcessSlot
from workers import clock
from workers.manager import PoolManager
from workers.pools.monitor import CrashMonitor
from workers.pools.observer import Observer
from workers.pools.pool import Pool
from workers.spec import ManagerOptions, ModelSpec

HEARTBEAT_S = 1.0


class SpreadManager(PoolManager):
    """Hands out each of its pools inside a `SpreadPool`."""

    def __init__(
        self, mesh: ProcessMesh, options: ManagerOptions, observer: Observer, monitor: CrashMonitor | None
    ) -> None:
        worker_ids = itertools.count(options.first_worker_id + mesh.index, mesh.processes)
        super().__init__(options, observer, monitor, worker_ids=worker_ids)
        self.spread: dict[str, SpreadPool] = {}  # By key. Unlike the mesh's, it has none that is leaving.
        self._mesh = mesh
        self._has_budget = bool(options.model_memory)  # One process must keep the accounts of all models.
        self._registrations = Counter[str]()

    @property
    def pools(self) -> list[Pool]:
        return cast(list[Pool], list(self.spread.values()))

    async def add(self, spec: ModelSpec, *, key: str = "", **options: Any) -> Pool:
        """A follower passes the `key` that the owner's pool has."""
        local, mesh = await super().add(spec, **options), self._mesh
        self._registrations[spec.label] += 1
        # The next owner counts the same way, and so finds the pools that the followers have kept.
        key = key or f"{spec.label}#{self._registrations[spec.label]}"
        home = (self._registrations.total() - 1) % mesh.processes
        pool = SpreadPool(local, mesh, key, home=home, kept_whole=self._has_budget)
        self.spread[key] = mesh.pools[key] = pool
        return cast(Pool, pool)

    async def replace(self, pool: Any, spec: ModelSpec) -> None:
        await super().replace(pool.local, spec)
        pool.replaced()

    async def remove(self, pool: Any, timeout_s: float) -> None:
        del self.spread[pool.key]
        deadline = clock.now() + timeout_s
        try:
            pool.scale(0, 0)
            if pool.handed_over:  # The local pool has to stay, in case one of those jobs comes back.
                with clock.move_on_after(timeout_s):
                    await pool.wait_settled()
            await super().remove(pool.local, timeout_s)
            with clock.move_on_after(deadline - clock.now()):  # The other parts still use the model's files.
                await pool.wait_settled()
        finally:
            self._mesh.forget(pool)


class Member(Server, abc.ABC):
    manager: SpreadManager

    def __init__(
        self, settings: Settings, monitor: CrashMonitor, slot: ProcessSlot, keys: Keys | None = None
    ) -> None:
        self._slot = slot
        self.mesh = ProcessMesh(slot, settings.processes)
        self.mesh.on_link, self.mesh.on_loss = self.on_link, self.on_loss
        self.caught_up = asyncio.Event()  # It knows the keys, and can take connections.
        self._finished: set[int] = set()  # The processes that have answered their last client.
        self._all_finished = asyncio.Event()
        super().__init__(settings, monitor, keys=keys, make_manager=partial(SpreadManager, self.mesh))
        self.failures.notes_stop &= slot.index == OWNER
        self.calls.share_waits = partial(self.mesh.tell_all, "waits")

    @abc.abstractmethod
    def adapt(self, routes: list[Endpoint]) -> list[Endpoint]:
        """The routes as this process answers them."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with super().running():
                self.spawn("links", self.mesh.run)
                self.spawn("heartbeat", self._beat)
                yield
                await self._wait_for_the_others()
        finally:
            self.mesh.close()

    def on_link(self, link: PeerLink) -> None:
        link.handlers["troubles"] = partial(self.health.elsewhere.__setitem__, link.index)
        link.handlers["waits"] = partial(self.calls.waits_elsewhere.__setitem__, link.index)
        link.handlers["finished"] = partial(self._on_finished, link.index)

    def on_loss(self, link: PeerLink) -> None:
        self.health.elsewhere.pop(link.index, None)
        self.calls.waits_elsewhere.pop(link.index, None)
        self._check_finished()

    async def _beat(self) -> None:
        while True:
            await anyio.sleep(HEARTBEAT_S)
            self._slot.tell(ALIVE)
            if troubles := self.health.own_troubles():  # Only a restart ends them.
                self.mesh.tell_all("troubles", troubles)

    async def _wait_for_the_others(self) -> None:
        """Their clients may still need our workers."""
        self._finished.add(self.mesh.index)
        self.mesh.tell_all("finished")
        self._check_finished()
        with clock.move_on_after(self.settings.shutdown_timeout + 2):
            await self._all_finished.wait()

    def _on_finished(self, index: int) -> None:
        self._finished.add(index)
        self._check_finished()
        if not self.health.draining:  # To stop one process on purpose is to stop the server.
            signal.raise_signal(signal.SIGTERM)

    def _check_finished(self) -> None:
        if self._finished >= {self.mesh.index, *self.mesh.links}:
            self._all_finished.set()
