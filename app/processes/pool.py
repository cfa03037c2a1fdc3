"""A model whose workers are spread over the server's processes. Each process has a pool for its own part."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import anyio

from app.processes.forwarding import MovableJob
from app.processes.parts import OWNER, Assignment, Part, Report, shares, split
from workers import clock
from workers.description import Description
from workers.errors import ProcessLost, ServingError, Unavailable
from workers.failures import Failure, LoadFailed
from workers.job import Job
from workers.messages import Request
from workers.policies.sizes import Size
from workers.pools.pool import KEPT_FAILURES, Pool, Status
from workers.scheduling.worker import WorkerSnapshot, WorkerView
from workers.spec import ModelSpec

if TYPE_CHECKING:
    from app.processes.mesh import ProcessMesh

SHORT_WAIT_S = 0.005  # Forwarding costs both event loops, so it is not worth it to save less.
HAND_OVER_AFTER_S = 0.05  # A job that has waited this long goes to a process with an idle worker.

T = TypeVar("T")


class SpreadPool:
    """Used as a `Pool`. It holds this process's pool, and routes each request to the best part.

    What it defines is the whole model's. Anything else, such as `workers`, is the local pool's.
    """

    def __init__(self, local: Pool, mesh: "ProcessMesh", key: str, *, home: int, kept_whole: bool) -> None:
        """Its first worker goes to the process `home`. With `kept_whole`, all stay in the owner."""
        self.local, self.spec, self.key, self.parts = local, local.spec, key, mesh.parts_of(key)
        self.failures: deque[Failure] = deque(maxlen=KEPT_FAILURES)
        self.restarts = 0
        self.has_loaded = False
        self.unready_since = math.inf
        self.handed_over = 0  # The jobs that left this queue for another process, and may come back.
        self._mesh, self._kept_whole = mesh, kept_whole
        self._changed = anyio.Event()
        self._first_placement = local.builder.placement
        self._last_failure: Failure | None = None
        self._local_restarts = self._answered = 0
        self._handler_s = 0.0
        self._job_s = SHORT_WAIT_S  # What the handler has lately taken for a job.
        self._assign(Assignment(0, 0, 0, home, True, time.monotonic_ns(), 0))
        local.watch(self._on_local_change)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    # The whole model's state.

    @property
    def target(self) -> int:
        return self.local.target if self._scales_itself else self.assignment.target * self.local.enabled

    @property
    def status(self) -> Status:
        if self._is_remote:
            owner = self.parts.get(OWNER)
            return owner.report.status if owner else Status.LOADING
        status = self.local.status
        if status is Status.READY or self.assignment.whole or not self.target:
            return status
        if any(report.status is Status.READY for report in self._reports):
            return Status.READY
        return Status.FAILED if self.load_failure else Status.LOADING

    @property
    def load_failure(self) -> Failure | None:
        return self.local.load_failure if self._holds[self._mesh.index] else self._remote_failure

    @property
    def description(self) -> Description | None:
        return self.local.description or _first(report.description for report in self._reports)

    @property
    def size(self) -> Size | None:
        return self.local.size or _first(worker.size for worker in self.all_workers)

    @property
    def used_at(self) -> float | None:
        times = [self.local.used_at, *(report.used_at for report in self._reports)]
        return max(filter(None, times), default=None)

    @property
    def all_workers(self) -> Sequence[WorkerView]:
        workers: list[WorkerView] = [worker for report in self._reports for worker in report.workers]
        return sorted([*self.local.workers, *workers], key=lambda worker: worker.id)

    @property
    def backlog(self) -> int:
        return self.local.backlog + sum(report.waiting[False] for report in self._reports)

    @property
    def low_backlog(self) -> int:
        return self.local.low_backlog + sum(report.waiting[True] for report in self._reports)

    def has_sequence_of(self, request: Request) -> bool:
        sequence = self.local.queue.sequence_id(request)
        is_elsewhere = any(sequence in report.sequences for report in self._reports)
        return is_elsewhere or self.local.has_sequence_of(request)

    @property
    def _reports(self) -> list[Report]:
        return [part.report for part in self.parts.values()]

    @property
    def _current_reports(self) -> list[Report]:
        return [report for report in self._reports if report.revision == self.assignment.revision]

    @property
    def _remote_failure(self) -> Failure | None:
        return _first(report.load_failure for report in self._current_reports)

    # Waiting for it.

    async def described(self, *, low: bool = False) -> Description:
        """Until the model has loaded, this asks a process that runs it, which wakes it if it must."""
        give_up_at = clock.now() + self.spec.startup_timeout_s
        while not (description := self.description):
            if self._holds[self._mesh.index] or not self.local.enabled:
                return await self.local.described(low=low)
            if part := self._least_loaded(0, low=False):
                with contextlib.suppress(ProcessLost):
                    return cast(Description, await part.forwarding.link.ask("describe", self.key, low))
            with clock.move_on_after(give_up_at - clock.now()) as waiting:
                await self._changed.wait()
            if waiting.cancelled_caught:
                raise Unavailable(f"The server process that runs model {self.spec.label} has not come back")
        return description

    async def wait_settled(self) -> None:
        """Raises LoadFailed."""
        while True:
            if self.local.enabled and (failure := self.local.load_failure or self._remote_failure):
                raise LoadFailed(self.spec.label, failure)
            if self._is_settled():
                return
            await self._changed.wait()

    async def claim_workers(self) -> None:
        await self.local.claim_workers()
        await self.wait_settled()

    def _is_settled(self) -> bool:
        if not self.local.settled or (self.handed_over and not self.local.enabled):
            return False
        if self._mesh.index != OWNER:  # A follower waits only for its own part to leave.
            return True
        expected = {index for index, share in enumerate(self._shares) if share and index != OWNER}
        settled = sum(report.settled for report in self._current_reports)
        return settled == len(self.parts) and expected <= self.parts.keys()

    # Changing it. The registry calls these in the owner, and a follower calls `follow` with the result.

    def configure(self, spec: ModelSpec) -> None:
        self.local.configure(spec)
        self.spec = spec

    def scale(self, min_workers: int, max_workers: int, *, wake: bool = True) -> None:
        whole = self._must_be_whole()
        target = min(max(self.target, min_workers), max_workers) if min_workers else 0
        home, code, revision = self.assignment.home, self.assignment.code, time.monotonic_ns()
        self.follow(Assignment(min_workers, max_workers, target, home, whole, code, revision), wake=wake)

    def move(self, reason: str, *, for_good: bool = False) -> bool:
        """The other parts follow our report, which nothing else would send if this one has no worker."""
        self._mesh.touch(self)
        return self.local.move(reason, for_good=for_good)

    def replaced(self) -> None:
        """Call it when the local pool has been given new code."""
        self.spec, self._first_placement = self.local.spec, self.local.builder.placement
        if self._mesh.index == OWNER:
            self._assign(self.assignment._replace(code=(now := time.monotonic_ns()), revision=now))
            if self.assignment.whole != self._must_be_whole():
                self.scale(self.local.min_workers, self.local.max_workers)
            self._mesh.touch(self)

    def follow(self, assignment: Assignment, *, wake: bool = False) -> None:
        self._assign(assignment)
        target = None if self._scales_itself else self._shares[self._mesh.index]
        self.local.scale(assignment.min_workers, assignment.max_workers, wake=wake, target=target)

    def _must_be_whole(self) -> bool:
        """Whether the model keeps a promise that takes one queue, or one view of the hardware."""
        return (
            self._kept_whole
            or not self.local.builder.on_cpu
            or bool(self.spec.parallel_type)
            or self.spec.elastic
            or self.spec.sequence_batching
            or self.spec.refuse_when_busy
            or self.spec.strict_batch_delay
            or self.spec.queue_size < self._mesh.processes
        )

    def _assign(self, assignment: Assignment) -> None:
        self.assignment, indices = assignment, range(self._mesh.processes)
        # A whole model lives in the owner, whose local pool alone decides when it sleeps, wakes and grows.
        self._is_remote = assignment.whole and self._mesh.index != OWNER
        self._scales_itself = assignment.whole and not self._is_remote
        if assignment.whole:
            self._holds = [index == OWNER for index in indices]
            self._shares = [assignment.target * holds for holds in self._holds]
        else:
            self._shares = shares(assignment.target, assignment.home, len(indices))
            self._holds = [share > 0 for share in self._shares]
        weights = [share or holds for share, holds in zip(self._shares, self._holds, strict=True)]
        self._rooms = [max(room, 1) for room in split(self.local.queue.limit, weights)]

    # What the processes tell each other.

    def report(self) -> Report:
        local = self.local
        if answered := local.answered - self._answered:
            job_s = (local.handler_s - self._handler_s) / answered
            self._job_s += (job_s - self._job_s) * min(answered / 8, 1)
            self._answered, self._handler_s = local.answered, local.handler_s
        placement = local.builder.placement
        return Report(
            revision=self.assignment.revision,
            status=local.status,
            settled=local.settled,
            load_failure=local.load_failure if self._holds[self._mesh.index] else None,
            has_loaded=self.has_loaded,
            moved_because=placement.reason if placement != self._first_placement else "",
            used_at=local.used_at,
            unanswered=(local.queue.load(low=False), local.queue.load(low=True)),
            waiting=(local.backlog, local.low_backlog),
            workers=tuple(map(WorkerSnapshot.of, local.workers)),
            sequences=local.queue.open_sequences,
            description=local.description,
        )

    def on_report(self) -> None:
        """Another part has reported, or gone."""
        for report in self._current_reports:
            self.has_loaded |= report.has_loaded
            if report.moved_because:
                self.local.move(report.moved_because)
        self.hand_over()
        self.local.reconcile()

    def note_failures(self, failures: list[Failure], restarts: int) -> None:
        """The owner keeps those of all the parts."""
        self.failures += failures
        self.restarts += restarts
        self._mesh.tell_owner("failures", self.key, failures, restarts)

    def _on_local_change(self) -> None:
        local, assignment = self.local, self.assignment
        # The local pool also changes by itself: it sleeps, wakes and grows, and shutting down empties it.
        least, most, target = local.min_workers, local.max_workers, self.target
        if assignment[:3] != (least, most, target):
            self._assign(assignment._replace(min_workers=least, max_workers=most, target=target))
        if local.failures and local.failures[-1] is not self._last_failure:  # Each one is announced.
            self._last_failure = local.failures[-1]
            self.note_failures([self._last_failure], 0)
        if local.restarts > self._local_restarts:
            self.note_failures([], local.restarts - self._local_restarts)
            self._local_restarts = local.restarts
        if local.load_failure and local.status is not Status.READY:
            self.hand_over(after_s=0)  # It is about to refuse whatever waits.
        for job in local.queue.waiting() if self._is_remote and not local.enabled else ():
            job.fail(local.refusal())  # The local pool would start a worker for them.
        self.has_loaded |= local.has_loaded
        unready = self.target and self.status is not Status.READY
        self.unready_since = min(self.unready_since, clock.now()) if unready else math.inf
        self._announce_change()

    def _announce_change(self) -> None:
        self._mesh.touch(self)
        if self._changed.statistics().tasks_waiting:
            self._changed.set()
            self._changed = anyio.Event()

    # Routing.

    def submit(self, request: Request, passed_by: int = 0) -> MovableJob:
        """`passed_by` has a bit for each process that has passed the request on."""
        local, mesh, low = self.local, self._mesh, request.low
        mesh.touch(self)
        passed_by |= 1 << mesh.index
        is_full = local.queue.depth(low=low) >= self._rooms[mesh.index]
        if is_full and not (low or request.background) and local.queue.newest_background():
            is_full = False  # A shadow's copies take no room from a client.
        if part := self._better_part(passed_by, is_full=is_full, low=low):
            job = MovableJob(request, lambda job: None)
            job.passed_by = passed_by
            part.send(self.key, job)
        elif is_full and not self.assignment.whole and self._holds[mesh.index]:
            raise local.refusal(low=low)
        else:
            job = local.submit(request, MovableJob)  # type: ignore[assignment]
            job.passed_by = passed_by
            if local.spec.sequence_batching:  # Its next request may reach any process, under a split too.
                mesh.report()
        return job

    def hand_over(self, after_s: float = HAND_OVER_AFTER_S) -> None:
        """Move waiting jobs to where they can run now, as one queue would have had it."""
        index, too_old = self._mesh.index, clock.now() - after_s
        for job in self.local.queue.waiting():
            assert isinstance(job, MovableJob)
            # One that may have killed a worker keeps its place, and its count of tries.
            if self._holds[index] and (job.arrived > too_old or job.requeues or job.group is not None):
                continue
            part = self._least_loaded(1 << index, low=job.low)
            takes = self._could_start if self._holds[index] else self._has_room
            if not (part and takes(part, low=job.low) and self.local.queue.withdraw(job)):
                continue
            if self.assignment.whole:  # Only the owner has a real queue, and decides what that accepts.
                part.send(self.key, job)
            else:  # This queue has accepted the job, so it takes the job back if the other part refuses it.
                self.handed_over += 1
                part.send(self.key, job, partial(self._hand_over_ended, job))

    def _hand_over_ended(self, job: Job, refusal: ServingError | None) -> None:
        self.handed_over -= 1
        if refusal and self.status is Status.FAILED:
            job.fail(refusal)
        elif refusal:
            self.local.queue.put_back([job])
            self.local.reconcile()
        self._announce_change()

    def _better_part(self, passed_by: int, *, is_full: bool, low: bool) -> Part | None:
        """Where to forward a new job, or None to keep it."""
        local, index = self.local, self._mesh.index
        if not self._holds[index]:
            return self._least_loaded(passed_by, low=low)
        is_ready = local.status is Status.READY
        may_stay = is_ready and not is_full
        if may_stay and passed_by != 1 << index:  # It has been forwarded already.
            return None
        share, load = self._shares[index], len(local.queue.unanswered) if low else local.queue.load(low=False)
        if may_stay and (load < share * local.spec.batch_size or load * self._job_s < SHORT_WAIT_S * share):
            return None
        if (part := self._least_loaded(passed_by, low=low)) is None:
            return None
        if is_full:
            return part if self._has_room(part, low=low) else None
        if part.report.status is not Status.READY:
            return None
        is_sooner = (part.ahead_of(low=low) + 1) * share <= load * self._shares[part.index]
        return part if is_sooner or not is_ready else None

    def _least_loaded(self, passed_by: int, *, low: bool) -> Part | None:
        # A process that is frozen refuses nothing, so what we give it has a limit of its own.
        local, holds, most = self.local, self._holds, 2 * self.local.queue.limit
        most += self.assignment.target * max(local.spec.batch_size, local.builder.mode.depth)
        parts = [p for p in self.parts.values() if holds[p.index] and not passed_by >> p.index & 1]

        def rank(part: Part) -> tuple[bool, float, int]:
            ahead = part.ahead_of(low=low) / (self._shares[part.index] or 1)
            return part.report.status is not Status.READY, ahead, part.load[True]

        return min([part for part in parts if part.ours[low] < most], key=rank, default=None)

    def _has_room(self, part: Part, *, low: bool) -> bool:
        return part.load[low] < self._rooms[part.index] + self._shares[part.index] * self.spec.batch_size

    def _could_start(self, part: Part, *, low: bool) -> bool:
        """Whether a job would start sooner there than here."""
        if part.report.status is not Status.READY:
            return False
        if self.local.status is not Status.READY:
            return self._has_room(part, low=low)
        # Both classes count, or a job would go back and forth between workers that run low-priority batches.
        return sum(part.load) < self._shares[part.index] * self.spec.batch_size


def _first(values: Iterable[T | None]) -> T | None:
    return next(filter(None, values), None)
