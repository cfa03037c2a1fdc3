"""Time a model with clients that each send one request after another. `bench` and `check` both do."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import anyio

Client = Callable[[], Awaitable[object]]  # Sends one request, and waits for the end of its reply.


class Timing(NamedTuple):
    elapsed_s: float
    latencies_s: list[float]  # Shortest first.

    @property
    def requests_per_s(self) -> float:
        return len(self.latencies_s) / self.elapsed_s

    def percentile_ms(self, share: float) -> float:
        return 1000 * self.latencies_s[min(int(share * len(self.latencies_s)), len(self.latencies_s) - 1)]


async def time_clients(clients: Sequence[Client], seconds: float, min_requests: int = 1) -> Timing:
    """Each client sends at least `min_requests`. The first error stops them all, and is raised."""
    latencies_s, started = [], time.perf_counter()

    async def keep_sending(client: Client) -> None:
        count = 0
        while (sent := time.perf_counter()) - started < seconds or count < min_requests:
            await client()
            latencies_s.append(time.perf_counter() - sent)
            count += 1

    try:
        async with anyio.create_task_group() as tasks:
            for client in clients:
                tasks.start_soon(keep_sending, client)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return Timing(time.perf_counter() - started, sorted(latencies_s))
