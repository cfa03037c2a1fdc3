"""The one task that wakes models, puts them to sleep, and moves their number of workers."""

import functools
import math
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from workers import clock
from workers.failures import NO_ROOM, Failure
from workers.logs import log
from workers.policies import growth, room
from workers.policies.sizes import Amounts
from workers.pools.observer import Observer
from workers.pools.pool import Pool, Status
from workers.scaling.ledger import Ledger
from workers.scaling.tenant import Tenant
from workers.scheduling.worker import Worker

TICK_S = 0.1
WAITING_TICK_S = 0.01  # While a request waits for room.
MEASURE_EVERY_S = 2.0
FIRST_LOAD_S = 10.0  # How long one model of unknown size keeps the next from loading.
MAX_OPENING = 4  # Lazy models that are unpacked, fetched or installed at the same time for clients.


class Scaler:
    """Event loop only. It looks at no pool that is asleep, and without a budget only at elastic ones."""

    def __init__(self, budgets: Amounts, observer: Observer) -> None:
        self.budgets = budgets
        self._observer = observer
        self._active: dict[Tenant, None] = {}
        self._pause_s = TICK_S
        self._crowded = False  # In this round, a client has been left waiting for room.
        self._news = anyio.Event()
        self._openers, self._background_opener = anyio.CapacityLimiter(MAX_OPENING), anyio.CapacityLimiter(1)
        self._sizes_changed = False
        self._measuring = False
        self._over_budget = False

    def active_pools(self) -> list[Pool]:
        """Those that have or want workers, even if unregistered. The others cost no time."""
        for tenant in [tenant for tenant in self._active if not tenant.pool.target]:
            if tenant.pool.at_rest and not tenant.wanted and math.isinf(tenant.retry_at):
                del self._active[tenant]
        return [tenant.pool for tenant in self._active]

    def on_changed(self, tenant: Tenant) -> None:
        self._active[tenant] = None
        if self._concerns_us(tenant):
            self._sizes_changed = True
            self._news.set()

    async def run(self, guarded: Callable[[Callable[[], None]], None]) -> None:
        """`guarded` runs a round, and deals with a bug in it."""
        async with anyio.create_task_group() as tasks:
            while True:
                self._news, self._pause_s, self._crowded = anyio.Event(), TICK_S, False
                guarded(functools.partial(self._round, tasks, clock.now()))
                with anyio.move_on_after(self._pause_s):
                    await self._news.wait()

    def _concerns_us(self, tenant: Tenant) -> bool:
        pool = tenant.pool
        steady = tenant.fixed or (pool.target and pool.enabled and not pool.spec.elastic)
        return bool(self.budgets) or not steady

    def _round(self, tasks: TaskGroup, now: float) -> None:
        tenants = [tenant for tenant in self._active if self._concerns_us(tenant)]
        if not tenants:
            self._pause_s = math.inf
            return
        awake = [tenant for tenant in tenants if tenant.pool.status is Status.READY]
        for tenant in awake:
            if tenant.idle_s(now) >= (timeout_s := tenant.pool.spec.idle_timeout_s) > 0:
                self._resize(tenant, 0, f"it was idle for its idle_timeout ({timeout_s:g} s)")
        for pool in [tenant.pool for tenant in tenants if tenant.pool.target and not tenant.pool.enabled]:
            if not pool.queue:  # Its last worker has taken the requests that it had accepted.
                pool.set_target(0)

        new_ledger = functools.partial(Ledger, self.budgets, tenants, self._resize, now)
        ledger = new_ledger()
        while self.budgets and ledger.refuse_deadlocked_call():
            ledger = new_ledger()
        # A call goes first, since its caller holds memory until it is answered.
        waiting = [tenant for tenant in tenants if tenant.wants_workers and not tenant.opening]
        for tenant in sorted(waiting, key=lambda each: (not each.calls, each.waiting_since(now) or math.inf)):
            if tenant.pool.builder.opened:
                self._wake(tenant, ledger, tenants, now)
            else:
                for_client = tenant.wanted or tenant.client_jobs
                tenant.start_opening(tasks, self._openers if for_client else self._background_opener)
        for tenant in awake:
            if tenant.pool.spec.autoscale and tenant.pool.target and (window := tenant.sample(now)):
                self._autoscale(tenant, window, ledger, now)
        if self.budgets and not self._crowded and (self._sizes_changed or self._over_budget):
            self._sizes_changed = False
            self._trim(new_ledger())
        stale = [tenant for tenant in awake if tenant.busy_at > tenant.measured_at]
        if not self._measuring and (due := [t for t in stale if now - t.measured_at >= MEASURE_EVERY_S]):
            self._measuring = True
            tasks.start_soon(self._measure, due)

    def _wake(self, tenant: Tenant, ledger: Ledger, tenants: list[Tenant], now: float) -> None:
        pool, since = tenant.pool, tenant.waiting_since(now)
        admitted: bool | None = True
        if self.budgets and tenant.on_demand:
            if why := ledger.why_never(tenant):
                tenant.fail_to_wake(Failure(kind="load", type=NO_ROOM, message=why))
                return
            tenant.pinned = ledger.pinned
            if self._crowded and since is None and not tenant.wanted:
                admitted = None
            elif pool.size is None and any(_is_first_load(each, ledger, now) for each in tenants):
                admitted = False
            else:  # At start-up, one model that nobody has asked for is as good as another.
                evict = bool(tenant.client_jobs) or since is not None
                evict |= tenant.wanted and (pool.has_loaded or not pool.at_startup)
                admitted = ledger.admit(tenant, tenant.least, since, evict=evict)
        if admitted:
            self._observer.woke(pool.spec)
            unasked = "workers were asked for" if tenant.wanted else "its last wake-up failed"
            tenant.wake("a request came" if pool.queue else unasked)
        elif admitted is None and since is None:
            if not tenant.only_low:  # Those go on waiting.
                tenant.stay_asleep()
        else:
            self._pause_s = WAITING_TICK_S
            self._crowded |= since is not None or tenant.wanted
            for other in tenants if since is not None else ():
                if other.returning(at_work=True):  # Background work must not keep a departing worker.
                    other.pool.drop_background()
            if (tenant.oldest_request or math.inf) < (too_early := now - pool.spec.startup_timeout_s):
                tenant.turn_away(too_early)

    def _autoscale(self, tenant: Tenant, window: growth.Window, ledger: Ledger, now: float) -> None:
        pool = tenant.pool
        workers, why, tenant.history = growth.decide(
            window,
            tenant.history or growth.History(calm_since=now),
            workers=pool.target,
            least=pool.min_workers,
            most=pool.max_workers,
            down_after_s=pool.spec.scale_down_after_s,
            now=now,
        )
        if workers > pool.target and self.budgets:
            counts = () if self._crowded else range(workers, pool.target, -1)
            evict = bool(tenant.client_jobs)
            verdicts = ((count, ledger.admit(tenant, count, None, evict=evict)) for count in counts)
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
        why = room.why_never(ledger.pinned, self.budgets, {})
        if self._over_budget and not was_over and why:
            log.warning(
                "The models that never sleep are over the budget: %s", why.replace("it needs", "they need")
            )

    async def _measure(self, tenants: list[Tenant]) -> None:
        for tenant in tenants:
            tenant.measured_at = clock.now()
            for worker in _serving(tenant.pool):
                engines = worker.description.engine_bytes if worker.description else 0
                size = await anyio.to_thread.run_sync(worker.gauge.read, engines, abandon_on_cancel=True)
                if worker in _serving(tenant.pool):  # One that is ending may have freed its model already.
                    tenant.pool.note_size(worker, size)
        self._measuring, self._sizes_changed = False, True


def _serving(pool: Pool) -> list[Worker]:
    return [
        worker for worker in pool.workers if worker.size and not worker.outdated and not worker.runner.death
    ]


def _is_first_load(tenant: Tenant, ledger: Ledger, now: float) -> bool:
    """Whether others of unknown size wait for this model's load. Not if that load is waiting for them."""
    loading = tenant.pool.target and tenant.pool.size is None and now - tenant.woken_at < FIRST_LOAD_S
    return bool(loading) and not (tenant.only_background or ledger.is_blocked(tenant))
