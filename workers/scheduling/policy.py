"""The batching policy: whether to wait for more, and which jobs go together. No clock, I/O or lock."""

import math
from collections.abc import Sequence

SIMILAR_SIZE = 1.5  # Requests within this ratio count as the same size, and keep their order.
WINDOW_BATCHES = 8  # How far down the queue to look for similar sizes, in batches.


class ClientCount:
    """Learns how many clients there are, so that a batch waits only for those that can still come.

    With no history a batch waits out the delay. The requests then in the pool are taken to be all
    there are, and later batches leave once that many are in. More than that starts the count again.
    """

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._clients = math.inf

    def arrived(self, in_pool: int) -> None:
        if in_pool > self._clients:
            self._clients = math.inf

    def waited_out(self, in_pool: int) -> None:
        if not self._strict:
            self._clients = in_pool

    def expects_more(self, in_pool: int) -> bool:
        return in_pool < self._clients


def choose_by_size(sizes: Sequence[int], limit: int) -> list[int]:
    """Indices, in order, of the oldest request and those nearest to it in size, since batches are padded.

    The oldest always goes, so nothing starves: a request leaves within as many batches as it has
    requests ahead of it.
    """
    oldest = sizes[0] + 1

    def distance(index: int) -> float:
        size = sizes[index] + 1
        return max(size / oldest, oldest / size, SIMILAR_SIZE)

    return sorted(sorted(range(len(sizes)), key=distance)[:limit])
