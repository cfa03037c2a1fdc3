"""Slow down a connection that ignores Retry-After.

Refusing is cheap, but a client that retries in a tight loop would still take a core from the models.
"""

import time
from collections.abc import Hashable

FREE_REFUSALS = 3  # In a row on one connection, answered at once.
RETRY_AFTER_S = 1
MAX_CONNECTIONS = 10_000  # That are remembered.


class Pacer:
    def __init__(self) -> None:
        self._refused: dict[Hashable, tuple[int, float]] = {}  # How often in a row, and when it was told.

    def delay_s(self, connection: Hashable) -> float:
        """How long to hold back this refusal: 25 ms, then twice as long each time, up to Retry-After."""
        now = time.monotonic()
        count, told = self._refused.pop(connection, (0, now))
        count = min(count + 1, 20) if now - told < RETRY_AFTER_S else 1
        delay_s = min(0.025 * 2.0 ** (count - FREE_REFUSALS - 1), RETRY_AFTER_S) * (count > FREE_REFUSALS)
        self._refused[connection] = count, now + delay_s
        if len(self._refused) > MAX_CONNECTIONS:
            del self._refused[next(iter(self._refused))]
        return delay_s
