"""From a job to an HTTP response, whole or streamed."""

import asyncio
import logging

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.http.on_uvicorn.shortcuts import abandon_on_disconnect
from app.http.routing import server_of
from app.http.sender import Sender
from workers import messages
from workers.errors import ClientLeft, ServingError
from workers.formats import codec
from workers.job import Job
from workers.messages import Reply
from workers.pools.pool import Pool
from workers.spec import ModelSpec

log = logging.getLogger("relight")

_NO_BODY = (204, 304)


async def answer(
    request: Request, pool: Pool, work: messages.Request, version_in_url: str | None = None
) -> "JobResponse":
    """Submit the work, and wait for enough of the reply to know its status. The body has been read."""
    # With the body read, all that `receive` can still report is a disconnect.
    job, first = await server_of(request).predictions.submit(
        pool,
        work,
        version_in_url,
        request.scope["relight.arrived"],
        lambda job: None if abandon_on_disconnect(request.receive, job) else request.receive,
    )
    return JobResponse(job, first, pool.spec)


class JobResponse(Response):
    def __init__(self, job: Job, first: Reply, spec: ModelSpec) -> None:
        self._job = job
        self._spec = spec
        self.status_code = first.status
        has_body = first.status not in _NO_BODY
        self._streamed = has_body and first.more
        self.is_whole = has_body and not first.more  # If so, `body` is all of it.
        # The worker has checked every other header.
        self._is_plain = self.is_whole and first.content_type.isprintable()
        self.body: bytes = first.body if has_body else b""
        timing = b"queue;dur=%.2f" % (job.queue_s * 1000)
        if self._streamed:
            framing = [(b"ts_stream_next", b"true")]
        else:
            timing += b", handler;dur=%.2f" % (job.handler_s * 1000)
            framing = [(b"content-length", b"%d" % len(first.body))] if has_body else []
        self.raw_headers = [*first.headers, *framing, (b"server-timing", timing)]
        if first.content_type and first.content_type != codec.LOOSE_JSON:
            self.raw_headers.append((b"content-type", first.content_type.encode()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers = self.status_code, self.raw_headers
        # A middleware that wraps `send` wants to see the messages.
        if self._is_plain and isinstance(send, Sender) and send.whole(status, headers, self.body):
            return
        try:
            await send({"type": "http.response.start", "status": status, "headers": headers})
            if self._streamed:
                await self._stream(receive, send)
            else:
                await send({"type": "http.response.body", "body": self.body})
        finally:
            self._job.abandon()

    async def _stream(self, receive: Receive, send: Send) -> None:
        """After a failure it returns with the response unfinished, and the connection is then dropped."""
        timeout_s = self._spec.response_timeout_s

        async def write(body: bytes, more: bool) -> None:
            async with asyncio.timeout(timeout_s):
                await send({"type": "http.response.body", "body": body, "more_body": more})

        piece = Reply(self.body, more=True)
        try:
            while piece.more:
                await write(piece.body, more=True)
                try:
                    piece = await self._job.next_reply(receive)
                except ClientLeft:
                    return
                except ServingError as error:
                    self._log_break(error.message)
                    if self.headers.get("content-type", "").lower().startswith("text/event-stream"):
                        await write(_error_event(error, after=piece.body), more=True)
                    return
            await write(piece.body, more=False)
        except TimeoutError:
            self._log_break(f"The client read nothing for {timeout_s:g} s")

    def _log_break(self, why: str) -> None:
        log.warning(
            "Broke off a stream: %s", why, extra={"model": self._spec.label, "request": self._job.request.id}
        )


def _error_event(error: ServingError, *, after: bytes) -> bytes:
    """Server-sent events are the one format with room for a cause. OpenAI's clients raise on this shape."""
    document = {"error": {"code": error.status, "type": error.wire_type, "message": error.message}}
    gap = b"" if after.endswith((b"\n\n", b"\r\n\r\n")) else b"\n\n"
    return gap + b"event: error\ndata: " + orjson.dumps(document) + b"\n\n"
