"""Waiting for work that cannot be interrupted, such as a name look-up or a trickle of headers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from app.archives.unpack import Checkpoint
from workers import clock

T = TypeVar("T")
THREAD_NAME = "download"


def run_abandonable(
    work: Callable[[threading.Event], T], *, timeout_s: float, too_slow: Exception, checkpoint: Checkpoint
) -> T:
    """Run `work` in a thread, and walk away from it when time is up or `checkpoint` raises.

    Its argument is set once nobody waits any longer, and it should then stop as soon as it can.
    """
    outcome: Future[T] = Future()
    abandoned = threading.Event()

    def run() -> None:
        try:
            outcome.set_result(work(abandoned))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
    deadline = clock.now() + timeout_s
    try:
        while not wait([outcome], timeout=0.1).done:
            checkpoint()
            if clock.now() > deadline:
                raise too_slow
        return outcome.result()
    finally:
        abandoned.set()
