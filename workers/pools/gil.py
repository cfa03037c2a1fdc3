"""Finds the thread that keeps the GIL from the others: in one long stall, or a little all the time."""

import contextlib
import sys
import time
from collections import Counter
from weakref import WeakSet

from workers import clock, host
from workers.logs import log
from workers.pools.monitor import CrashMonitor, GilSample
from workers.scheduling.worker import Worker

MIN_STALL_S = 1.0
_ENOUGH_LOCKED_OUT_S = 5.0  # The crash monitor stops sampling in a long stall.
_PROBE_S = 0.002  # It is below the switch interval, so we keep the GIL throughout.
# A worker that is caught on one busy tick in three gains more than it loses, and is a hog in the end.
CAUGHT, LET_GO, STRIKES = 3, -1, 15
SHORT_CALL_S = 0.001  # A backlog of calls below this is the server's own work, more than the handler's.


class StallDetector:
    """Notices, afterwards, that the whole server stood still: `check` is due on every tick, and came late."""

    def __init__(self, monitor: CrashMonitor) -> None:
        self._monitor = monitor
        self._last = time.monotonic()
        self._loop_cpu_s = time.thread_time()
        self._cpu_s: dict[Worker, float] = {}
        self._doubted: WeakSet[Worker] = WeakSet()
        self._unused_sample: GilSample | None = None

    def check(self, workers: list[Worker]) -> tuple[float, list[Worker]]:
        """How long the server has just stalled, or 0, and the workers that caused it."""
        threads = [worker for worker in workers if worker.runner.shares_gil]
        last, self._last = self._last, time.monotonic()
        loop_cpu_s, self._loop_cpu_s = self._loop_cpu_s, time.thread_time()
        cpu_s, self._cpu_s = self._cpu_s, _cpu_times(threads)
        seen = self._monitor.beat(worker.thread for worker in threads if worker.busy or not worker.loaded)
        stalled_s = self._last - last - clock.TICK_S
        if stalled_s < MIN_STALL_S:
            # A beat gives up the GIL, so a stall can begin inside it. The next check measures that stall.
            self._unused_sample = seen
            return 0.0, []
        samples, self._unused_sample = filter(None, (seen, self._unused_sample)), None
        seen = max(samples, key=lambda sample: sample.locked_out_s, default=None)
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
    before, until = _cpu_times(threads), time.perf_counter() + _PROBE_S
    while before and time.perf_counter() < until:
        pass
    return {w for w, now in _cpu_times(threads).items() if now - before.get(w, now) > _PROBE_S / 4}


def _time_in_batch(worker: Worker, start: float, end: float) -> float:
    spans = [worker.in_flight.last_batch_times, *((batch.started, end) for batch in worker.in_flight.batches)]
    return max(min(until, end) - max(since, start) for since, until in spans)


class HogDetector:
    """Notices a thread that keeps the GIL busy with Python code.

    Every torch call gives up the GIL, and beside such a thread waits a whole switch interval to get it back.
    That can make a neighbour a hundred times slower, so the hog is better off in a process.
    """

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
    before, blocked, started = _cpu_times(running), host.times_blocked(), time.perf_counter()
    time.sleep(0)
    if time.perf_counter() - started < sys.getswitchinterval():
        return []
    # One block is the sleep. Without more, the wait was for a core and not for the GIL.
    if blocked is not None and (host.times_blocked() or 0) - blocked < 3:
        return []
    after = _cpu_times(running)  # Empty where the system has no clock for another thread.
    return [worker for worker in running if after.get(worker, 1) > before.get(worker, 0)]


def _cpu_times(threads: list[Worker]) -> dict[Worker, float]:
    times = {}
    for worker in threads:
        if worker.cpu_clock is not None:
            with contextlib.suppress(OSError):  # The thread has just ended.
                times[worker] = time.clock_gettime(worker.cpu_clock)
    return times
