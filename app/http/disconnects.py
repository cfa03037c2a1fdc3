"""The one way to notice that an HTTP client has left. As in gRPC, what it waited for is cancelled."""

from collections.abc import Awaitable
from typing import TypeVar

from starlette.types import Receive

from app.http.on_uvicorn.shortcuts import connection_of
from app.service.concurrency import failing_together
from workers.errors import ClientLeft

T = TypeVar("T")


def unless_client_leaves(receive: Receive, work: Awaitable[T]) -> Awaitable[T]:
    """Await `work`, or cancel it and raise ClientLeft. Cancelling a wait for a job abandons the job.

    Read and parse the body first. `receive` must have nothing left to report but a disconnect, and a thread
    that parses would run on, outside the limit on threads.
    """
    connection = connection_of(receive)
    return connection.unless_lost(work) if connection else _unless_disconnected(receive, work)


async def _unless_disconnected(receive: Receive, work: Awaitable[T]) -> T:
    async def watch() -> None:
        if (await receive())["type"] == "http.disconnect":  # Some middleware gives the body again instead.
            raise ClientLeft

    async with failing_together() as tasks:
        tasks.start_soon(watch)
        result = await work
        tasks.cancel_scope.cancel()
    return result
