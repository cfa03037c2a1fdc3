"""What is tried again after a failure, and when: a worker's load, and the jobs of a batch."""

from dataclasses import dataclass

from workers.errors import ServingError
from workers.handling.repeats import fail_together
from workers.job import Job
from workers.outcome import Fault, Remedy
from workers.scheduling.queue import BatchQueue
from workers.scheduling.worker import Worker

MAX_FIRST_LOAD_ATTEMPTS = 5
MAX_REQUEUES = 2  # Of a job that no handler saw. A child can die of merely reading one.


def restart_delay_s(failures_in_a_row: int) -> float:
    """Restart at once the first time; after that, keep a broken model from hogging the machine."""
    return 0.0 if failures_in_a_row <= 1 else min(2.0 ** min(failures_in_a_row - 2, 6), 60.0)


@dataclass
class Backoff:
    failures: int = 0
    since: float = 0.0
    next_try: float = 0.0  # Infinite once we have given up.

    def failed(self, now: float, *, give_up_after_s: float | None = None) -> None:
        """Only a model that never loaded is given up on: one that has served may be missing a mount."""
        self.failures += 1
        self.since = self.since or now
        self.next_try = now + restart_delay_s(self.failures)
        if give_up_after_s is not None and (
            self.failures >= MAX_FIRST_LOAD_ATTEMPTS or self.next_try - self.since >= give_up_after_s
        ):
            self.next_try = float("inf")


class Reruns:
    """Which jobs of a failed batch run again, with which others, and until when."""

    def __init__(self, queue: BatchQueue) -> None:
        self._queue = queue
        # When each job stops waiting, and what it hears then.
        self._limits: dict[Job, tuple[float, ServingError]] = {}

    def requeue(self, worker: Worker, jobs: list[Job], fault: Fault) -> list[Job]:
        """Put back the jobs that may run again, and return those that must fail."""
        handler_saw_them = fault.remedy is not Remedy.REQUEUE
        if handler_saw_them and not worker.in_flight.mode.repeatable:
            return jobs
        if any(job.streaming for job in jobs) and fault.remedy is Remedy.REPLACE:
            return jobs
        fresh = [job for job in jobs if not job.streaming]
        if fault.remedy is not Remedy.REPLACE and all(job.requeues < MAX_REQUEUES for job in fresh):
            for job in fresh:
                job.requeues += 1
        elif len(fresh) > 1 and _runs_one_batch(worker) and not worker.in_flight.mode.stateful:
            self._halve(fresh, worker.in_flight.deadline, fault)
        else:
            return jobs
        self._queue.put_back(fresh)
        return [job for job in jobs if job.streaming]

    def expire(self, now: float) -> None:
        for job, (deadline, error) in list(self._limits.items()):
            if now >= deadline:
                job.fail(error)
            if job.done:
                del self._limits[job]

    def _halve(self, jobs: list[Job], deadline: float, fault: Fault) -> None:
        """Split the batch after each death, until the request that causes it runs alone."""
        middle = len(jobs) // 2
        for half in jobs[:middle], jobs[middle:]:
            group = object()
            for job in half:
                job.group = group
                self._limits.setdefault(job, (deadline, fault.to_error(job.request.id)))


def fail_jobs(worker: Worker, jobs: list[Job], fault: Fault) -> None:
    """Jobs whose clients have left count too, since the fault may quote their requests."""
    if len(jobs) > 1 and not all(job.done for job in jobs):
        killed_it = fault.remedy is Remedy.REPLACE and _runs_one_batch(worker)
        splittable = killed_it or fault.remedy is Remedy.SPLIT
        splittable &= not (worker.in_flight.mode.stateful or any(job.streaming for job in jobs))
        fault = fail_together(fault, [job.request.id for job in jobs], worker.spec, splittable=splittable)
    for job in jobs:
        job.fail(fault.to_error(job.request.id))


def _runs_one_batch(worker: Worker) -> bool:
    """Async calls are not one batch: their halves would be in the next worker together again."""
    return worker.in_flight.mode.in_order or not worker.in_flight.mode.depth
