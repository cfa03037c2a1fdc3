"""The one task that wakes models, puts them to sleep, and moves their number of workers."""

import functools
import math
import time
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from workers.errors import ServingError
from workers.failures import NO_ROOM, Failure
from workers.logs import log
from workers.policies import growth, room, sizes
from workers.policies.sizes import Amounts
from workers.pools.observer import Observer
from workers.pools.pool import Pool, Status
from workers.scaling.ledger import Ledger
from workers.scaling.tenant import Tenant, file_bytes
from workers.scheduling.worker import Worker

TICK_S = 0.1
WAITING_TICK_S = 0.01  # While a request waits for room.
MEASURE_EVERY_S = 2.0
FIRST_LOAD_TURN_S = 10.0  # How long one model of unknown size keeps the next from loading.
MAX_OPENING = 4  # Lazy models that are unpacked, fetched or installed at the same time.


class Scaler:
    """Event loop only. It looks at no pool that is asleep, and without a budget only at elastic ones."""

    def __init__(self, active: Callable[[], list[Pool]], budgets: Amounts, observer: Observer) -> None:
        self._active = active
        self._budgets = budgets
        self._observer = observer
        self._tenants: dict[Pool, Tenant] = {}
        self._pause_s = TICK_S
        self._stirred = anyio.Event()
        self._opened = anyio.Event()
        self._openers = anyio.CapacityLimiter(MAX_OPENING)
        self._sizes_changed = False
        self._measuring = False
        self._over_budget = False

    def adopt(self, pool: Pool) -> None:
        self._tenants[pool] = tenant = Tenant(pool)
        if self._budgets:
            pool.too_large = functools.partial(self._too_large, tenant)

    async def weigh_files(self, pool: Pool) -> None:
        """Until the model has loaded, its size is guessed from its files."""
        if self._budgets and pool.builder.opened and (tenant := self._tenants.get(pool)):
            tenant.file_bytes = await anyio.to_thread.run_sync(file_bytes, pool.spec)

    async def release(self, pool: Pool) -> None:
        """Call it when the pool has no target. It returns once nothing works on the model's files."""
        tenant = self._tenants.pop(pool)
        with anyio.CancelScope(shield=True):
            while tenant.opening is not None:
                tenant.opening.cancel()
                await self._opened.wait()

    def stir(self) -> None:
        self._sizes_changed = True
        self._stirred.set()

    async def run(self, guarded: Callable[[Callable[[], None]], None]) -> None:
        """`guarded` runs a round, and deals with a bug in it."""
        async with anyio.create_task_group() as tasks:
            while True:
                self._stirred, self._pause_s = anyio.Event(), TICK_S
                guarded(functools.partial(self._round, tasks, time.monotonic()))
                with anyio.move_on_after(self._pause_s):
                    await self._stirred.wait()

    def _round(self, tasks: TaskGroup, now: float) -> None:
        pools = [pool for pool in self._active() if self._budgets or pool.spec.elastic or pool.wants_workers]
        # A pool that has been removed holds its memory until its workers have gone.
        tenants = [self._tenants.get(pool) or Tenant(pool) for pool in pools]
        if not tenants:
            self._pause_s = math.inf
            return
        awake = [tenant for tenant in tenants if tenant.pool.status is Status.READY]
        for tenant in awake:
            self._mind_idleness(tenant, now)

        ledger = Ledger(self._budgets, tenants, self._resize, now)
        waiting = [tenant for tenant in tenants if tenant.pool.wants_workers]
        for tenant in sorted(waiting, key=lambda tenant: tenant.oldest_request or math.inf):
            if tenant.pool.builder.opened and tenant.opening is None:
                self._wake(tenant, ledger, tenants, now)
            elif tenant.opening is None:
                tenant.opening = anyio.CancelScope()
                tasks.start_soon(self._open, tenant, tenant.opening)
        crowded = self._pause_s < TICK_S
        for tenant in awake:
            if tenant.pool.spec.autoscale and tenant.pool.target and (window := tenant.sample(now)):
                self._autoscale(tenant, window, None if crowded else ledger, now)
        if self._budgets and not crowded and (self._sizes_changed or self._over_budget):
            self._sizes_changed = False
            self._trim(Ledger(self._budgets, tenants, self._resize, now))
        if not self._measuring and (stale := [each for each in awake if _needs_measuring(each, now)]):
            self._measuring = True
            tasks.start_soon(self._measure, stale)

    def _mind_idleness(self, tenant: Tenant, now: float) -> None:
        timeout_s = tenant.pool.spec.idle_timeout_s
        if tenant.busy:
            tenant.busy_at = now
        elif room.has_idled_out(timeout_s, tenant.last_used, now):
            self._resize(tenant, 0, f"it was idle for its idle_timeout ({timeout_s:g} s)")

    def _wake(self, tenant: Tenant, ledger: Ledger, tenants: list[Tenant], now: float) -> None:
        pool, since = tenant.pool, tenant.oldest_request
        admitted: bool | None = True
        if self._budgets and pool.may_sleep:
            if why := ledger.why_never(tenant):
                pool.on_wake_failed(Failure(kind="load", type=NO_ROOM, message=why))
                return
            tenant.pinned = ledger.pinned
            if pool.size is None and any(_is_first_load(each, now) for each in tenants):
                admitted = False
            else:  # At start-up, one model that nobody has asked for is as good as another.
                evict = since is not None or pool.has_loaded or not pool.at_startup
                admitted = ledger.admit(tenant, pool.least, since, evict=evict)
        if admitted:
            tenant.woken_at, tenant.memory = now, None
            self._observer.woke(pool.spec)
            why = "a request came" if pool.queue else "workers were asked for"
            log.info("Waking, because %s", why, extra={"model": pool.spec.label})
            pool.set_target(pool.least)
        elif admitted is None and since is None:
            log.info("Staying asleep, because there is no room for it", extra={"model": pool.spec.label})
            pool.set_target(0)
        else:
            self._pause_s = WAITING_TICK_S
            if since is not None and now - since > pool.spec.startup_timeout_s:
                _turn_away(pool, now)

    def _autoscale(self, tenant: Tenant, window: growth.Window, ledger: Ledger | None, now: float) -> None:
        """There is no `ledger` while requests wait for room, and then nothing grows."""
        pool = tenant.pool
        workers, why, tenant.memory = growth.decide(
            window,
            tenant.memory or growth.Memory(calm_since=now),
            workers=pool.target,
            least=pool.min_workers,
            most=pool.max_workers,
            down_after_s=pool.spec.scale_down_after_s,
            now=now,
        )
        if workers > pool.target and self._budgets:
            counts = range(workers, pool.target, -1) if ledger else ()
            verdicts = ((count, ledger and ledger.admit(tenant, count, None, evict=True)) for count in counts)
            workers, fits = next((each for each in verdicts if each[1] is not None), (workers, False))
            if not fits:
                return
        if workers != pool.target and (workers or not tenant.busy):
            self._resize(tenant, workers, why)

    def _resize(self, tenant: Tenant, workers: int, why: str) -> None:
        pool, tags = tenant.pool, {"model": tenant.pool.spec.label}
        if workers:
            verb = "Growing" if workers > pool.target else "Shrinking"
            log.info("%s from %d workers to %d, because %s", verb, pool.target, workers, why, extra=tags)
        else:
            self._observer.slept(pool.spec)
            log.info("Going to sleep, because %s", why, extra=tags)
        pool.set_target(workers)

    def _trim(self, ledger: Ledger) -> None:
        was_over, self._over_budget = self._over_budget, not ledger.trim()
        why = room.why_never(ledger.pinned, self._budgets, {})
        if self._over_budget and not was_over and why:
            log.warning(
                "The models that never sleep are over the budget: %s", why.replace("it needs", "they need")
            )

    def _too_large(self, tenant: Tenant, worker: Worker) -> str:
        """The worker's thread calls it after the load. A model that has to stay always gets to come back."""
        pool = tenant.pool
        if worker.size is None or (pool.has_loaded and (pool.status is Status.READY or not pool.may_sleep)):
            return ""
        need = sizes.taken(worker.size, [worker.device, *["cpu"] * (pool.least - 1)])
        return room.why_never(need, self._budgets, tenant.pinned if pool.may_sleep else {})

    async def _open(self, tenant: Tenant, scope: anyio.CancelScope) -> None:
        pool = tenant.pool
        try:
            with scope:
                async with self._openers:
                    await pool.open()
        except ServingError as error:
            pool.on_wake_failed(Failure(kind="load", type=type(error).__name__, message=error.message))
        except Exception as error:
            pool.on_wake_failed(Failure.from_exception("load", error, pool.spec.model_dir))
        finally:
            tenant.opening = None
            self._opened.set()
            self._opened = anyio.Event()
            self.stir()

    async def _measure(self, tenants: list[Tenant]) -> None:
        for tenant in tenants:
            pool, tenant.measured_at = tenant.pool, time.monotonic()
            tenant.batches_when_measured = pool.batches
            for worker in _serving(pool):
                size = await anyio.to_thread.run_sync(worker.gauge.read, abandon_on_cancel=True)
                if worker in _serving(pool):  # One that is ending may have let go of its model already.
                    worker.size = size
                    pool.size = sizes.largest([each.size for each in _serving(pool) if each.size])
        self._measuring, self._sizes_changed = False, True


def _serving(pool: Pool) -> list[Worker]:
    return [
        worker for worker in pool.workers if worker.size and not worker.outdated and not worker.runner.death
    ]


def _needs_measuring(tenant: Tenant, now: float) -> bool:
    has_worked = tenant.pool.batches > tenant.batches_when_measured or tenant.busy_at > tenant.measured_at
    return has_worked and now - tenant.measured_at >= MEASURE_EVERY_S


def _is_first_load(tenant: Tenant, now: float) -> bool:
    return bool(tenant.pool.target) and tenant.pool.size is None and now - tenant.woken_at < FIRST_LOAD_TURN_S


def _turn_away(pool: Pool, now: float) -> None:
    limit_s = pool.spec.startup_timeout_s
    log.warning("%s", pool.no_room().message, extra={"model": pool.spec.label})
    pool.claims = [since for since in pool.claims if now - since <= limit_s]
    for job in pool.queue.waiting():
        if now - job.arrived > limit_s:
            job.fail(pool.no_room())
    pool.reconcile()
