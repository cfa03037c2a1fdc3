"""Notice, afterwards, that the whole server stood still, and work out which thread held the GIL."""

import contextlib
import time

from workers.scheduling.worker import Worker

MIN_STALL_S = 1.0


class StallDetector:
    """`check` is called on every tick, so a tick that comes late is a stall."""

    def __init__(self, tick_s: float) -> None:
        self._tick_s = tick_s
        self._last = time.monotonic()
        self._loop_cpu_s = time.thread_time()
        self._cpu_s: dict[Worker, float] = {}

    def check(self, workers: list[Worker]) -> tuple[float, list[Worker]]:
        """How long the server has just stalled, or 0, and the workers that may have caused it."""
        threads = [worker for worker in workers if worker.placement.isolation == "thread"]
        last, self._last = self._last, time.monotonic()
        loop_cpu_s, self._loop_cpu_s = self._loop_cpu_s, time.thread_time()
        cpu_s, self._cpu_s = self._cpu_s, cpu_times(threads)
        stalled_s = self._last - last - self._tick_s
        if stalled_s < MIN_STALL_S:
            return 0.0, []
        if self._loop_cpu_s - loop_cpu_s > stalled_s / 2:  # The event loop was busy, not locked out.
            return stalled_s, []
        running = [worker for worker in threads if _time_in_batch(worker, last, self._last) > stalled_s / 2]
        burning = [w for w in running if w in cpu_s and self._cpu_s.get(w, 0) - cpu_s[w] > stalled_s / 4]
        # Loading a native library holds the GIL too, but only once.
        loading = any(not worker.loaded for worker in threads)
        return stalled_s, burning or ([] if loading else running)


def _time_in_batch(worker: Worker, start: float, end: float) -> float:
    batch = worker.batch
    spans = [worker.last_batch_times, *([(batch.started, end)] if batch else [])]
    return max(min(until, end) - max(since, start) for since, until in spans)


def cpu_times(threads: list[Worker]) -> dict[Worker, float]:
    times = {}
    for worker in threads:
        if worker.cpu_clock is not None:
            with contextlib.suppress(OSError):  # The thread has just ended.
                times[worker] = time.clock_gettime(worker.cpu_clock)
    return times
