"""The one way from worker threads to the event loop, which owns all shared state."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVarTuple

Args = TypeVarTuple("Args")


class Inbox:
    """Runs posted calls on the loop, in order, with one wake-up for as many as have gathered.

    It takes no lock: an overdue handler may be interrupted anywhere, also while it posts. It wakes the
    loop through asyncio, because `anyio.from_thread` would take a lock and wait for each call.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._waking = False
        self.error: Exception | None = None  # A bug of ours, for the watchdog to raise.

    def post(self, call: Callable[[*Args], object], *args: *Args) -> None:
        self._calls.append((call, args))
        if not self._waking:
            self._waking = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
                self._loop.call_soon_threadsafe(self.drain)

    def drain(self) -> None:
        self._waking = False
        while self._calls:
            call, args = self._calls.popleft()
            try:
                call(*args)
            except Exception as error:
                self.error = error
