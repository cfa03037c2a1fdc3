"""One pool's side of scaling: whether it wants workers, who waits for them, and the memory that it holds."""

import contextlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

import anyio
from anyio.abc import TaskGroup

from workers import clock
from workers.errors import ServingError, Unavailable
from workers.failures import Failure
from workers.job import Job, for_clients, online
from workers.logs import Tags, log
from workers.policies import growth, room, sizes
from workers.policies.sizes import Amounts, Size
from workers.pools.builder import Builder, Shared
from workers.pools.pool import Pool, Status
from workers.scheduling.worker import State, Worker

RETRY_UNASKED_S = 5.0  # After its backoff, how long a failed wake-up waits for a request to retry it.

Open = Callable[[], Awaitable[None]]  # Gets a lazy model's files, and gives its pool an opened builder.


def may_sleep(pool: Pool) -> bool:
    return pool.spec.may_sleep or (pool.spec.autoscale and not pool.min_workers)


def loads_to_wake(pool: Pool) -> bool:
    """Whether a load from no workers is a wake-up, rather than a first load that the user is waiting for."""
    return may_sleep(pool) and (pool.has_loaded or pool.spec.lazy)


def _can_wait(job: Job) -> bool:
    """A call cannot, whatever its priority, since its caller holds memory until it is answered."""
    return job.low and not job.request.callers


