"""All pools of one server, the hardware that they share, and their watchdog."""

import contextlib
import functools
import itertools
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import anyio

from workers import clock, host
from workers.errors import Unavailable
from workers.logs import log
from workers.placement import devices
from workers.policies.sizes import MEMORY
from workers.pools.builder import Builder, Shared
from workers.pools.monitor import CrashMonitor
from workers.pools.observer import Incident, Observer
from workers.pools.pool import Pool
from workers.pools.watchdog import Watchdog
from workers.scaling.scaler import Scaler
from workers.scaling.tenant import Open, Tenant
from workers.scheduling.inbox import Inbox
from workers.scheduling.worker import Worker
from workers.spec import ManagerOptions, ModelSpec

JOIN_TIMEOUT_S = 2.0  # For stopped workers to end. A stuck thread never will.


class PoolManager:
    """Usable inside `running()`, and on the event loop only."""

    def __init__(
        self,
        options: ManagerOptions,
        observer: Observer | None = None,
        monitor: CrashMonitor | None = None,
        *,
        worker_ids: Iterator[int] | None = None,
    ) -> None:
        self.gpu_count = 0
        # Takes the server's end of each socket over which a worker's handler calls other models.
        self.on_connection: Callable[[socket.socket, Worker], None] = lambda sock, worker: sock.close()
        self.on_failure: Callable[[Incident], None] = lambda incident: None
        self._options = options
        self._observer = observer or Observer()
        self._monitor = monitor or CrashMonitor()
        self._worker_ids = worker_ids or itertools.count(options.first_worker_id)
        self._tenants: dict[Pool, Tenant] = {}

    @property
    def pools(self) -> list[Pool]:
        return list(self._tenants)

    @property
    def fatal(self) -> str:
        """Why the server needs a restart, or nothing."""
        return self._watchdog.fatal

    @property
    def running_threads(self) -> int:
        pools = self._scaler.active_pools()
        return sum(worker.thread.is_alive() for pool in pools for worker in pool.workers + pool.stopped)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # A relative entry would mean another folder in each thread that has its own working directory.
        sys.path[:] = [os.path.abspath(entry) for entry in sys.path]
        self._shared = await self._survey()
        self._scaler = Scaler(self._budgets(), self._observer)
        self._watchdog = Watchdog(self._scaler.active_pools, self._shared)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watchdog.run)
            tasks.start_soon(self._scaler.run, self._watchdog.guarded)
            try:
                yield
            finally:
                ending = [worker for pool in self._scaler.active_pools() for worker in pool.workers]
                self.abort("The server is shutting down")
                with anyio.CancelScope(shield=True):
                    await _join(ending)
                for launcher in self._shared.launchers.values():
                    launcher.close()
                tasks.cancel_scope.cancel()

    async def add(
        self,
        spec: ModelSpec,
        *,
        at_startup: bool = False,
        opened: bool = True,
        before_load: Callable[[], None] = lambda: None,
        open: Open | None = None,
    ) -> Pool:
        """A pool with no workers yet. Raises InvalidModel if its device or isolation is impossible.

        Each worker's thread calls `before_load` first. Unless the model's files are `opened`, its first
        wake-up awaits `open`, which ends by calling `replace`.
        """
        build = functools.partial(Builder, spec, self._shared, before_load, opened=opened)
        builder = await anyio.to_thread.run_sync(build) if opened else build()
        scaler = self._scaler
        tenant = Tenant(
            builder, self._shared, scaler.budgets, scaler.on_changed, at_startup=at_startup, open=open
        )
        self._tenants[tenant.pool] = tenant
        return tenant.pool

    async def replace(self, pool: Pool, spec: ModelSpec) -> None:
        """Start workers from `spec` and the files as they are now; the old ones serve until then."""
        pool.replace(await anyio.to_thread.run_sync(Builder, spec, self._shared, pool.builder.before_load))

    async def remove(self, pool: Pool, timeout_s: float) -> None:
        """Finish the pool's requests, within the limit, and stop its workers."""
        tenant, stopped_earlier = self._tenants.pop(pool), set(pool.stopped)
        pool.scale(0, 0)
        try:
            with clock.move_on_after(timeout_s) as waiting:
                await pool.wait_settled()
            if waiting.cancelled_caught:
                why = f"Model {pool.spec.label} was unregistered, and {timeout_s:g} s have passed"
                pool.abort(Unavailable(why))
        finally:
            await tenant.close()
        ending = {*pool.workers, *pool.stopped} - stopped_earlier
        await _join([worker for worker in ending if worker.loaded or worker.runner.killable])

    def drain(self) -> None:
        """The server is shutting down, so a child that was told the same needs no replacement."""
        self._watchdog.draining = True

    @property
    def draining(self) -> bool:
        return self._watchdog.draining

    def abort(self, why: str) -> None:
        for pool in dict.fromkeys([*self._tenants, *self._scaler.active_pools()]):
            pool.abort(Unavailable(why))

    @property
    def cpus(self) -> int:
        return self._shared.hardware.cpus

    def default_workers(self, spec: ModelSpec) -> int:
        """One for each device. On the CPU, torch's threads use the cores without more copies of the model."""
        count = len(devices.usable_devices(spec, self._shared.hardware))
        level = logging.DEBUG if spec.lazy else logging.INFO
        message = "Workers: %d, one for each device; all models' workers share a CPU quota of %d"
        log.log(level, message, count, self.cpus, extra={"model": spec.label})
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
                w.device for pool in self._scaler.active_pools() for w in pool.workers if not w.outdated
            ],
            targets_changed=self._share_cpus,
            on_connection=self.on_connection,
            worker_ids=self._worker_ids,
            on_failure=self.on_failure,
        )

    def _budgets(self) -> dict[str, int]:
        gpus = {f"cuda:{index}": self._options.gpu_memory for index in range(self.gpu_count)}
        return {name: most for name, most in {MEMORY: self._options.model_memory, **gpus}.items() if most}

    def _share_cpus(self) -> None:
        computing = sum(pool.target for pool in self.pools if pool.target and pool.builder.takes_cores)
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        fixed = int(wanted) if wanted.isdigit() else 0
        for pool in self._scaler.active_pools():
            workers = computing if pool.builder.takes_cores else computing + pool.target
            share = devices.thread_share(self.cpus, workers)
            pool.set_torch_threads(pool.spec.torch_threads or fixed or share)


async def _join(workers: list[Worker]) -> None:
    deadline = clock.now() + JOIN_TIMEOUT_S
    for worker in workers:
        if worker.thread.is_alive():
            await anyio.to_thread.run_sync(worker.thread.join, max(0.0, deadline - clock.now()))
