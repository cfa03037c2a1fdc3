"""All pools of one server, the hardware that they share, and their watchdog."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import anyio

from workers import host
from workers.errors import Unavailable
from workers.logs import log
from workers.placement import devices
from workers.pools.builder import Builder, Site
from workers.pools.crash_log import CrashLog
from workers.pools.observer import Observer
from workers.pools.pool import Pool
from workers.pools.watchdog import Watchdog
from workers.runners.process import launch
from workers.scheduling.inbox import Inbox
from workers.scheduling.worker import Worker
from workers.spec import ModelSpec, SupervisorOptions

JOIN_TIMEOUT_S = 2.0  # For stopped workers to end. A stuck thread never will.


class Supervisor:
    """Usable inside `running()`, and on the event loop only."""

    def __init__(self, options: SupervisorOptions, observer: Observer | None = None) -> None:
        self.pools: list[Pool] = []
        self.gpu_count = 0
        self._options = options
        self._observer = observer or Observer()
        self._leaving: list[Pool] = []  # Removed, with requests or threads still to finish.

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
        crashes = CrashLog(self._options.crash_dir)
        self._site = await self._survey(crashes)
        self._watchdog = Watchdog(self._watched, self._site)
        with crashes.recording():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch)
                try:
                    yield
                finally:
                    ending = [worker for pool in self._watched() for worker in pool.workers]
                    self.abort("The server is shutting down")
                    with anyio.CancelScope(shield=True):
                        await _join(ending)
                    launch.dismiss_fork_server()
                    tasks.cancel_scope.cancel()

    async def add(self, spec: ModelSpec, *, at_startup: bool = False) -> Pool:
        """A pool with no workers yet. Raises InvalidModel if its device or isolation is impossible."""
        builder = await anyio.to_thread.run_sync(Builder, spec, self._site)
        self.pools.append(pool := Pool(builder, self._site, at_startup=at_startup))
        return pool

    async def replace(self, pool: Pool, spec: ModelSpec) -> None:
        """Start workers from `spec` and the files as they are now; the old ones serve until then."""
        pool.replace(await anyio.to_thread.run_sync(Builder, spec, self._site))
        self._share_cpus()

    async def remove(self, pool: Pool, timeout_s: float) -> None:
        """Finish the pool's requests, within the limit, and stop its workers."""
        self.pools.remove(pool)
        self._leaving.append(pool)
        serving = [
            worker for worker in pool.workers if worker.loaded or worker.placement.isolation == "process"
        ]
        pool.scale(0, 0)
        with anyio.move_on_after(timeout_s) as waiting:
            await pool.wait_settled()
        if waiting.cancelled_caught:
            pool.abort(
                Unavailable(f"Model {pool.spec.label} was unregistered, and {timeout_s:g} s have passed")
            )
        await _join(serving)

    def abort(self, why: str) -> None:
        for pool in self._watched():
            pool.abort(Unavailable(why))

    def default_workers(self, spec: ModelSpec) -> int:
        """One for each device. On the CPU, torch's threads use the cores without more copies of the model."""
        hardware = self._site.hardware
        count = len(devices.usable_devices(spec, hardware))
        message = "Workers: %d, one for each device; all models' workers share a CPU quota of %d"
        log.info(message, count, hardware.cpus, extra={"model": spec.label})
        return count

    async def _survey(self, crashes: CrashLog) -> Site:
        found = await anyio.to_thread.run_sync(host.count_gpus)
        limit = self._options.max_gpus
        self.gpu_count = found if limit is None else min(found, limit)
        with ThreadPoolExecutor(1) as throwaway:
            own_cwd = throwaway.submit(host.detach_working_directory).result()
        return Site(
            options=self._options,
            hardware=devices.Hardware(host.cpu_quota(), self.gpu_count, found > 0, host.has_mps()),
            own_cwd=own_cwd,
            inbox=Inbox(),
            observer=self._observer,
            crashes=crashes,
            devices_in_use=lambda: [w.device for pool in self.pools for w in pool.workers if not w.outdated],
            targets_changed=self._share_cpus,
            worker_ids=itertools.count(self._options.first_worker_id),
        )

    async def _watch(self) -> None:
        while True:
            try:
                await self._watchdog.run()
            except Exception as error:
                # Deadlines are still worth keeping until whoever watches /livez restarts us.
                if not self._watchdog.fatal:
                    log.exception("The watchdog failed")
                self._watchdog.fatal = f"the watchdog failed with {type(error).__name__}"
                self._site.inbox.error = None

    def _watched(self) -> list[Pool]:
        self._leaving = [pool for pool in self._leaving if pool.workers or pool.stopped or pool.queue]
        return self.pools + self._leaving

    def _share_cpus(self) -> None:
        computing = sum(pool.target for pool in self.pools if pool.builder.takes_cores)
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        for pool in self.pools:
            workers = computing if pool.builder.takes_cores else computing + pool.target
            share = devices.thread_share(self._site.hardware.cpus, workers)
            pool.torch_threads = pool.spec.torch_threads or (wanted.isdigit() and int(wanted)) or share


async def _join(workers: list[Worker]) -> None:
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    for worker in workers:
        if worker.thread.is_alive():
            await anyio.to_thread.run_sync(worker.thread.join, max(0.0, deadline - time.monotonic()))