class Tenant:
    """Makes a pool, and is its `Scaling`. Event loop only, except for `too_large`."""

    def __init__(
        self,
        builder: Builder,
        shared: Shared,
        budgets: Amounts,
        on_changed: Callable[["Tenant"], None],
        *,
        at_startup: bool,
        open: Open | None,
    ) -> None:
        self.pool = Pool(builder, shared, self, at_startup=at_startup)
        self.opening: anyio.CancelScope | None = None
        self.fixed = False  # Somebody else decides its target.
        self.asked_to_wake = False  # By a management call, which may not be waiting for it.
        self.pinned: Amounts = {}  # What the models that never sleep held when it last woke.
        self.woken_at = self.measured_at = -math.inf
        self.busy_at = -math.inf  # When it was last seen with a request.
        self.history: growth.History | None = None
        self._budgets, self._on_changed = budgets, on_changed
        self._open_files = open
        self._claims: dict[anyio.CancelScope, float] = {}  # With the time at which each began to wait.
        self._claim_counts = Counter[bool]()  # Low-priority claims have places of their own.
        self._opened = anyio.Event()  # The latest opening has ended.
        self._woken_for_background = False
        self._served_client_at = -math.inf
        self._batches_seen = 0
        self._loads: list[float] = []
        self._window: tuple[list[int], float, int, int] = ([], 0, 0, 0)

    # What the pool tells it and asks of it.

    @property
    def on_demand(self) -> bool:
        return may_sleep(self.pool)

    @property
    def wanted(self) -> bool:
        return bool(self.asked_to_wake or self._claims) and self.pool.enabled and not self.fixed

    def on_scaled(self, *, wake: bool, target: int | None) -> None:
        """As in TorchServe: add workers up to the minimum, and remove those above the maximum.

        A model that is asleep has to find room first, and without `wake` stays asleep. A `target` is kept
        to, whatever the demand, until the pool is scaled without one.
        """
        pool = self.pool
        self.fixed = pool.enabled and target is not None
        if not pool.enabled:  # One worker stays for the requests that it has accepted.
            target = min(pool.target, len(pool.queue), 1)
        elif target is None:
            asleep = not pool.target and (self.on_demand or not pool.builder.opened)
            target = 0 if asleep else min(max(pool.target, self.least), pool.max_workers)
        self.asked_to_wake = wake and not target
        pool.set_target(target)

    def on_changed(self) -> None:
        self._on_changed(self)

    def on_needed(self) -> None:
        pool = self.pool
        if (not pool.target or loads_to_wake(pool)) and clock.now() >= pool.next_try:
            pool.forget_failed_load()

    def on_load_failed(self, failure: Failure, tags: Tags) -> bool:
        if is_wake := self.pool.status is not Status.READY and loads_to_wake(self.pool):
            self.fail_to_wake(failure, tags)
        return is_wake

    @contextlib.contextmanager
    def claim(self, *, low: bool = False) -> Iterator[None]:
        if self._claim_counts[low] >= self.pool.queue.limit:
            raise self.pool.refusal(low=low)
        self.on_needed()
        with anyio.CancelScope() as scope:
            self._claims[scope] = clock.now()
            self._claim_counts[low] += 1
            self.on_changed()
            try:
                yield
            finally:
                del self._claims[scope]
                self._claim_counts[low] -= 1
        if scope.cancelled_caught:
            raise self._no_room()

    def too_large(self, worker: Worker) -> str:
        """A model that never sleeps, or that is serving, may always replace a worker."""
        pool = self.pool
        if worker.size is None or (pool.has_loaded and (pool.status is Status.READY or not self.on_demand)):
            return ""
        need = sizes.taken(worker.size, [worker.device, *["cpu"] * (self.least - 1)])
        return room.why_never(need, self._budgets, self.pinned if self.on_demand else {})

    # Waking.

    @property
    def least(self) -> int:
        """The workers that it wakes with."""
        return max(self.pool.min_workers, 1)

    @property
    def retry_at(self) -> float:
        """When a model that failed to wake is tried again, since a split sends no request to such a model."""
        pool = self.pool
        return pool.next_try + RETRY_UNASKED_S if pool.load_failure and pool.enabled else math.inf

    @property
    def wants_workers(self) -> bool:
        if self.pool.target or self.fixed:
            return False
        if self.pool.load_failure:
            return clock.now() >= self.retry_at
        return self.wanted or bool(self.pool.queue)

    def wake(self, why: str) -> None:
        self._woken_for_background = not (self.client_jobs or self._claims or self.wanted)
        self.woken_at, self.history, self.asked_to_wake = clock.now(), None, False
        log.info("Waking, because %s", why, extra={"model": self.pool.spec.label})
        self.pool.set_target(self.least)

    def stay_asleep(self) -> None:
        """No client waits, and there is no room. After a failed wake, the next request has the next try."""
        if self.asked_to_wake:
            log.info("Staying asleep, because there is no room for it", extra={"model": self.pool.spec.label})
        self.asked_to_wake = False
        self.pool.forget_failed_load()
        self.pool.drop_background()
        self.pool.reconcile()

    def fail_to_wake(self, failure: Failure, tags: Tags | None = None) -> None:
        """Answer those who wait, and give up the room."""
        self.asked_to_wake = False
        self.pool.note_failed_load(failure, tags or {"model": self.pool.spec.label}, on_demand=True)
        self.pool.set_target(0)

    def turn_away(self, before: float) -> None:
        """Refuse whoever began to wait for room before that time."""
        log.warning("%s", self._no_room().message, extra={"model": self.pool.spec.label})
        for scope, since in self._claims.items():
            if since < before:
                scope.cancel()
        for job in self.pool.queue.waiting():
            if job.arrived < before and not _can_wait(job):
                job.fail(self._no_room())

    def start_opening(self, tasks: TaskGroup, limiter: anyio.CapacityLimiter) -> None:
        if self._open_files is None:  # It has been unregistered, or its files are not ours to open.
            self.pool.abort(self.pool.refusal())
        else:
            self.opening, self._opened = anyio.CancelScope(), anyio.Event()
            tasks.start_soon(self._open, self._open_files, self.opening, limiter)

    async def _open(self, open: Open, scope: anyio.CancelScope, limiter: anyio.CapacityLimiter) -> None:
        try:
            with scope:
                async with limiter:
                    await open()
        except ServingError as error:
            self.fail_to_wake(Failure(kind="load", type=type(error).__name__, message=error.message))
        except Exception as error:
            self.fail_to_wake(Failure.from_exception("load", error, self.pool.spec.model_dir))
        finally:
            self.opening = None
            self._opened.set()
            self.on_changed()

    async def close(self) -> None:
        """Returns once nothing works on the model's files."""
        self._open_files = None
        if self.opening:
            self.opening.cancel()
            with anyio.CancelScope(shield=True):
                await self._opened.wait()

    def _no_room(self) -> Unavailable:
        spec = self.pool.spec
        limit = f"startupTimeout ({spec.startup_timeout_s:g} s)"
        return Unavailable(
            f"Model {spec.label} found no room within its {limit}: the models in memory stayed busy"
        )

    # Its use. Background requests keep it from idling out, and give it no right to memory.

    @property
    def busy(self) -> bool:
        """A claim counts, or it would wake the model again before it had seen the workers ready."""
        return bool(self._claims) or self.pool.queue.in_use or any(each.busy for each in self.pool.workers)

    @property
    def client_jobs(self) -> list[Job]:
        return for_clients(self.pool.queue.unanswered)

    @property
    def calls(self) -> list[Job]:
        """The requests that other models have made of it, and are waiting for."""
        return [job for job in self.client_jobs if job.request.callers]

    @property
    def oldest_request(self) -> float | None:
        """When the online client or the calling model that has waited longest began to."""
        arrivals = (job.arrived for job in self.client_jobs if not _can_wait(job))
        return min([*arrivals, *self._claims.values()], default=None)

    @property
    def only_low(self) -> bool:
        """It has low-priority requests, and nobody else waits for it."""
        return bool(self.pool.queue.unanswered_low) and self.oldest_request is None and not self.wanted

    def waiting_since(self, now: float) -> float | None:
        """Its place among those that wait for room. Low-priority requests get one only after a while."""
        oldest = self.oldest_request
        first_low = min((job.arrived for job in self.pool.queue.unanswered_low), default=math.inf)
        # However old its backlog is, it waits anew each time that it has had to sleep.
        if (place := max(first_low, self.busy_at) + room.LOW_WAIT_S) > now:
            return oldest
        return place if oldest is None else min(place, oldest)

    @property
    def only_background(self) -> bool:
        """No client has needed it since it woke."""
        unused = self._woken_for_background and self.pool.last_used < self.woken_at
        return unused and not (self._claims or self.pool.queue.unanswered_low)

    def idle_s(self, now: float) -> float:
        """Call it on every round."""
        if self.busy or self._batches_seen != self.pool.batches:
            self.busy_at, self._batches_seen = now, self.pool.batches
            if online(self.pool.queue.unanswered):
                self._served_client_at = now
        return now - max(self.busy_at, self.pool.ready_since)

    def sample(self, now: float) -> growth.Window | None:
        """Note its load. Returns a window when one is complete."""
        pool = self.pool
        ready = [worker for worker in pool.workers if worker.state is State.READY and not worker.outdated]
        ids, started, answered, batches = self._window
        window = None
        if len(ready) == len(pool.workers) == pool.target and ids == [worker.id for worker in ready]:
            capacity = ready[0].call_size * max(ready[0].in_flight.mode.depth, 1)
            self._loads.append(len(pool.queue.unanswered) / capacity)
            window = growth.Window(
                self._loads, pool.answered - answered, pool.batches - batches, now - started
            )
            if not growth.is_complete(window, pool.target) and window.seconds < pool.spec.scale_down_after_s:
                return None
        self._loads, self._window = [], ([worker.id for worker in ready], now, pool.answered, pool.batches)
        return window

    # Its memory.

    @property
    def on_cuda(self) -> bool:
        return self.pool.builder.devices[0].startswith("cuda")

    @property
    def size(self) -> Size:
        return self.pool.size or sizes.guess(self.pool.builder.file_bytes, on_gpu=self.on_cuda)

    @property
    def devices(self) -> list[str]:
        """One for each worker of its target, whether that has started or not."""
        pool = self.pool
        started = [worker.device for worker in self._staying()]
        if pool.status is Status.FAILED:  # It may never load, so no room is kept for it.
            return started
        planned = list((Counter(pool.builder.planned) - Counter(started)).elements())
        return [*started, *planned, *pool.builder.devices * pool.target][: pool.target]

    def holds(self) -> Counter[str]:
        """What it takes once its target is met."""
        loaded = sum(worker.loaded for worker in self._staying())
        return sizes.taken(self.size, self.devices, loading=len(self.devices) - loaded)

    def at_least(self) -> Counter[str]:
        return sizes.taken(self.size, self.devices[: self.least])

    def surplus(self) -> Counter[str]:
        """What its autoscaled workers hold."""
        scales = self.pool.spec.autoscale and self.pool.target > self.least
        return self.holds() - self.at_least() if scales else Counter()

    def returning(self, *, at_work: bool = False) -> Counter[str]:
        """What its departing workers have yet to give back: all of them, or those still `at_work`."""
        pool, staying, kept = self.pool, self._staying(), self.devices
        leaving = [w for w in [*pool.workers, *pool.stopped] if w not in staying and w.thread.is_alive()]
        if at_work:
            leaving = [w for w in leaving if not w.stopped and (w.busy or not w.loaded)]
        return sizes.taken(self.size, kept + [w.device for w in leaving]) - sizes.taken(self.size, kept)

    def as_resident(self, *, blocked: bool) -> room.Resident:
        """One that is `blocked` waits for a call, so putting it to sleep would free nothing."""
        pool, oldest = self.pool, self.oldest_request
        running = for_clients(job for worker in pool.workers for job in worker.jobs)
        # An open sequence is lost with its worker, and a call whose client has left may run for long.
        if pool.queue.open_sequences or (oldest is None and online(running)):
            oldest = -math.inf
        elif oldest is None and (running or pool.queue.unanswered_low):
            oldest = room.ONLY_LOW
        last_online = max(pool.last_used, self._served_client_at)
        ready_since = pool.ready_since if pool.status is Status.READY else math.inf
        return room.Resident(
            name=pool.spec.label,
            holds=self.holds(),
            surplus=self.surplus(),
            may_sleep=self.on_demand and not blocked,
            last_used=-math.inf if self.only_background else max(last_online, pool.ready_since),
            last_online=last_online,
            oldest_request=oldest,
            ready_since=-math.inf if self.only_background else ready_since,
            load_s=pool.load_s,
        )

    def _staying(self) -> list[Worker]:
        return [worker for worker in self.pool.workers if not worker.outdated][: self.pool.target]
