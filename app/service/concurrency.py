"""Running parts of one request side by side, or beside the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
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


async def interleaved(streams: Sequence[AsyncGenerator[T, None]], at_once: int) -> AsyncGenerator[T, None]:
    """The streams' items as they come. The first error ends them all, and so does closing this."""
    if len(streams) == 1:
        async with contextlib.aclosing(streams[0]):
            async for item in streams[0]:
                yield item
        return
    waiting = iter(streams)
    items: asyncio.Queue[tuple[T] | Exception | None] = asyncio.Queue(1)

    async def pass_on() -> None:
        try:
            for stream in waiting:
                async with contextlib.aclosing(stream):
                    async for item in stream:
                        await items.put((item,))
            await items.put(None)
        except Exception as error:
            await items.put(error)

    # These are bare tasks, since a generator may not yield inside a task group.
    tasks = [asyncio.create_task(pass_on()) for _ in streams[:at_once]]
    try:
        for _ in tasks:
            while (found := await items.get()) is not None:
                if isinstance(found, Exception):
                    raise found
                yield found[0]
    finally:
        for task in tasks:
            task.cancel()
