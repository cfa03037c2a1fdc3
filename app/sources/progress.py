"""Downloads under way, for a terminal to draw and for the log to mention now and then."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

log = logging.getLogger("relight.registry")

LOG_EVERY_S = 10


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
def transferring(label: str, total: int = 0) -> Iterator[Transfer]:
    transfers.append(transfer := Transfer(label, total))
    try:
        yield transfer
    finally:
        transfers.remove(transfer)
