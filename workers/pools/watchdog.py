"""The one task that keeps time for every pool: deadlines, stuck threads, stalls, hogs and memory."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import anyio
import psutil

from workers.errors import TimedOut
from workers.failures import Failure
from workers.job import Job
from workers.logs import Tags, log
from workers.placement import rules as placement
from workers.pools.builder import Site
from workers.pools.hogs import HogDetector
from workers.pools.pool import Pool
from workers.pools.stalls import StallDetector
from workers.scheduling.worker import State, Worker

TICK_S = 0.1
STUCK_AFTER_S = 0.5  # How long an interrupted thread has to end.
MEMORY_CHECK_S = 1.0


class Watchdog:
    def __init__(self, pools: Callable[[], list[Pool]], site: Site) -> None:
        self.fatal = ""  # Why only a restart of the server can help.
        self._pools = pools
        self._site = site
        self._interrupted_at: dict[Worker, float] = {}
        self._next_memory_check = 0.0

    async def run(self) -> None:
        stalls, hogs = StallDetector(TICK_S), HogDetector()
        while True:
            await anyio.sleep(TICK_S)
            pools = self._pools()
            workers = {worker: pool for pool in pools for worker in pool.workers}
            for hog in hogs.check(list(workers)):
                workers[hog].move(placement.HOGGED)
            stalled_s, culprits = stalls.check(list(workers))
            if stalled_s:
                self._after_stall(pools, stalled_s, culprits)
            # First, so that a batch that has finished is not taken for overdue.
            self._site.inbox.drain()
            if self._site.inbox.error is not None:
                raise self._site.inbox.error
            now = time.monotonic()
            for pool in pools:
                self._expire_queued(pool, now)
                self._stop_overdue(pool, now)
                self._count_stuck(pool, now)
                pool.reconcile()
            if now >= self._next_memory_check:
                self._next_memory_check = now + MEMORY_CHECK_S
                _recycle_large(pools)

    def _after_stall(self, pools: list[Pool], stalled_s: float, culprits: list[Worker]) -> None:
        if not culprits:
            log.debug("The server stalled for %.1f s, through no model's fault", stalled_s)
        for pool in pools:
            for worker in list(pool.workers):
                if worker not in culprits:
                    worker.extend_deadline(stalled_s)
                    continue
                message = f"native code held the GIL, and the whole server stood still for {stalled_s:.1f} s"
                pool.record(Failure(kind="stall", type="Stall", message=message), "Stalled", worker.tags)
                pool.move(placement.STALLED)
                # Requests wait for the child: serving them from the thread could stall the server again.
                if pool.builder.placement.isolation == "process" and worker.state is State.READY:
                    worker.become(State.DRAINING, placement.STALLED)

    def _expire_queued(self, pool: Pool, now: float) -> None:
        limit = f"clientTimeoutInMills ({pool.spec.client_timeout_ms:g} ms)"
        _time_out(
            pool.queue.pop_expired(now), f"The request waited for model {pool.spec.label} past its {limit}"
        )

    def _stop_overdue(self, pool: Pool, now: float) -> None:
        for worker in list(pool.workers):
            worker.outdated |= worker.state is State.DRAINING
            jobs = worker.stop_if_overdue(now)
            if jobs is None:
                continue
            pool.discard(worker)
            self._interrupted_at[worker] = now
            tags, spec = worker.tags.copy(), worker.spec
            if jobs:
                tags["request"] = jobs[0].request.id
                limit = f"responseTimeout ({spec.response_timeout_s:g} s)"
                _time_out(jobs, f"Model {spec.label} did not answer within its {limit}")
                failure = Failure(kind="timeout", type="Timeout", message=f"no answer within {limit}")
                pool.count_restart()
                report = functools.partial(_report_hang, pool, tags, failure, "Rebuilding the worker")
            elif worker.loaded:
                failure = Failure(kind="timeout", type="Timeout", message="its event loop is blocked")
                report = functools.partial(_report_hang, pool, tags, failure, "Ending the worker by force")
            else:
                limit = f"startupTimeout ({spec.startup_timeout_s:g} s)"
                failure = Failure(kind="load", type="Timeout", message=f"not loaded within {limit}")
                report = functools.partial(_report_hung_load, pool, worker, failure)
                pool.awaited_reports += 1
            worker.runner.interrupt(functools.partial(self._site.inbox.post, report))

    def _count_stuck(self, pool: Pool, now: float) -> None:
        if not pool.stopped:
            return
        stuck = 0
        for worker in list(pool.stopped):
            if not worker.thread.is_alive():
                pool.stopped.remove(worker)
                self._interrupted_at.pop(worker, None)
            elif worker.placement.isolation == "thread":
                stuck += now - self._interrupted_at.get(worker, now) > STUCK_AFTER_S
        if stuck:
            pool.builder.expect_move()
        if stuck < self._site.options.max_stuck_threads:
            return
        pool.move(placement.WOULD_NOT_STOP)
        if pool.spec.isolation == "thread" and not self.fatal:
            self.fatal = (
                f"model {pool.spec.label} has {stuck} stuck threads, and its isolation is set to thread"
            )
            log.error("The server needs a restart: %s", self.fatal)


def _time_out(jobs: Iterable[Job], message: str) -> None:
    for job in jobs:
        job.fail(TimedOut(f"{message} (request {job.request.id})"))


def _report_hang(pool: Pool, tags: Tags, failure: Failure, event: str, location: str, stack: str) -> None:
    pool.record(replace(failure, location=location, traceback=stack), event, tags)


def _report_hung_load(pool: Pool, worker: Worker, failure: Failure, location: str, stack: str) -> None:
    pool.awaited_reports -= 1
    pool.load_failed(worker, replace(failure, location=location, traceback=stack))
    pool.reconcile()


def _recycle_large(pools: list[Pool]) -> None:
    for pool in pools:
        # One that is too large before its first request would only be replaced by another like it.
        for worker in [worker for worker in pool.workers if pool.spec.recycle_above_mb and worker.handled]:
            with contextlib.suppress(psutil.Error):  # It has just died, which its monitor reports.
                used_mb = psutil.Process(worker.pid).memory_info().rss // 2**20
                if used_mb > pool.spec.recycle_above_mb:
                    pool.recycle(worker, f"growing to {used_mb} MB")
