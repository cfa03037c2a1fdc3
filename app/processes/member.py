"""What the owner and a follower have in common: each is a whole server, joined to the others."""

import abc
import asyncio
import contextlib
import itertools
import signal
from collections.abc import AsyncIterator, Iterator
from functools import partial

import anyio

from app.config.settings import Settings
from app.http.routing import Endpoint
from app.processes.link import Link
from app.processes.mesh import Mesh
from app.processes.pool import SpreadPool
from app.server import Server
from app.supervision.plan import ALIVE, ProcessSlot
from workers.manager import PoolManager
from workers.pools.monitor import CrashMonitor
from workers.pools.observer import Observer
from workers.pools.pool import Pool
from workers.spec import ManagerOptions

HEALTH_EVERY_S = 1.0


class SpreadManager(PoolManager):
    def __init__(
        self, options: ManagerOptions, observer: Observer, monitor: CrashMonitor | None, mesh: Mesh
    ) -> None:
        super().__init__(options, observer, monitor)
        self._mesh = mesh

    async def remove(self, pool: Pool, timeout_s: float) -> None:
        assert isinstance(pool, SpreadPool)
        try:
            await super().remove(pool, timeout_s)
        finally:
            self._mesh.forget(pool)

    def _worker_ids(self) -> Iterator[int]:
        return itertools.count(self._options.first_worker_id + self._mesh.index, self._mesh.processes)


class Member(Server, abc.ABC):
    def __init__(self, settings: Settings, monitor: CrashMonitor, slot: ProcessSlot) -> None:
        self._slot = slot
        self.mesh = Mesh(slot, settings.processes)
        self.mesh.on_link, self.mesh.on_loss = self._on_link, self._on_loss
        self.caught_up = asyncio.Event()  # It knows the keys, and can take connections.
        self._finished: set[int] = set()  # The processes that have answered their last client.
        self._all_finished = asyncio.Event()
        super().__init__(settings, monitor)

    @abc.abstractmethod
    def adapt(self, routes: list[Endpoint]) -> list[Endpoint]:
        """The routes as this process answers them."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with super().running():
                self.spawn("links", self.mesh.run)
                self.spawn("shared health", self._share_health)
                yield
                await self._outlast_the_others()
        finally:
            self.mesh.close()

    def _on_link(self, link: Link) -> None:
        link.handlers["troubles"] = partial(self.health.elsewhere.__setitem__, link.index)
        link.handlers["finished"] = partial(self._on_finished, link.index)

    def _on_loss(self, link: Link) -> None:
        self.health.elsewhere.pop(link.index, None)
        self._check_finished()

    async def _share_health(self) -> None:
        while True:
            await anyio.sleep(HEALTH_EVERY_S)
            self._slot.tell(ALIVE)
            if troubles := self.health.own_troubles():  # They never mend.
                self.mesh.tell_all("troubles", troubles)

    async def _outlast_the_others(self) -> None:
        """Their clients may still need our workers."""
        self._finished.add(self.mesh.index)
        self.mesh.tell_all("finished")
        self._check_finished()
        with anyio.move_on_after(self.settings.shutdown_timeout + 2):
            await self._all_finished.wait()

    def _on_finished(self, index: int) -> None:
        self._finished.add(index)
        self._check_finished()
        if not self.health.draining:  # To stop one process on purpose is to stop the server.
            signal.raise_signal(signal.SIGTERM)

    def _check_finished(self) -> None:
        if self._finished >= {self.mesh.index, *self.mesh.links}:
            self._all_finished.set()
