"""From a call to a job, and from the job to its replies."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from app.api.grpc.calls import Call
from app.registry.model import Model
from workers.errors import BadRequest, TooLarge
from workers.messages import Headers, Reply, Request


async def find_model(call: Call, name: str, version: str) -> Model:
    if not name:
        raise BadRequest("The request names no model")
    return await call.server.find_model(name, version or None)


def headers_for(call: Call, added: Headers) -> Headers:
    """The call's metadata, then what an HTTP prediction would add to it, then `added`."""
    ours = {b"explain": b"False", b"describe": b"", b"url_path": b"", **dict(added)}
    theirs = [header for header in call.headers if header[0] not in ours]
    return theirs + [header for header in ours.items() if header[1]]


async def run_streaming(
    call: Call, model: Model, work: Request, version: str, on_piece: Callable[[Reply], Awaitable[None]]
) -> None:
    """Hand on each piece of the reply. However this ends, the job is not left running for nobody."""
    started, queue_s = time.monotonic(), None
    with contextlib.ExitStack() as stack:
        try:
            job = model.pool.submit(work)
            stack.callback(job.abandon)
            try:
                piece = await job.next_reply()
            finally:
                queue_s = job.queue_s
        finally:
            call.server.metrics.prediction_finished(model.spec, version, time.monotonic() - started, queue_s)
        await on_piece(piece)
        while piece.more:
            await on_piece(piece := await job.next_reply())


async def run_whole(call: Call, model: Model, work: Request, version: str) -> Reply:
    """The reply, with the pieces of a stream joined."""
    limit = model.spec.max_response_size
    first: Reply | None = None
    joined = bytearray()

    async def keep(piece: Reply) -> None:
        nonlocal first
        first = first or piece
        if first.more:
            joined.extend(piece.body)
        if len(joined) > limit:
            raise TooLarge(f"The reply is larger than max_response_size ({limit} bytes); stream it instead")

    await run_streaming(call, model, work, version, keep)
    assert first is not None
    return replace(first, body=bytes(joined), more=False) if first.more else first
