"""Slow down a connection that ignores Retry-After.

Refusing is cheap, but a client that retries in a tight loop would still take a core from the models.
"""

import time
from collections.abc import Hashable

FREE_REFUSALS = 3  # So many in a row on one connection are answered at once.
RETRY_AFTER_S = 1
MAX_CONNECTIONS = 10_000  # Only so many are remembered.


class Pacer:
    def __init__(self) -> None:
        # This holds how often in a row each connection was refused, and when it was last told.
        self._refused: dict[Hashable, tuple[int, float]] = {}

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
