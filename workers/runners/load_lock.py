"""Loads in threads take turns, because they share `sys.modules` and torch's global state."""

import threading
import time
from collections.abc import Callable


class LoadLock:
    def __init__(self) -> None:
        self.hung = False  # A load ran out of time, and may hold import locks for ever.
        self.serving: set[object] = set()  # The thread workers that have loaded and not yet stopped.
        self._changed = threading.Condition()
        self._holder: object | None = None
        self._since = 0.0

    def take(self, owner: object, wait_s: float, give_up: Callable[[], bool]) -> bool:
        """Wait in line, for as long as it moves; false if one load has kept us waiting for `wait_s`."""
        arrived = time.monotonic()
        with self._changed:
            while self._holder is not None and not give_up():
                remaining_s = max(self._since, arrived) + wait_s - time.monotonic()
                if remaining_s <= 0:
                    return False
                self._changed.wait(min(remaining_s, threading.TIMEOUT_MAX))
            if give_up():
                return False
            self._holder, self._since = owner, time.monotonic()
            return True

    def holds(self, owner: object) -> bool:
        return self._holder is owner

    def release(self, owner: object) -> None:
        """End `owner`'s turn, if it has one, and let those waiting see whether to give up."""
        with self._changed:
            if self._holder is owner:
                self._holder = None
            self._changed.notify_all()


turns = LoadLock()  # One for the process, like what it guards.
