"""Send requests to a pool as one batch, and wait for its answers or its failure."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import anyio

from workers.errors import ServingError, TimedOut
from workers.failures import Failure
from workers.job import Job
from workers.messages import Reply, Request
from workers.pools.pool import Pool

_HOLD_MS = 60_000  # All are there at once; this only keeps the first from leaving alone.
_HANG_REPORT_S = 30


@dataclass
class Result:
    replies: list[Reply] = field(default_factory=list)  # As far as each came. One cut short has `more`.
    failure: Failure | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None


async def send_batch(pool: Pool, requests: Sequence[Request]) -> Result:
    """The pool is ours alone. A refusal of a request is an answer, unless its status is 500 or more."""
    spec, earlier, has_failed = pool.spec, list(pool.failures), anyio.Event()
    replies = [Reply(bytearray(), more=True) for _ in requests]  # type: ignore[arg-type]
    timed_out = False

    def new_failure() -> Failure | None:
        return next((each for each in pool.failures if each not in earlier), None)

    async def read(job: Job, reply: Reply) -> None:
        nonlocal timed_out
        try:
            while reply.more and len(reply.body) <= spec.max_response_size:  # A stream may have no end.
                piece = await job.next_reply()
                reply.body += piece.body
                reply.content_type, reply.headers = reply.content_type or piece.content_type, piece.headers
                reply.status, reply.more = job.status, piece.more
        except ServingError as error:
            timed_out |= isinstance(error, TimedOut)
            if not new_failure() and not isinstance(error, TimedOut):
                reply.body, reply.status, reply.more = error.message.encode(), error.status, False
        finally:
            job.abandon()

    async def stop_at_failure() -> None:
        """The pool might go on to run the batch again in halves."""
        await has_failed.wait()
        for job in jobs:
            job.abandon()

    held = replace(spec, queue_size=max(len(requests), spec.queue_size), client_timeout_ms=0)
    pool.queue.configure(
        replace(held, max_batch_delay_ms=_HOLD_MS, strict_batch_delay=True, batch_by_size=False)
    )
    online = [replace(each, background=False, low_priority=False, callers=()) for each in requests]
    jobs = [pool.submit(request) for request in online]
    pool.queue.configure(replace(held, max_batch_delay_ms=0, batch_by_size=False))
    pool.queue.wake_all()
    pool.watch(lambda: has_failed.set() if not has_failed.is_set() and new_failure() else None)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_at_failure)
        async with anyio.create_task_group() as readers:
            for job, reply in zip(jobs, replies, strict=True):
                readers.start_soon(read, job, reply)
        if timed_out:  # Clients are answered first, and the line that it hung on comes after.
            with anyio.move_on_after(_HANG_REPORT_S):
                await has_failed.wait()
        tasks.cancel_scope.cancel()
    pool.queue.configure(spec, pool.builder.mode.call_size)
    replies = [replace(reply, body=bytes(reply.body)) for reply in replies]
    unexplained = Failure(kind="timeout", type="Timeout", message="no answer in time") if timed_out else None
    return Result(replies, new_failure() or unexplained or _error_status(replies))


def _error_status(replies: list[Reply]) -> Failure | None:
    for reply in replies:
        if reply.status >= 500:
            said = reply.body[:1000].decode(errors="replace")
            return Failure(kind="handler", type=f"Status {reply.status}", message=said)
    return None
