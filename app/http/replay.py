"""Running a route with no connection, for a job or for another process, and sending its reply later."""

import io
import itertools
from typing import Any

import anyio
import anyio.lowlevel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from app.jobs.job import StoredReply
from app.service.predictions import too_large_to_join
from workers.errors import ServingError

_PIECE_OVERHEAD = 16  # So that an endless stream of tiny pieces also reaches the limit.
_PIECES_IN_A_TURN = 64


def offline_request(scope: dict[str, Any], body: bytes) -> Request:
    """Its client never leaves. To end it, cancel its task."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        if not unread:
            await anyio.sleep_forever()
        return unread.pop()

    return Request(scope, receive)


async def capture(response: Response, request: Request, limit: float) -> StoredReply:
    """What the response would have sent. Raises TooLarge if a stream passes `limit` bytes."""
    reply, body, pieces = StoredReply(), io.BytesIO(), []

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            reply.status, reply.headers = message["status"], list(message.get("headers", ()))
            return
        reply.complete = not message.get("more_body")
        if piece := message.get("body", b""):
            body.write(piece)
            pieces.append(len(piece))
        if not reply.complete:
            reply.pieces = pieces
            is_too_long = body.tell() + _PIECE_OVERHEAD * len(pieces) > limit
            if is_too_long and "relight.broken_off" not in request.scope:  # A last event may say why.
                raise too_large_to_join(int(limit))

    await response(request.scope, request.receive, send)
    reply.body = body.getvalue()
    return reply


class Replayed(Response):
    """A stream comes in its pieces again, and one that broke off breaks off again."""

    def __init__(self, reply: StoredReply) -> None:
        self.status_code, self.raw_headers, self._reply = reply.status, reply.headers, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if reply.pieces is None:
            await send({"type": "http.response.body", "body": reply.body})
            return
        bounds = itertools.pairwise(itertools.accumulate(reply.pieces, initial=0))
        for count, (start, end) in enumerate(bounds, 1):
            await send({"type": "http.response.body", "body": reply.body[start:end], "more_body": True})
            if count % _PIECES_IN_A_TURN == 0:
                await anyio.lowlevel.checkpoint()
        if reply.complete:
            await send({"type": "http.response.body", "body": b""})
        else:
            scope["relight.broken_off"] = ServingError("The stream had broken off")
