"""Running parts of one request side by side, or beside the event loop."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar, TypeVarTuple

import anyio.to_thread
from anyio.abc import TaskGroup

T = TypeVar("T")
Args = TypeVarTuple("Args")

MAX_INLINE_BYTES = 2**16


async def off_loop_if_large(size: int, function: Callable[[*Args], T], *args: *Args) -> T:
    """Call a function whose cost follows `size`, in bytes: at once if that is small, and else in a thread.

    A thread spares the loop only between calls into C, so the function must keep each of those short.
    """
    return function(*args) if size <= MAX_INLINE_BYTES else await anyio.to_thread.run_sync(function, *args)


@contextlib.asynccontextmanager
async def failing_together() -> AsyncIterator[TaskGroup]:
    """A task group that raises its first error by itself, since a client can be told of only one."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except ExceptionGroup as group:
        first = group.exceptions[0]
    else:
        return
    raise first
