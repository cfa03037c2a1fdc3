"""Replies as JSON and as server-sent events."""

import asyncio
import base64
import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

import anyio.lowlevel
import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from workers.formats import codec
from workers.messages import Headers

if TYPE_CHECKING:
    import numpy as np

log = logging.getLogger("relight")

Json = dict[str, Any]

_ROWS_IN_A_TURN = 64


def reply(document: Any, status: int = 200) -> Response:
    """Compact JSON, in which arrays of float32 keep only the digits that they have."""
    return Response(_compact(document), status, media_type="application/json")


def with_headers(response: Response, headers: Headers) -> Response:
    response.raw_headers += headers
    return response


def _compact(document: Any) -> bytes:
    try:
        return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:  # A client or a handler sent half of a surrogate pair, or a huge integer.
        return codec.compact(document)


async def encode_rows(rows: "np.ndarray", *, in_base64: bool = False) -> list[orjson.Fragment]:
    """Each row as JSON, a few at a time: writing millions of numbers at once would hold up every client."""
    encoded = []
    for index, row in enumerate(rows, 1):
        value = base64.b64encode(row.tobytes()).decode() if in_base64 else row
        encoded.append(orjson.Fragment(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)))
        if index % _ROWS_IN_A_TURN == 0:
            await anyio.lowlevel.checkpoint()
    return encoded


def event(document: Any) -> bytes:
    return b"data: %s\n\n" % _compact(document)


class EventStream(Response):
    """Server-sent events. The status waits for the first, so that a refusal is an ordinary error."""

    def __init__(self, events: AsyncGenerator[bytes, None], write_timeout_s: float) -> None:
        self._events = events
        self._write_timeout_s = write_timeout_s
        # nginx would otherwise hold the events back until its buffer is full.
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events) as events:
            body, more = await anext(events), True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while more:
                more = bool(body)
                try:
                    async with asyncio.timeout(self._write_timeout_s):
                        await send({"type": "http.response.body", "body": body, "more_body": more})
                except TimeoutError:
                    why = f"The client read nothing for {self._write_timeout_s:g} s"
                    log.warning("Broke off a stream: %s", why, extra={"request": scope["relight.id"]})
                    return
                body = await anext(events, b"")
