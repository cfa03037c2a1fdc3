"""Running parts of one request side by side."""

import contextlib
from collections.abc import AsyncIterator

import anyio
from anyio.abc import TaskGroup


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
