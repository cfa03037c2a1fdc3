"""The one task that keeps time for every pool. It detects what is late or stuck, and tells the pool."""

import contextlib
from collections.abc import Callable
from typing import TypeVarTuple
from weakref import WeakKeyDictionary

import anyio
import psutil

from workers import clock
from workers.logs import log
from workers.placement import rules
from workers.pools.builder import Shared
from workers.pools.gil import HogDetector, StallDetector
from workers.pools.pool import Pool
from workers.scheduling.worker import Worker

STUCK_AFTER_S = 0.5  # How long an interrupted thread has to end.
MEMORY_CHECK_S = 1.0

Args = TypeVarTuple("Args")


class Watchdog:
    def __init__(self, pools: Callable[[], list[Pool]], shared: Shared) -> None:
        self.fatal = ""  # Why only a restart of the server can help.
        self.draining = False
        self._stalls, self._hogs = StallDetector(shared.monitor), HogDetector()
        self._pools = pools
        self._shared = shared
        self._overdue_at: WeakKeyDictionary[Worker, float] = WeakKeyDictionary()
        self._next_memory_check = 0.0

    async def run(self) -> None:
        clock.tick()
        try:
            while True:
                await anyio.sleep(clock.TICK_S)
                self._tick(clock.tick())
        finally:
            clock.tick(last=True)

    def _tick(self, paused_s: float) -> None:
        pools = self._pools()
        self.guarded(self._check_threads, pools, paused_s)
        # First, so that a batch that has finished is not taken for overdue.
        self.guarded(self._drain_inbox)
        now = clock.now()
        for pool in pools:
            if not pool.at_rest:
                self.guarded(self._check, pool, now)
        if now >= self._next_memory_check:
            self._next_memory_check = now + MEMORY_CHECK_S
            self.guarded(_recycle_large, pools)

    def guarded(self, check: Callable[[*Args], None], *args: *Args) -> None:
        """A bug of ours fails /livez. The other checks go on until the server is restarted."""
        try:
            check(*args)
        except Exception as error:
            if not self.fatal:
                log.exception("The watchdog failed")
            self.fatal = f"the watchdog failed with {type(error).__name__}"

    def _drain_inbox(self) -> None:
        inbox = self._shared.inbox
        inbox.drain()
        error, inbox.error = inbox.error, None
        if error is not None:
            raise error

    def _check_threads(self, pools: list[Pool], paused_s: float) -> None:
        workers = {worker: pool for pool in pools for worker in pool.workers}
        stalled_s, culprits = self._stalls.check(list(workers))
        for worker in culprits:
            # The clock has left the stall out, which is right only for the other workers.
            worker.in_flight.charge(paused_s)
            workers[worker].on_stall(worker, stalled_s)
        # This gives up the GIL, so it comes last: a stall that began here would be missing from `paused_s`.
        for hog in self._hogs.check(list(workers)):
            workers[hog].move(rules.HOGGED)

    def _check(self, pool: Pool, now: float) -> None:
        for worker in [worker for worker in pool.workers if now >= worker.deadline]:
            self._overdue_at[worker] = now
            pool.on_overdue(worker)
        for worker in list(pool.workers):
            if worker.runner.asked_to_leave and not self.draining:
                pool.recycle(worker, "SIGTERM")
        pool.reconcile()
        stuck = sum(
            not worker.runner.killable and now - self._overdue_at.get(worker, now) > STUCK_AFTER_S
            for worker in pool.stopped
        )
        if stuck:
            pool.builder.expect_move()
        if stuck < self._shared.options.max_stuck_threads:
            return
        pool.move(rules.WOULD_NOT_STOP)
        if pool.spec.isolation == "thread" and not self.fatal:
            self.fatal = (
                f"model {pool.spec.label} has {stuck} stuck threads, and its isolation is set to thread"
            )
            log.error("The server needs a restart: %s", self.fatal)


def _recycle_large(pools: list[Pool]) -> None:
    for pool in pools:
        # One that is too large before its first request would only be replaced by another like it.
        for worker in [worker for worker in pool.workers if pool.spec.recycle_above_mb and worker.handled]:
            with contextlib.suppress(psutil.Error):  # It has just died, which its monitor reports.
                used_mb = psutil.Process(worker.pid).memory_info().rss // 2**20
                if used_mb > pool.spec.recycle_above_mb:
                    pool.recycle(worker, f"growing to {used_mb} MB")
