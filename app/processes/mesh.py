"""One process's links to all the others, and the reports on pools that travel over them."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from functools import partial

import anyio

from app.processes.forwarding import Forwarding
from app.processes.link import PeerLink
from app.processes.parts import OWNER, Part, Report
from app.processes.pool import SpreadPool
from app.supervision.plan import MEETING, ProcessSlot
from workers.description import Description
from workers.errors import Unavailable

REPORT_EVERY_S = 0.025  # At most. Nothing is sent while nothing changes.


class ProcessMesh:
    def __init__(self, slot: ProcessSlot, processes: int) -> None:
        self.index, self.processes = slot.index, processes
        self.links: dict[int, PeerLink] = {}
        self.pools: dict[str, SpreadPool] = {}  # By key. One that is leaving stays until it has gone.
        self.on_link: Callable[[PeerLink], None] = lambda link: None  # It may add handlers.
        self.on_loss: Callable[[PeerLink], None] = lambda link: None
        self.before_reports: Callable[[], None] = lambda: None
        self._slot = slot
        self._parts: dict[str, dict[int, Part]] = {}  # A report may arrive before the pool is made here.
        self._told: dict[str, Report] = {}
        self._touched: set[SpreadPool] = set()
        self._news = asyncio.Event()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._meet)
            while True:
                await self._news.wait()
                self._news.clear()
                self.report()
                await anyio.sleep(REPORT_EVERY_S)

    def close(self) -> None:
        for link in list(self.links.values()):
            link.close()

    def parts_of(self, key: str) -> dict[int, Part]:
        return self._parts.setdefault(key, {})

    def wake(self) -> None:
        self._news.set()

    def touch(self, pool: SpreadPool) -> None:
        if pool not in self._touched:
            self._touched.add(pool)
            self._news.set()

    def forget(self, pool: SpreadPool) -> None:
        if self.pools.get(pool.key) is not pool:  # A new owner has used its key again while it was leaving.
            return
        del self.pools[pool.key]
        self._told.pop(pool.key, None)
        self._drop_part(pool.key, self.index)
        self.tell_all("report", pool.key, None)

    def tell_all(self, *message: object) -> None:
        for link in self.links.values():
            link.send(*message)

    def tell_owner(self, *message: object) -> None:
        if link := self.links.get(OWNER):
            link.send(*message)

    def report(self) -> None:
        self.before_reports()
        touched, self._touched = self._touched, set()
        for pool in [pool for pool in touched if self.pools.get(pool.key) is pool]:
            if pool.local.queue:
                pool.hand_over()
                pool.local.reconcile()
            if (report := pool.report()) != self._told.get(pool.key):
                self._told[pool.key] = report
                self.tell_all("report", pool.key, report)
            if any(report.unanswered) or any(worker.busy for worker in report.workers):
                self.touch(pool)

    async def _meet(self) -> None:
        """The supervisor sends a socket for each process that is there, or comes later."""
        supervisor, loop = self._slot.supervisor, asyncio.get_running_loop()
        self._slot.tell(MEETING)
        while True:
            await anyio.wait_readable(supervisor)
            (index,), (descriptor,), _, _ = socket.recv_fds(supervisor, 1, 1)
            sock = socket.socket(fileno=descriptor)
            sock.set_inheritable(False)
            with contextlib.suppress(OSError):  # It has died already.
                await loop.connect_accepted_socket(partial(self._new_link, index), sock)

    def _new_link(self, index: int) -> PeerLink:
        if old := self.links.get(index):  # Something that the dead process forked holds its end open.
            old.close()
            old.connection_lost(None)
        link = PeerLink(index, lambda: self._lose(link, forwarding))
        forwarding = Forwarding(link, self._pool)
        link.handlers["report"] = partial(self._on_report, index, forwarding)
        link.handlers["describe"] = self._describe
        self.links[index] = link
        self.on_link(link)
        for key, report in self._told.items():
            link.send("report", key, report)
        return link

    def _lose(self, link: PeerLink, forwarding: Forwarding) -> None:
        if self.links.get(link.index) is link:
            del self.links[link.index]
            for key in list(self._parts):
                self._drop_part(key, link.index)
            forwarding.close()
            self.on_loss(link)

    def _on_report(self, index: int, forwarding: Forwarding, key: str, report: Report | None) -> None:
        if report is None:
            return self._drop_part(key, index)
        self.parts_of(key).setdefault(index, Part(index, forwarding, report)).note(report)
        return pool.on_report() if (pool := self.pools.get(key)) else None

    def _drop_part(self, key: str, index: int) -> None:
        parts = self.parts_of(key)
        had_it = parts.pop(index, None)
        if (pool := self.pools.get(key)) and had_it:
            pool.on_report()
        elif pool is None and not parts:
            del self._parts[key]

    async def _describe(self, key: str, low: bool) -> Description:
        description = await self._pool(key).described(low=low)
        self.report()  # So that the pool that asks has it too, by the time that the answer comes.
        return description

    def _pool(self, key: str) -> SpreadPool:
        if key not in self.pools:
            raise Unavailable(f"Model {key.rpartition('#')[0]} was unregistered")
        return self.pools[key]
