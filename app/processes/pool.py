"""A pool whose workers are spread over the server's processes. Each process has one, for its own part."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from app.processes import shares
from app.processes.parts import Assignment, FarWorker, Part, Report
from workers.failures import Failure
from workers.job import Job
from workers.logs import Tags
from workers.messages import Request
from workers.outcome import Outcome
from workers.pools.builder import Builder, Shared
from workers.pools.pool import Pool, Status
from workers.scheduling.worker import Worker, WorkerView

SHORT_WAIT_S = 0.005  # Forwarding costs both event loops, so it is not worth it to save less.
HAND_OVER_AFTER_S = 0.05  # A job that has waited this long goes to a process with an idle worker.


class Mesh(Protocol):
    """The other processes, as a pool sees them."""

    index: int
    processes: int

    def touch(self, pool: "SpreadPool") -> None:
        """Have the others told soon, if the pool has changed."""

    def report(self) -> None:
        """Tell them now."""

    def tell_owner(self, *message: object) -> None: ...


class SpreadPool(Pool):
    """`target`, `status` and the views are the whole model's. `workers` and `queue` are this part's."""

    def __init__(
        self, builder: Builder, shared: Shared, at_startup: bool, mesh: Mesh, key: str, parts: dict[int, Part]
    ) -> None:
        super().__init__(builder, shared, at_startup=at_startup)
        self.key = key
        self.parts = parts
        self.leaving = False  # A follower's part that is going has only its own requests to wait for.
        self._mesh = mesh
        self._handed_over = 0  # The jobs that left this queue for another process, and may come back.
        self._job_s = SHORT_WAIT_S  # What the handler has lately taken for a job.
        self._first_placement = builder.placement
        self._take_orders(Assignment(0, 0, 0, shares.OWNER, True, 0, 0))

    @property
    def share(self) -> int:
        return self._shares[self._mesh.index]

    @property
    def status(self) -> Status:
        if self._is_far:
            home = self.parts.get(self.orders.home)
            return home.report.status if home else Status.LOADING
        status = super().status
        if status is Status.READY or not self.target:
            return status
        if any(part.report.status is Status.READY for part in self.parts.values()):
            return Status.READY
        return status

    @property
    def wants_workers(self) -> bool:
        return not self._is_far and super().wants_workers

    @property
    def _is_far(self) -> bool:
        """The model lives wholly in another process, which alone decides when it sleeps and wakes."""
        return self.orders.whole and self._mesh.index != self.orders.home

    @property
    def all_workers(self) -> Sequence[WorkerView]:
        far = (worker for part in self.parts.values() for worker in part.report.workers)
        workers: list[WorkerView] = [*self.workers, *far]
        return sorted(workers, key=lambda worker: worker.id)

    @property
    def backlog(self) -> int:
        return len(self.queue) + sum(part.report.waiting for part in self.parts.values())

    def follow(self, orders: Assignment) -> None:
        self._take_orders(orders)
        self.min_workers, self.max_workers, self.target = orders[:3]
        self._shared.targets_changed()
        self._try_afresh()

    def report(self) -> Report:
        placement = self.builder.placement
        return Report(
            revision=self.orders.revision,
            status=super().status,
            settled=super()._is_settled(),
            load_failure=self.load_failure if self._holds(self._mesh.index) else None,
            has_loaded=self.has_loaded,
            moved_because=placement.reason if placement != self._first_placement else "",
            last_used=self.last_used if self.workers else 0.0,
            unanswered=len(self.queue.unanswered),
            waiting=len(self.queue),
            workers=tuple(map(FarWorker.of, self.workers)),
            sequences=self.queue.open_sequences,
            about=self.about if self.workers else {},
        )

    def hear(self) -> None:
        """A part has reported, or gone."""
        current = [p.report for p in self.parts.values() if p.report.revision == self.orders.revision]
        for report in current:
            self.has_loaded |= report.has_loaded
            self.last_used = max(self.last_used, report.last_used)
            self.size = self.size or next((worker.size for worker in report.workers if worker.size), None)
            self.about = self.about if self.workers and self.about else report.about or self.about
            if report.moved_because:
                self.move(report.moved_because)
        self.queue.open_elsewhere = frozenset().union(*(p.report.sequences for p in self.parts.values()))
        if not self._holds(self._mesh.index):
            self.load_failure = next((report.load_failure for report in current if report.load_failure), None)
        self.hand_over()
        self.reconcile()

    # Routing.

    def submit(self, request: Request, passed_by: int = 0) -> Job:
        self._mesh.touch(self)
        passed_by |= 1 << self._mesh.index
        is_full = len(self.queue) >= self._rooms[self._mesh.index]
        if (part := self._better_part(passed_by, is_full=is_full)) is None:
            if is_full and self.share:
                raise self._refusal(self.status)
            job = super().submit(request)
            job.passed_by = passed_by
            if self.spec.sequence_batching:  # Its next request may reach any process, under a split too.
                self._mesh.report()
        else:
            job = Job(request, _nothing)
            job.passed_by = passed_by
            self._forward(job, part)
        return job

    def hand_over(self) -> None:
        """Move waiting jobs to where they can run now, as one queue would have had it."""
        too_old = time.monotonic() - HAND_OVER_AFTER_S
        for job in self.queue.waiting():
            if self._holds(self._mesh.index):
                # One that may have killed a worker keeps its place, and its count of tries.
                due = job.arrived < too_old and not job.requeues and job.group is None
                part = self._least_loaded(1 << self._mesh.index) if due else None
                part = part if part and self._could_start(part) else None
            else:
                part = self._least_loaded(1 << self._mesh.index)
                part = part if part and self._has_room(part) else None
            if part and self.queue.withdraw(job):
                self._hand_to(job, part)

    def _hand_to(self, job: Job, part: Part) -> None:
        """This queue has accepted the job, so it takes the job back if the other part refuses it."""
        if self.orders.whole:  # Only its home has a real queue, and decides what that accepts.
            self._forward(job, part)
        else:
            self._handed_over += 1
            part.job_sent()
            part.forwarding.send(self.key, job, partial(self._hand_over_ended, part), self._take_back)

    def _hand_over_ended(self, part: Part) -> None:
        part.job_ended()
        self._handed_over -= 1
        self._announce_change()

    def _take_back(self, job: Job) -> None:
        self.queue.put_back([job])
        self.on_demand_changed()
        self.reconcile()

    def _better_part(self, passed_by: int, *, is_full: bool) -> Part | None:
        """Where to forward a new job, or None to keep it."""
        index = self._mesh.index
        if not self._holds(index):
            return self._least_loaded(passed_by)
        is_ready = super().status is Status.READY
        may_stay = is_ready and not is_full
        if may_stay and passed_by != 1 << index:  # It has been forwarded already.
            return None
        share, load = self.share, len(self.queue.unanswered)
        if may_stay and (load < share * self.spec.batch_size or load * self._job_s < SHORT_WAIT_S * share):
            return None
        if (part := self._least_loaded(passed_by)) is None:
            return None
        if is_full:
            return part if self._has_room(part) else None
        if part.report.status is not Status.READY:
            return None
        return part if not is_ready or (part.load + 1) * share <= load * self._shares[part.index] else None

    def _least_loaded(self, passed_by: int) -> Part | None:
        # A process that is frozen refuses nothing, so what we give it has a limit of its own.
        most = 2 * self.queue.limit + self.target * max(self.spec.batch_size, self.builder.mode.depth)
        parts = [p for p in self.parts.values() if self._holds(p.index) and not passed_by >> p.index & 1]
        return min(
            (part for part in parts if part.ours < most),
            key=lambda p: (p.report.status is not Status.READY, p.load / (self._shares[p.index] or 1)),
            default=None,
        )

    def _has_room(self, part: Part) -> bool:
        return part.load < self._rooms[part.index] + self._shares[part.index] * self.spec.batch_size

    def _could_start(self, part: Part) -> bool:
        """Whether a job would start sooner there than here."""
        capacity = self._shares[part.index] * self.spec.batch_size
        if super().status is not Status.READY:
            capacity += self._rooms[part.index]
        return part.report.status is Status.READY and part.load < capacity

    def _holds(self, index: int) -> bool:
        return index == self.orders.home if self.orders.whole else self._shares[index] > 0

    def _forward(self, job: Job, part: Part) -> None:
        part.job_sent()
        part.forwarding.send(self.key, job, part.job_ended)

    # What a pool does anyway, and the others need to hear of.

    def reconcile(self) -> None:
        if self.orders[:3] != (self.min_workers, self.max_workers, self.target):
            self._retarget()
        super().reconcile()
        self._mesh.touch(self)

    def replace(self, builder: Builder) -> None:
        self._first_placement = builder.placement
        super().replace(builder)

    def on_outcome(self, worker: Worker, jobs: list[Job], outcome: Outcome) -> None:
        self._job_s += (outcome.handler_s / (len(jobs) or 1) - self._job_s) / 8
        super().on_outcome(worker, jobs, outcome)

    def _record(self, failure: Failure, event: str, tags: Tags) -> None:
        super()._record(failure, event, tags)
        self._mesh.tell_owner("failure", self.key, failure)

    def _count_restart(self) -> None:
        super()._count_restart()
        self._mesh.tell_owner("restart", self.key)

    def _retarget(self) -> None:
        """Take the worker counts from the pool itself, as when it is removed or aborted."""
        self._take_orders(Assignment(self.min_workers, self.max_workers, self.target, *self.orders[3:]))

    def _take_orders(self, orders: Assignment) -> None:
        self.orders = orders
        self._shares = shares.shares(orders.target, orders.home, self._mesh.processes)
        if orders.whole:
            self._shares = [orders.target * (index == orders.home) for index in range(self._mesh.processes)]
        holders = [share or self._holds(index) for index, share in enumerate(self._shares)]
        self._rooms = [max(room, 1) for room in shares.split(self.queue.limit, holders)]

    def _wanted(self) -> int:
        return 0 if self._is_far else super()._wanted()

    def _is_settled(self) -> bool:
        for index, share in enumerate([] if self.leaving else self._shares):
            if part := self.parts.get(index):
                if part.report.revision != self.orders.revision or not part.report.settled:
                    return False
            elif share and index != self._mesh.index:
                return False
        return not (self._handed_over and not self.enabled) and super()._is_settled()

    def _failed_load(self) -> Failure | None:
        reports = (part.report for part in self.parts.values())
        failures = (report.load_failure for report in reports if report.revision == self.orders.revision)
        return self.load_failure or next(filter(None, failures), None)


class OwnedPool(SpreadPool):
    """The owner's part. The registry scales and replaces it as it would any pool, and that makes orders."""

    code = 0
    preferred_home = shares.OWNER
    kept_whole = False

    def replace(self, builder: Builder) -> None:
        self.code = time.monotonic_ns()
        super().replace(builder)

    def _try_afresh(self) -> None:
        self._retarget()
        super()._try_afresh()

    def _retarget(self) -> None:
        whole = self.kept_whole or shares.needs_one_process(
            self.spec, on_cpu=self.builder.on_cpu, processes=self._mesh.processes
        )
        home = shares.OWNER if whole else self.preferred_home
        counts = self.min_workers, self.max_workers, self.target
        self._take_orders(Assignment(*counts, home, whole, self.code, time.monotonic_ns()))


def _nothing(job: Job) -> None:
    pass
