"""Notice a thread that keeps the GIL busy with Python code.

Every torch call gives up the GIL, and beside such a thread waits a whole switch interval to get it back.
That can make a neighbour a hundred times slower, so the hog is better off in a process.
"""

import sys
import time
from collections import Counter

from workers import host
from workers.pools.stalls import cpu_times
from workers.scheduling.worker import Worker

# A worker that is caught on one busy tick in three gains more than it loses, and is a hog in the end.
CAUGHT, LET_GO, STRIKES = 3, -1, 15
SHORT_CALL_S = 0.001  # A backlog of calls below this is the server's own work, more than the handler's.


class HogDetector:
    def __init__(self) -> None:
        self._strikes: Counter[Worker] = Counter()

    def check(self, workers: list[Worker]) -> list[Worker]:
        """Called on every tick. A worker with no neighbours harms nobody."""
        suspects = [
            worker
            for worker in workers
            if worker.runner.shares_gil
            and worker.spec.isolation == "auto"
            and not worker.outdated
            and worker.handled  # A first call may be importing or compiling.
        ]
        self._strikes = Counter({worker: self._strikes[worker] for worker in suspects})
        running = {worker: batches[0] for worker in suspects if (batches := worker.in_flight.batches)}
        if len(workers) < 2 or not running:
            return []
        hogging = _hogging(list(running))
        for worker, batch in running.items():
            started, ended = worker.in_flight.last_batch_times
            caught = worker in hogging and (
                batch in worker.in_flight.batches or ended - started > SHORT_CALL_S
            )
            self._strikes[worker] = max(0, self._strikes[worker] + (CAUGHT if caught else LET_GO))
        return [worker for worker in running if self._strikes[worker] >= STRIKES]


def _hogging(running: list[Worker]) -> list[Worker]:
    """Give up the GIL, and see whether it has to be taken back by force, and who ran meanwhile."""
    before, blocked, started = cpu_times(running), host.times_blocked(), time.perf_counter()
    time.sleep(0)
    if time.perf_counter() - started < sys.getswitchinterval():
        return []
    # One block is the sleep. Without more, the wait was for a core and not for the GIL.
    if blocked is not None and (host.times_blocked() or 0) - blocked < 3:
        return []
    after = cpu_times(running)  # Empty where the system has no clock for another thread.
    return [worker for worker in running if after.get(worker, 1) > before.get(worker, 0)]
