"""Jobs that one process has and another runs. Replies, cancellation and backpressure all carry over."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from app.processes.link import PeerLink
from workers import clock, wire
from workers.errors import ProcessLost, ServingError
from workers.job import Job
from workers.messages import Reply


class MovableJob(Job):
    """A job whose client and worker may be in different processes."""

    passed_by = 0  # A bit for each process that has had it.
    refused = False  # The process that it was sent to did not let it into the queue.
    on_read: Callable[[], None] | None = None

    def take_reply(self) -> Reply:
        if self.on_read is not None:
            self.on_read()
        return Job.take_reply(self)


# Called when a job has left the other process. If that refused it, this gets the error and must deal with it.
OnEnd = Callable[[ServingError | None], None]


class Forwarding:
    """Both directions of one link."""

    def __init__(self, link: PeerLink, find_pool: Callable[[str], Any]) -> None:
        self.link = link
        self._find_pool = find_pool  # By its key.
        self._numbers = itertools.count()
        self._sent: dict[int, tuple[MovableJob, OnEnd]] = {}
        self._taken: dict[int, MovableJob] = {}
        link.handlers |= {
            wire.JOB: self._on_job,
            wire.READ: self._on_read,
            wire.CANCEL: self._on_cancel,
            wire.REPLY: self._on_reply,
            wire.ERROR: self._on_error,
        }

    def close(self) -> None:
        for number in list(self._sent):
            (job := self._ended(number)).fail(ProcessLost(job.request.id))
        for job in list(self._taken.values()):
            job.abandon()

    # The side that has the client.

    def send(self, pool_key: str, job: MovableJob, on_end: OnEnd) -> None:
        number = next(self._numbers)
        self._sent[number] = job, on_end
        job.on_cancel = partial(self._cancel, number)
        waited_s = clock.now() - job.arrived
        self.link.send(wire.JOB, number, pool_key, wire.pack_request(job.request), waited_s, job.passed_by)

    def _ended(self, number: int, refusal: ServingError | None = None) -> MovableJob:
        job, on_end = self._sent.pop(number)
        on_end(refusal)
        return job

    def _cancel(self, number: int) -> None:
        if number in self._sent:
            self._ended(number)
            self.link.send(wire.CANCEL, number)

    def _on_reply(self, number: int, packed: wire.Packed, queue_s: float, handler_s: float) -> None:
        if number not in self._sent:
            return
        reply = Reply(*packed)
        if reply.more:
            job = self._sent[number][0]
            job.on_read = partial(self.link.send, wire.READ, number)
        else:
            job = self._ended(number)
        job.queue_s, job.handler_s = queue_s, handler_s
        job.deliver(reply)

    def _on_error(self, number: int, packed: wire.Packed, queue_s: float | None) -> None:
        if number not in self._sent:
            return
        if queue_s is None:
            self._ended(number, wire.unpack_error(packed))
        else:
            job = self._ended(number)
            job.queue_s = queue_s
            job.fail(wire.unpack_error(packed))

    # The side that has the worker.

    def _on_job(self, number: int, key: str, request: wire.Packed, waited_s: float, passed_by: int) -> None:
        try:
            job = self._taken[number] = self._find_pool(key).submit(wire.unpack_request(request), passed_by)
        except ServingError as error:
            self.link.send(wire.ERROR, number, wire.pack_error(error), None)
        else:
            job.arrived -= waited_s
            job.on_change = partial(self._relay, number)
            if job.done:  # Submitting may reconcile the pool, which drops background jobs if a client waits.
                self._relay(number, job)

    def _relay(self, number: int, job: MovableJob) -> None:
        """A piece stays unread here until the client has read it there, so the handler still waits."""
        if job.done:
            del self._taken[number]
        if job.error is not None:
            self.link.send(
                wire.ERROR, number, wire.pack_error(job.error), None if job.refused else job.queue_s
            )
        elif (reply := job.unread_reply) is not None:
            self.link.send(wire.REPLY, number, wire.pack_result(reply), job.queue_s, job.handler_s)

    def _on_read(self, number: int) -> None:
        if job := self._taken.get(number):
            job.take_reply()

    def _on_cancel(self, number: int) -> None:
        if job := self._taken.get(number):
            job.abandon()
