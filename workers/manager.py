"""All pools of one server, the hardware that they share, and their watchdog."""

import contextlib
import functools
import itertools
import logging
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import anyio

from workers import host
from workers.errors import Unavailable
from workers.failures import LoadFailed
from workers.logs import log
from workers.placement import devices
from workers.policies.sizes import MEMORY
from workers.pools.builder import Builder, Shared
from workers.pools.monitor import CrashMonitor
from workers.pools.observer import Observer
from workers.pools.pool import Pool
from workers.pools.watchdog import Watchdog
from workers.scaling.scaler import Scaler
from workers.scheduling.inbox import Inbox
from workers.scheduling.worker import Worker
from workers.spec import ManagerOptions, ModelSpec

JOIN_TIMEOUT_S = 2.0  # For stopped workers to end. A stuck thread never will.


class PoolManager:
    """Usable inside `running()`, and on the event loop only."""

    runs_policies = True  # Where a server has several processes, only one of them may.

    def __init__(
        self, options: ManagerOptions, observer: Observer | None = None, monitor: CrashMonitor | None = None
    ) -> None:
        self.pools: list[Pool] = []
        self.gpu_count = 0
        # Takes the server's end of each worker's line, over which its handler calls other models.
        self.on_line: Callable[[socket.socket, ModelSpec], None] = lambda line, spec: line.close()
        self._options = options
        self._observer = observer or Observer()
        self._monitor = monitor or CrashMonitor()
        self._leaving: WeakSet[Pool] = WeakSet()
        # All pools but those asleep. It keeps one that was removed until its requests and threads have ended.
        self._active: dict[Pool, None] = {}

    @property
    def fatal(self) -> str:
        """Why the server needs a restart, or nothing."""
        return self._watchdog.fatal

    @property
    def running_threads(self) -> int:
        return sum(
            worker.thread.is_alive() for pool in self._watched() for worker in pool.workers + pool.stopped
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # A relative entry would mean another folder in each thread that has its own working directory.
        sys.path[:] = [os.path.abspath(entry) for entry in sys.path]
        self._shared = await self._survey()
        self._watchdog = Watchdog(self._watched, self._shared)
        self._scaler = Scaler(self._watched, self._budgets(), self._observer)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watchdog.run)
            if self.runs_policies:
                tasks.start_soon(self._scaler.run, self._watchdog.guarded)
            try:
                yield
            finally:
                ending = [worker for pool in self._watched() for worker in pool.workers]
                self.abort("The server is shutting down")
                with anyio.CancelScope(shield=True):
                    await _join(ending)
                for launcher in self._shared.launchers.values():
                    launcher.close()
                tasks.cancel_scope.cancel()

    async def add(self, spec: ModelSpec, *, at_startup: bool = False, opened: bool = True) -> Pool:
        """A pool with no workers yet. Raises InvalidModel if its device or isolation is impossible.

        Unless the model's files are `opened`, set the pool's `open`, which ends by calling `replace`.
        """
        if opened:
            builder = await anyio.to_thread.run_sync(Builder, spec, self._shared)
        else:
            builder = Builder(spec, self._shared, opened=False)
        pool = self._new_pool(builder, at_startup=at_startup)
        pool.on_demand_changed = functools.partial(self._stir, pool)
        self._scaler.adopt(pool)
        self.pools.append(pool)
        self._active[pool] = None
        with anyio.CancelScope(shield=True):  # The caller has to get the pool, to remove it again.
            await self._scaler.weigh_files(pool)
        return pool

    async def replace(self, pool: Pool, spec: ModelSpec) -> None:
        """Start workers from `spec` and the files as they are now; the old ones serve until then."""
        pool.replace(await anyio.to_thread.run_sync(Builder, spec, self._shared))
        self._share_cpus()
        await self._scaler.weigh_files(pool)

    async def remove(self, pool: Pool, timeout_s: float) -> None:
        """Finish the pool's requests, within the limit, and stop its workers."""
        self.pools.remove(pool)
        self._leaving.add(pool)
        deadline = anyio.current_time() + timeout_s
        try:
            if pool.wants_workers and pool.queue:  # Its requests still get their turn in memory.
                pool.waking = True
                with anyio.CancelScope(deadline=deadline), contextlib.suppress(LoadFailed):
                    await pool.wait_settled()
        finally:
            serving = [worker for worker in pool.workers if worker.loaded or worker.runner.killable]
            pool.scale(0, 0)
            await self._scaler.release(pool)
        with anyio.CancelScope(deadline=deadline) as waiting:
            await pool.wait_settled()
        if waiting.cancelled_caught:
            pool.abort(
                Unavailable(f"Model {pool.spec.label} was unregistered, and {timeout_s:g} s have passed")
            )
        await _join(serving)

    def drain(self) -> None:
        """The server is shutting down, so a child that was told the same needs no replacement."""
        self._watchdog.draining = True

    def abort(self, why: str) -> None:
        for pool in dict.fromkeys([*self.pools, *self._watched()]):
            pool.abort(Unavailable(why))

    @property
    def cpus(self) -> int:
        return self._shared.hardware.cpus

    def default_workers(self, spec: ModelSpec) -> int:
        """One for each device. On the CPU, torch's threads use the cores without more copies of the model."""
        hardware = self._shared.hardware
        count = len(devices.usable_devices(spec, hardware))
        message = "Workers: %d, one for each device; all models' workers share a CPU quota of %d"
        log.log(
            logging.DEBUG if spec.lazy else logging.INFO,
            message,
            count,
            hardware.cpus,
            extra={"model": spec.label},
        )
        return count

    async def _survey(self) -> Shared:
        found = await anyio.to_thread.run_sync(host.count_gpus)
        limit = self._options.max_gpus
        self.gpu_count = found if limit is None else min(found, limit)
        with ThreadPoolExecutor(1) as throwaway:
            own_cwd = throwaway.submit(host.detach_working_directory).result()
        return Shared(
            options=self._options,
            hardware=devices.Hardware(host.cpu_quota(), self.gpu_count, found > 0, host.has_mps()),
            own_cwd=own_cwd,
            inbox=Inbox(),
            observer=self._observer,
            monitor=self._monitor,
            devices_in_use=lambda: [
                w.device for pool in self._active for w in pool.workers if not w.outdated
            ],
            targets_changed=self._share_cpus,
            on_line=self.on_line,
            worker_ids=self._worker_ids(),
        )

    def _new_pool(self, builder: Builder, *, at_startup: bool) -> Pool:
        return Pool(builder, self._shared, at_startup=at_startup)

    def _worker_ids(self) -> Iterator[int]:
        return itertools.count(self._options.first_worker_id)

    def _watched(self) -> list[Pool]:
        """The pools that have or want workers, so that a sleeping model costs no time."""
        for pool in [pool for pool in self._active if not pool.target]:
            if (pool.may_sleep or pool in self._leaving) and pool.at_rest and not pool.waking:
                del self._active[pool]
        return list(self._active)

    def _stir(self, pool: Pool) -> None:
        self._active[pool] = None
        if pool.spec.elastic or pool.wants_workers or self._options.model_memory or self._options.gpu_memory:
            self._scaler.stir()

    def _budgets(self) -> dict[str, int]:
        gpus = {f"cuda:{index}": self._options.gpu_memory for index in range(self.gpu_count)}
        return {name: most for name, most in {MEMORY: self._options.model_memory, **gpus}.items() if most}

    def _share_cpus(self) -> None:
        computing = sum(pool.target for pool in self._active if pool.builder.takes_cores)
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        fixed = int(wanted) if wanted.isdigit() else 0
        share = functools.cache(functools.partial(devices.thread_share, self._shared.hardware.cpus))
        for pool in self._active:
            workers = computing if pool.builder.takes_cores else computing + pool.target
            pool.torch_threads = pool.spec.torch_threads or fixed or share(workers)


async def _join(workers: list[Worker]) -> None:
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    for worker in workers:
        if worker.thread.is_alive():
            await anyio.to_thread.run_sync(worker.thread.join, max(0.0, deadline - time.monotonic()))
