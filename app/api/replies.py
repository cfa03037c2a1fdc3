"""From a job to an HTTP response, whole or streamed."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.api.routing import server_of
from workers.job import Job
from workers.messages import Reply
from workers.messages import Request as Work
from workers.pool import Pool


async def answer(
    request: Request, pool: Pool, work: Work, version_in_url: str | None = None
) -> "JobResponse":
    """Submit the work, and wait for enough of the reply to know its status. The body has been read."""
    queue_s = 0.0
    try:
        job = pool.submit(work)
        try:
            # With the body read, all that `receive` can still report is a disconnect.
            return JobResponse(job, await job.next_reply(request.receive))
        finally:
            queue_s = job.queue_s
    finally:
        total_s = time.monotonic() - request.scope["relight.arrived"]
        server_of(request).metrics.prediction_finished(pool.spec, version_in_url, total_s, queue_s)


class JobResponse(Response):
    def __init__(self, job: Job, first: Reply) -> None:
        self._job = job
        self._streamed = first.more
        self.status_code = first.status
        self.body = b"" if first.status in (204, 304) else first.body
        timing = f"queue;dur={job.queue_s * 1000:.2f}"
        if first.more:
            framing = [(b"ts_stream_next", b"true")]
        else:
            timing += f", handler;dur={job.handler_s * 1000:.2f}"
            framing = [] if first.status in (204, 304) else [(b"content-length", b"%d" % len(first.body))]
        self.raw_headers = [*first.headers, *framing, (b"server-timing", timing.encode())]
        if first.content_type:
            self.raw_headers.append((b"content-type", first.content_type.encode()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            body, more = self.body, self._streamed
            while more:
                await send({"type": "http.response.body", "body": body, "more_body": True})
                piece = await self._job.next_reply(receive)
                body, more = piece.body, piece.more
            await send({"type": "http.response.body", "body": body})
        finally:
            self._job.abandon()
