"""What lets one piece of code serve both async and ordinary handlers."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

_thread = threading.local()


def event_loop() -> asyncio.AbstractEventLoop:
    """The worker's one loop, so that what an async load makes is still good when requests come."""
    if not hasattr(_thread, "loop"):
        _thread.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(_thread.loop)
    loop: asyncio.AbstractEventLoop = _thread.loop
    return loop


def close_event_loop() -> None:
    if loop := vars(_thread).pop("loop", None):
        loop.close()


def run_now(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine around a handler that is not async. Nothing in it waits, so it needs no loop."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("a handler that is not async was awaited")
