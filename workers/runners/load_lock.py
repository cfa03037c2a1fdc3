"""Only one thread loads a model at a time, because they share `sys.modules` and torch's global state."""

import threading
from collections.abc import Callable, Iterable

from workers import clock


class LoadLock:
    def __init__(self) -> None:
        self.hung = False  # A load ran out of time, and may hold import locks for ever.
        self.serving: set[object] = set()  # The thread workers that have loaded and not yet stopped.
        self._changed = threading.Condition()
        self._holder: object | None = None
        self._waiting: set[object] = set()
        self._since = 0.0

    def acquire(self, owner: object, wait_s: float, give_up: Callable[[], bool]) -> bool:
        """Wait for as long as the lock changes hands. False if one load has kept it for `wait_s`."""
        arrived = clock.now()
        with self._changed:
            self._waiting.add(owner)
            while self._holder is not None and owner in self._waiting and not give_up():
                if (remaining_s := max(self._since, arrived) + wait_s - clock.now()) <= 0:
                    break
                self._changed.wait(min(remaining_s, threading.TIMEOUT_MAX))
            self._waiting.discard(owner)
            if self._holder is not None or give_up():
                return False
            self._holder, self._since = owner, clock.now()
            return True

    def holds(self, owner: object) -> bool:
        return self._holder is owner

    def turn_away(self, owners: Iterable[object]) -> None:
        """Make those of them that are waiting give up."""
        with self._changed:
            self._waiting.difference_update(owners)
            self._changed.notify_all()

    def release(self, owner: object) -> None:
        """Release it if `owner` has it, and let those waiting see whether to give up."""
        with self._changed:
            if self._holder is owner:
                self._holder = None
            self._changed.notify_all()


load_lock = LoadLock()  # One for the process, like what it guards.
