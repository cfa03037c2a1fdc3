"""The clock that every deadline reads. It stands still while this process does.

So a pause (SIGSTOP, a frozen container, a thread that holds the GIL) times nobody out. The clock runs at
most `MAX_GAP_S` past the last `tick`, which makes it right for whoever reads it first after a pause.
Each process has its own, so a time crosses to another through `to_monotonic` and `from_monotonic`.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

import anyio

TICK_S = 0.1
MAX_GAP_S = 0.25  # This much of each pause still counts.
_MAX_TIMER_S = 86_400.0

# The seconds that it has left out, and the time at which it stops. Threads read the pair in one step.
_state = (0.0, math.inf)


def now() -> float:
    left_out_s, stops_at = _state
    running = time.monotonic() - left_out_s
    return running if running < stops_at else stops_at


def tick(*, last: bool = False) -> float:
    """Call it every `TICK_S`. Returns the seconds that were left out since the previous tick.

    Before the first tick, and after the `last`, the clock leaves nothing out.
    """
    global _state
    left_out_s, stops_at = _state
    running = time.monotonic() - left_out_s
    paused_s = max(running - stops_at, 0.0)
    _state = (left_out_s + paused_s, math.inf if last else running - paused_s + MAX_GAP_S)
    return paused_s


def to_monotonic(moment: float) -> float:
    return moment + (time.monotonic() - now())


def from_monotonic(moment: float) -> float:
    return moment - (time.monotonic() - now())


@contextlib.contextmanager
def move_on_after(seconds: float) -> Iterator[anyio.CancelScope]:
    """As `anyio.move_on_after`, by this clock."""
    deadline, loop = now() + seconds, asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left_s := deadline - now()) > 0:
            timer = loop.call_later(min(left_s, _MAX_TIMER_S), check)
        else:
            scope.cancel()

    timer = loop.call_later(min(seconds, _MAX_TIMER_S), check)
    try:
        with anyio.CancelScope() as scope:
            yield scope
    finally:
        timer.cancel()


@contextlib.contextmanager
def fail_after(seconds: float) -> Iterator[None]:
    """As `anyio.fail_after`, by this clock. Raises TimeoutError."""
    with move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TimeoutError


async def sleep(seconds: float) -> None:
    with move_on_after(seconds):
        await anyio.sleep_forever()
