"""Notice, afterwards, that the whole server stood still, and work out which thread held the GIL."""

import contextlib
import time
from weakref import WeakSet

from workers.logs import log
from workers.pools.monitor import CrashMonitor, GilSample
from workers.scheduling.worker import Worker

MIN_STALL_S = 1.0
_ENOUGH_LOCKED_OUT_S = 5.0  # The crash monitor stops sampling in a long stall.
_PROBE_S = 0.002  # It is below the switch interval, so we keep the GIL throughout.


class StallDetector:
    """`check` is called on every tick, so a tick that comes late is a stall."""

    def __init__(self, tick_s: float, monitor: CrashMonitor) -> None:
        self._tick_s = tick_s
        self._monitor = monitor
        self._last = time.monotonic()
        self._loop_cpu_s = time.thread_time()
        self._cpu_s: dict[Worker, float] = {}
        self._doubted: WeakSet[Worker] = WeakSet()

    def check(self, workers: list[Worker]) -> tuple[float, list[Worker]]:
        """How long the server has just stalled, or 0, and the workers that caused it."""
        threads = [worker for worker in workers if worker.runner.shares_gil]
        last, self._last = self._last, time.monotonic()
        loop_cpu_s, self._loop_cpu_s = self._loop_cpu_s, time.thread_time()
        cpu_s, self._cpu_s = self._cpu_s, cpu_times(threads)
        seen = self._monitor.beat(worker.thread for worker in threads if worker.busy or not worker.loaded)
        stalled_s = self._last - last - self._tick_s
        if stalled_s < MIN_STALL_S:
            return 0.0, []
        if self._loop_cpu_s - loop_cpu_s > stalled_s / 2:  # The event loop was busy, not locked out.
            return stalled_s, []
        running = [worker for worker in threads if _time_in_batch(worker, last, self._last) > stalled_s / 2]
        used_s = {w: self._cpu_s[w] - cpu_s[w] for w in running if w in cpu_s and w in self._cpu_s}
        running = _still_suspect(running, used_s, seen, stalled_s)
        burning = [worker for worker in running if used_s.get(worker, 0) > stalled_s / 8]
        # Loading a native library holds the GIL too, but only once. With no monitor, it may be a pause.
        explained = seen is None or any(not worker.loaded for worker in threads)
        return stalled_s, self._blame(burning or ([] if explained else running), stalled_s)

    def _blame(self, suspects: list[Worker], stalled_s: float) -> list[Worker]:
        """A long call without the GIL looks like one with it. In doubt, wait for it to happen again."""
        free = _running_without_gil(suspects)
        likely = [worker for worker in suspects if worker not in free]
        if len({worker.spec.label for worker in likely}) == 1:
            return likely
        again = [worker for worker in likely or suspects if worker in self._doubted]
        self._doubted.update(likely or suspects)
        if suspects and not again:
            names = ", ".join(sorted({worker.spec.label for worker in suspects}))
            log.warning("The server stood still for %.1f s, while these were running: %s", stalled_s, names)
        return again


def _still_suspect(
    running: list[Worker], used_s: dict[Worker, float], seen: GilSample | None, stalled_s: float
) -> list[Worker]:
    if seen is not None and seen.locked_out_s < min(stalled_s / 3, _ENOUGH_LOCKED_OUT_S):
        return []  # The server was paused, or the event loop waited for something else.
    waiting = seen.waiting if seen else ()
    # One that has used no time at all is still in the sleep that it was in before.
    return [w for w in running if w.thread.native_id not in waiting and used_s.get(w) != 0]


def _running_without_gil(threads: list[Worker]) -> set[Worker]:
    before, until = cpu_times(threads), time.perf_counter() + _PROBE_S
    while before and time.perf_counter() < until:
        pass
    return {w for w, now in cpu_times(threads).items() if now - before.get(w, now) > _PROBE_S / 4}


def _time_in_batch(worker: Worker, start: float, end: float) -> float:
    spans = [worker.in_flight.last_batch_times, *((batch.started, end) for batch in worker.in_flight.batches)]
    return max(min(until, end) - max(since, start) for since, until in spans)


def cpu_times(threads: list[Worker]) -> dict[Worker, float]:
    times = {}
    for worker in threads:
        if worker.cpu_clock is not None:
            with contextlib.suppress(OSError):  # The thread has just ended.
                times[worker] = time.clock_gettime(worker.cpu_clock)
    return times
