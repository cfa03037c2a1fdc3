"""Jobs that one process has and another runs. Replies, cancellation and a stream's pace all carry over."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from app.processes.link import Link, PackedError, ProcessLost, pack_error, unpack_error
from workers.errors import ServingError
from workers.job import Job
from workers.messages import Reply, Request
from workers.runners.process.wire import Packed, pack_request, unpack_request

# It is given the pool's key, the request, and a bit for each process that has passed the request on.
Accept = Callable[[str, Request, int], Job]


class _Sent(NamedTuple):
    job: Job
    on_end: Callable[[], None]
    on_refusal: Callable[[Job], None] | None


class Forwarding:
    """Both directions of one link."""

    def __init__(self, link: Link, accept: Accept) -> None:
        self._link = link
        self._accept = accept
        self._numbers = itertools.count()
        self._sent: dict[int, _Sent] = {}
        self._taken: dict[int, Job] = {}
        link.handlers |= {
            "job": self._on_job,
            "read": self._on_read,
            "cancel": self._on_cancel,
            "reply": self._on_reply,
            "error": self._on_error,
        }

    def close(self) -> None:
        for number in list(self._sent):
            (job := self._ended(number)).fail(ProcessLost(job.request.id))
        for job in list(self._taken.values()):
            job.abandon()

    # The side that has the client.

    def send(
        self,
        pool_key: str,
        job: Job,
        on_end: Callable[[], None],
        on_refusal: Callable[[Job], None] | None = None,
    ) -> None:
        """A job that the other process refuses goes to `on_refusal` after `on_end`, or else fails."""
        number = next(self._numbers)
        self._sent[number] = _Sent(job, on_end, on_refusal)
        job.on_cancel = partial(self._cancel, number)
        self._link.send("job", number, pool_key, job.arrived, job.passed_by, pack_request(job.request))

    def _ended(self, number: int) -> Job:
        sent = self._sent.pop(number)
        sent.on_end()
        return sent.job

    def _cancel(self, number: int) -> None:
        if number in self._sent:
            self._ended(number)
            self._link.send("cancel", number)

    def _on_reply(self, number: int, queue_s: float, handler_s: float, *parts: Any) -> None:
        if number not in self._sent:
            return
        reply = Reply(*parts)
        if reply.more:
            job = self._sent[number].job
            job.on_read = partial(self._link.send, "read", number)
        else:
            job = self._ended(number)
        job.queue_s, job.handler_s = queue_s, handler_s
        job.deliver(reply)

    def _on_error(self, number: int, queue_s: float | None, error: PackedError) -> None:
        if number not in self._sent:
            return
        on_refusal, job = self._sent[number].on_refusal, self._ended(number)
        if on_refusal and queue_s is None:
            on_refusal(job)
        else:
            job.queue_s, job.refused = queue_s or 0.0, queue_s is None
            job.fail(unpack_error(error))

    # The side that has the worker.

    def _on_job(self, number: int, pool_key: str, arrived: float, passed_by: int, request: Packed) -> None:
        try:
            job = self._taken[number] = self._accept(pool_key, unpack_request(request), passed_by)
        except ServingError as error:
            self._link.send("error", number, None, pack_error(error))
        else:
            job.arrived = arrived  # All processes share the monotonic clock.
            job.on_change = partial(self._relay, number)

    def _relay(self, number: int, job: Job) -> None:
        """A piece stays unread here until the client has read it there, so the handler still waits."""
        if job.done:
            del self._taken[number]
        if job.error is not None:
            self._link.send("error", number, None if job.refused else job.queue_s, pack_error(job.error))
        elif (reply := job.unread_reply) is not None:
            parts = reply.body, reply.content_type, reply.status, reply.headers, reply.more
            self._link.send("reply", number, job.queue_s, job.handler_s, *parts)

    def _on_read(self, number: int) -> None:
        if job := self._taken.get(number):
            job.take_reply()

    def _on_cancel(self, number: int) -> None:
        if job := self._taken.get(number):
            job.abandon()
