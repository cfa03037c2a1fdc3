"""Responses: a JSON document, a model's reply, and the one writer of streams."""

import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.http.disconnects import unless_client_leaves
from workers import clock
from workers.errors import ClientLeft, ServingError, TimedOut
from workers.formats import codec
from workers.job import Job
from workers.messages import Headers, Reply
from workers.spec import ModelSpec

log = logging.getLogger("relight")

_NO_BODY = (204, 304)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(codec.dumps(value) + b"\n", status, media_type=codec.JSON)


def event(document: Any) -> bytes:
    """One server-sent event."""
    return b"data: %s\n\n" % codec.compact(document)


def model_response(job: Job, first: Reply, spec: ModelSpec) -> "WholeReply | StreamedReply":
    """The response for a job whose reply, or first piece, has come."""
    headers = first.headers.copy()
    if first.content_type and first.content_type != codec.LOOSE_JSON:
        headers.append((b"content-type", first.content_type.encode()))
    if first.more and first.status not in _NO_BODY:
        headers += (b"ts_stream_next", b"true"), (b"server-timing", b"queue;dur=%.2f" % (job.queue_s * 1000))
        return StreamedReply(first.body, _later_pieces(job), spec, headers, first.status)
    timing = b"queue;dur=%.2f, handler;dur=%.2f" % (job.queue_s * 1000, job.handler_s * 1000)
    headers.append((b"server-timing", timing))
    return WholeReply(first, headers)


class WholeReply(Response):
    def __init__(self, reply: Reply, headers: Headers) -> None:
        self.status_code, self.raw_headers = reply.status, headers
        self.body: bytes = b""
        if reply.status not in _NO_BODY:
            self.body = reply.body
            headers.append((b"content-length", b"%d" % len(reply.body)))
        self._is_checked = reply.content_type.isprintable()  # The worker has checked every other header.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The gateway's `send` has a faster way. A middleware that wraps it wants to see the messages.
        send_whole = self._is_checked and getattr(send, "whole", None)
        if not (send_whole and send_whole(self.status_code, self.raw_headers, self.body)):
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            await send({"type": "http.response.body", "body": self.body})


class StreamedReply(Response):
    """The first piece comes before the status is sent, so that a refusal is an ordinary error.

    After a later failure the response is left unfinished. The connection is then dropped, so that the reply
    cannot look complete to any client.
    """

    def __init__(
        self,
        first: bytes,
        rest: AsyncGenerator[bytes, None],
        spec: ModelSpec,
        headers: Headers,
        status: int = 200,
    ) -> None:
        self.status_code, self.raw_headers = status, headers
        self._first, self._rest, self._spec = first, rest, spec

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._rest):
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            try:
                await unless_client_leaves(receive, self._write_all(scope, send))
            except ClientLeft:
                pass
            except TimeoutError:
                self._break_off(
                    scope, TimedOut(f"The client read nothing for {self._spec.response_timeout_s:g} s")
                )

    async def _write_all(self, scope: Scope, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            with clock.fail_after(self._spec.response_timeout_s):
                await send({"type": "http.response.body", "body": body, "more_body": more})

        await write(piece := self._first)
        try:
            async for piece in self._rest:
                await write(piece)
        except ServingError as error:
            self._break_off(scope, error)
            if self.headers.get("content-type", "").lower().startswith("text/event-stream"):
                gap = b"" if piece.endswith((b"\n\n", b"\r\n\r\n")) else b"\n\n"
                await write(gap + _error_event(error, scope))
        else:
            await write(b"", more=False)

    def _break_off(self, scope: Scope, why: ServingError) -> None:
        scope["relight.broken_off"] = why
        tags = {"model": self._spec.label, "request": scope["relight.id"]}
        log.warning("Broke off a stream: %s", why.message, extra=tags)


async def _later_pieces(job: Job) -> AsyncGenerator[bytes, None]:
    while (piece := await job.next_reply()).more:
        yield piece.body
    yield piece.body


def _error_event(error: ServingError, scope: Scope) -> bytes:
    """Server-sent events are the one format with room for a cause. OpenAI's clients raise on this shape."""
    if own_format := scope["route"].error_format:
        return event(own_format(error))
    return b"event: error\n" + event({"error": error.document()})
