"""Downloads under way: how far each has come, for a terminal and the log, and how one is given up."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import TypeVar

from app.archives.unpack import Checkpoint
from workers import clock

log = logging.getLogger("relight.registry")

T = TypeVar("T")
LOG_EVERY_S = 10
THREAD_NAME = "download"


@dataclass(eq=False)
class Transfer:
    """One thread writes it; any may read it."""

    label: str
    total: int = 0  # Bytes. 0 while unknown.
    done: int = 0
    _logged_at: float = field(default_factory=time.monotonic)

    def advance(self, size: int) -> None:
        self.done += size
        if time.monotonic() - self._logged_at > LOG_EVERY_S:
            self._logged_at = time.monotonic()
            log.info("Downloading %s: %s", self.label, self.amount)

    @property
    def amount(self) -> str:
        return f"{self.done / 1e6:.0f}{f' of {self.total / 1e6:.0f}' if self.total else ''} MB"


transfers: list[Transfer] = []


@contextlib.contextmanager
def transferring(label: str) -> Iterator[Transfer]:
    transfers.append(transfer := Transfer(label))
    try:
        yield transfer
    finally:
        transfers.remove(transfer)


def run_abandonable(
    work: Callable[[threading.Event], T], timeout_s: float, too_slow: Exception, checkpoint: Checkpoint
) -> T:
    """Run `work` in a thread, and walk away from it when time is up or `checkpoint` raises.

    A name look-up or a trickle of headers cannot be interrupted in any other way.
    The argument of `work` is set once nobody waits any longer, and it should then stop as soon as it can.
    """
    outcome: Future[T] = Future()
    abandoned = threading.Event()

    def run() -> None:
        try:
            outcome.set_result(work(abandoned))
        except Exception as error:
            outcome.set_exception(error)

    for name in "httpx", "httpx2", "httpcore.http11":  # These log whole URLs, signatures included.
        logging.getLogger(name).addFilter(_from_other_threads)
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


def _from_other_threads(record: logging.LogRecord) -> bool:
    return record.threadName != THREAD_NAME
