"""Replies as JSON and as server-sent events."""

import base64
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

import anyio.lowlevel
import orjson
from starlette.responses import Response

from app.http.responses import StreamedReply
from app.service.tasks import TaskModel
from workers.formats import codec
from workers.messages import Headers

if TYPE_CHECKING:
    import numpy as np

_ROWS_AT_ONCE = 64
# Without the second, nginx would hold the events back until its buffer is full.
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]


def reply(document: Any, headers: Headers | None = None) -> Response:
    response = Response(codec.compact(document), media_type=codec.JSON)
    response.raw_headers += headers or ()
    return response


async def event_stream(events: AsyncGenerator[bytes, None], model: TaskModel) -> Response:
    return StreamedReply(await anext(events), events, model.model.spec, _EVENT_HEADERS.copy())


async def encode_rows(rows: "np.ndarray", *, in_base64: bool = False) -> list[orjson.Fragment]:
    """Each row as JSON, a few at a time: writing millions of numbers at once would hold up every client."""
    encoded = []
    for index, row in enumerate(rows, 1):
        encoded.append(orjson.Fragment(codec.compact(base64.b64encode(row).decode() if in_base64 else row)))
        if index % _ROWS_AT_ONCE == 0:
            await anyio.lowlevel.checkpoint()
    return encoded
